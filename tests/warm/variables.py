"""Tell whether a fork can follow a command's environment variables.

This is apart from `interpreter`, which is on every fork's stack. The launcher searches the files
that a script's imports read, tracebacks included, for the names of torch's settings.
"""

import os

# Python, the loader or a library reads these only as it starts, so a fork cannot follow a change.
_READ_AT_START = (
    *("PYTHON", "LD_", "MALLOC_", "LANG", "LC_", "TZ", "COVERAGE_", "HF_", "TRANSFORMERS_"),
    *("FSSPEC_", "TORCH_LOGS", "TORCH_COMPILE", "TORCHDYNAMO", "TORCHINDUCTOR"),
)
_FOLLOWED = {"PYTHONPATH", "PYTHONUNBUFFERED", "PYTHONDONTWRITEBYTECODE", "PYTHONFAULTHANDLER"}
# The launcher sets this so that all starts of a run have one seed, as a server's forks do anyway.
_FOLLOWED.add("PYTHONHASHSEED")
# torch reads this at each use. It also sets it, in any process of pytest's that imports it.
_FOLLOWED.add("TORCHINDUCTOR_CACHE_DIR")
_FOLLOWED.add("HF_TOKEN")  # This too is read at each use.


def _settings(env):
    names = (name for name in env if name.startswith(_READ_AT_START) and name not in _FOLLOWED)
    return {name: env[name] for name in names}


_SERVERS_SETTINGS = _settings(os.environ)


def can_follow(env):
    return _settings(env) == _SERVERS_SETTINGS
