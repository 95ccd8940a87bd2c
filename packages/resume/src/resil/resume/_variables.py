"""Note the environment variables that a script reads, so that a resume can tell a change."""

import os
import re
import sys
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from resil.core.masking import mask_environment
from resil.resume._hints import HINTS
from resil.resume._source.modules import is_own_file

# These say where the job runs and how it is reached, which may well differ at each start.
_OF_THE_MACHINE = re.compile(
    r"(RESIL|SLURMD?|SRUN|SBATCH|PBS|LSB|SGE|OMPI|PMIX?|TORCHELASTIC|PET|PADDLE|MASTER|GROUP|ROLE"
    r"|NCCL|TORCH_NCCL|GLOO|NVIDIA|KUBERNETES|POD|JOB|AWS|AZURE|GOOGLE|SSH|XDG|LC|LD|CONDA)_.*"
    r"|(LOCAL_|NODE_)?(RANK|WORLD_SIZE)|.*_(VISIBLE_DEVICES|PROXY|NUM_THREADS|HOST|PORT|CACHE)"
    r"|.*(TMP|TEMP)(_?DIR)?|(PYTHON)?PATH|HOSTNAME|HOME|USER|LOGNAME|(OLD)?PWD|SHELL|LANG|TERM|TMUX"
    r"|DISPLAY|COLUMNS|LINES|VIRTUAL_ENV",
    re.IGNORECASE,
)
# Through these functions and packages, a script asks for a variable that it has named itself.
_GETTERS = {"__getitem__", "__contains__", "get", "getenv", "setdefault", "pop", "expandvars"}
_SETTINGS_PACKAGES = {"omegaconf", "click", "environs", "decouple"}


class Variables:
    """It keeps only a digest of each value, as one may be a secret."""

    def __init__(self) -> None:
        self.digests: dict[str, int | None] = {}  # None stands for a variable that was not set.
        self._at_start, self._project = dict(os.environ), os.getcwd()
        self._set_by_script: set[str] = set()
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
            value = re.sub(rf"(?<=[/_.-]){re.escape(job)}\b", "", value)
        return zlib.crc32(os.fsencode(value))

    def _note_read(self, name: str, reader: FrameType) -> None:
        if name in self.digests or name in self._set_by_script or not _is_for_the_script(reader):
            return
        is_secret = mask_environment({name: ""})[name] != ""  # A token may be renewed.
        if not (is_secret or _OF_THE_MACHINE.fullmatch(name)):
            self.digests[name] = self._digest_of(name)

    def _watch(self) -> None:
        variables = self
        listed: deque[str] = deque()  # A copy of all variables reads them in this order.

        class Watched(type(os.environ)):  # type: ignore[misc]
            def __iter__(self) -> Iterator[str]:
                names = list(super().__iter__())
                listed.clear()
                listed.extend(names)
                return iter(names)

            def __getitem__(self, name: str) -> Any:
                if listed and listed[0] == name:
                    listed.popleft()
                elif isinstance(name, str):
                    variables._note_read(name, sys._getframe(1))
                return super().__getitem__(name)

            def __setitem__(self, name: str, value: str) -> None:
                variables._set_by_script.add(name)
                super().__setitem__(name, value)

        os.environ.__class__ = Watched


def _is_for_the_script(frame: FrameType) -> bool:
    while frame.f_back and frame.f_code.co_name in _GETTERS:
        if is_own_file(frame.f_code.co_filename):
            break
        frame = frame.f_back
    module = str(frame.f_globals.get("__name__"))
    if is_own_file(frame.f_code.co_filename):
        return id(sys.modules.get(module)) not in HINTS.ignored
    return module.partition(".")[0] in _SETTINGS_PACKAGES
