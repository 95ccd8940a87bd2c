"""Find objects that the script has not handed to resil."""

import gc
from typing import Any


def instances_of(kind: type) -> list[Any]:
    """This looks through the whole heap. `isinstance` would run the code of every proxy there."""
    kinds = [kind]
    for known in kinds:
        kinds += known.__subclasses__()
    return [value for value in gc.get_referrers(*kinds) if type(value) in kinds]
