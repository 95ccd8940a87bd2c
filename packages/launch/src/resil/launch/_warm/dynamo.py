"""Building an optimizer imports `torch._dynamo`, which takes as long as torch itself.

A template should have it already. But it reads its settings from the environment when it is
imported, so importing it early is right only if the script does not change them in between.
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress

MODULE = "torch._dynamo"

_SETTING = re.compile(r"\b(?:TORCHDYNAMO|TORCHINDUCTOR|TORCH_COMPILE|TORCH_LOGS)\w*")
_SET_BY_ITSELF = "TORCHINDUCTOR_CACHE_DIR"


def settings() -> dict[str, str]:
    names = (name for name in os.environ if _SETTING.fullmatch(name) and name != _SET_BY_ITSELF)
    return {name: os.environ[name] for name in names}


def setting_still_to_come(source_files: Iterable[str]) -> str | None:
    """Return a setting that the user's code mentions and that has not been set yet."""
    for path in source_files:
        with suppress(OSError), open(path, errors="replace") as file:
            text = file.read()
            for name in _SETTING.findall(text) if "TORCH" in text else ():  # The search is slow.
                if name not in os.environ:
                    return str(name)
    return None
