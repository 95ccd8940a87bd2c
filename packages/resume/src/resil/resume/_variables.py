"""Note the environment variables that a script reads, so that a resume can tell a change."""

import os
import re
import sys
import zlib
from collections.abc import Iterator, Mapping
from functools import cache
from types import FrameType
from typing import Any

from resil.core.masking import mask_environment
from resil.resume._hints import HINTS
from resil.resume._source.modules import is_own_file, keys_by_module

# These say where the job runs and how it is reached, which may well differ at each start.
_OF_THE_MACHINE = re.compile(
    r"(RESIL|SLURMD?|SRUN|SBATCH|PBS|LSB|SGE|OMPI|PMIX?|TORCHELASTIC|PET|PADDLE|NCCL|TORCH_NCCL"
    r"|GLOO|NVIDIA|KUBERNETES|AWS|AZURE|GOOGLE|SSH|XDG|LC|LD|CONDA)_.*"
    r"|((LOCAL|NODE|GROUP|ROLE)_)?(RANK|WORLD_SIZE)|MASTER_ADDR|JOB_?ID|POD_(NAME|IP)"
    r"|.*_(VISIBLE_DEVICES|PROXY|NUM_THREADS|HOST|PORT|CACHE_DIR)|.*(TMP|TEMP)_?DIR|TMP"
    r"|(PYTHON)?PATH|HOSTNAME|HOME|USER|LOGNAME|(OLD)?PWD|SHELL|LANG|TERM|TMUX|DISPLAY|COLUMNS"
    r"|LINES|VIRTUAL_ENV",
    re.IGNORECASE,
)
# Through these functions and packages, a script asks for a variable that it has named itself.
_GETTERS = {"__getitem__", "__contains__", "get", "getenv", "setdefault", "pop", "expandvars"}
_SETTINGS_PACKAGES = {"omegaconf", "click", "environs", "decouple"}
_SETTERS = {"update", "setdefault"}
_LISTERS = {"__iter__", "copy", "__or__", "__ror__"}

assigned_by_the_script: dict[str, str] = {}  # It has neither secrets nor those of the machine.


class Variables:
    """It keeps only a digest of each value, as one may be a secret."""

    def __init__(self) -> None:
        self.digests: dict[str, int | None] = {}  # None stands for a variable that was not set.
        self._at_start, self._project = dict(os.environ), os.getcwd()
        self._set_by_script: set[str] = set()
        self._listers: set[str] = set()  # These files go through all variables, as to log them.
        self._watch()

    def changed(self, digests: Mapping[str, int | None]) -> list[str]:
        """Return the names that were read in an earlier start, and had other values then."""
        return [name for name, digest in digests.items() if self._digest_of(name) != digest]

    def _digest_of(self, name: str) -> int | None:
        if (value := self._at_start.get(name)) is None:
            return None
        # A path stays the same setting when the project moves, or is named after the job.
        value = value.replace(self._project, ".")
        if job := self._at_start.get("SLURM_JOB_ID"):
            value = re.sub(rf"(?<=/){re.escape(job)}\b", "", value)
        return zlib.crc32(os.fsencode(value))

    def _note(self, name: str) -> None:
        if _may_be_a_setting(name) and not (name in self.digests or name in self._set_by_script):
            self.digests[name] = self._digest_of(name)

    def _note_read(self, name: str, caller: FrameType) -> None:
        reader = _frame_behind(_GETTERS, caller)
        package = str(reader.f_globals.get("__name__")).partition(".")[0]
        is_for_the_script = _is_the_scripts(reader) or package in _SETTINGS_PACKAGES
        if is_for_the_script and reader.f_code.co_filename not in self._listers:
            self._note(name)

    def _note_listing(self, caller: FrameType) -> None:
        """Reads of a copy cannot be seen, so count each variable that the source looks up."""
        lister = _frame_behind(_LISTERS, caller)
        if lister.f_code.co_filename in self._listers:
            return
        self._listers.add(lister.f_code.co_filename)
        if not _is_the_scripts(lister):
            return
        for module, keys in keys_by_module().items():
            if not _is_ignored(module):
                for name in (key for key in keys if key.isupper() or key in self._at_start):
                    self._note(name)

    def _watch(self) -> None:
        variables = self

        class Watched(type(os.environ)):  # type: ignore[misc]
            def __iter__(self) -> Iterator[str]:
                variables._note_listing(sys._getframe(1))
                names: Iterator[str] = super().__iter__()
                return names

            def __getitem__(self, name: str) -> Any:
                # Lightning asks for the rank several times in every step.
                if isinstance(name, str) and _may_be_a_setting(name):
                    variables._note_read(name, sys._getframe(1))
                return super().__getitem__(name)

            def __setitem__(self, name: str, value: str) -> None:
                variables._set_by_script.add(name)
                if _may_be_a_setting(name) and _is_the_scripts(
                    _frame_behind(_SETTERS, sys._getframe(1))
                ):
                    assigned_by_the_script[name] = value
                super().__setitem__(name, value)

        os.environ.__class__ = Watched


@cache
def _may_be_a_setting(name: str) -> bool:
    is_secret = mask_environment({name: ""})[name] != ""  # A token may be renewed.
    return not (is_secret or _OF_THE_MACHINE.fullmatch(name))


def _frame_behind(go_betweens: set[str], frame: FrameType) -> FrameType:
    while frame.f_back and frame.f_code.co_name in go_betweens:
        if is_own_file(frame.f_code.co_filename):
            break
        frame = frame.f_back
    return frame


def _is_the_scripts(frame: FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    return is_own_file(frame.f_code.co_filename) and not _is_ignored(module)


def _is_ignored(module: str) -> bool:
    return id(sys.modules.get(module)) in HINTS.ignored
