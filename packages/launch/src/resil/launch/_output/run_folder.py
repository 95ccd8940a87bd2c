"""The folder that holds a run's logs, error files and events. See docs/reference/formats.md."""

import json
import logging
import os
import re
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from resil.core.files import hide_from_git, replacing
from resil.core.logs import LOG_BYTES, Appender, unless_stalled
from resil.launch._output.secrets import mask_environment

_log = logging.getLogger("resil.launch")

FORMAT_VERSION = 1
_CREATE_S = 30.0  # A busy disk can take seconds to sync, and no worker is waiting for us yet.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
DEFAULT_PARENT = Path(".resil", "runs")


class RunFolder:
    """It knows its paths from the start, and writes nothing before `create`."""

    def __init__(self, path: Path | None, run_id: str | None, host: str = "") -> None:
        # The suffix goes into names that would otherwise be the same on each of several nodes.
        self.node_suffix = f".{host}" if host else ""
        self._is_default = path is None
        self.run_id = run_id or (path and _stored_id(Path(path))) or os.urandom(4).hex()
        self.name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
        self.path = Path(os.path.abspath(path or DEFAULT_PARENT / self.name))
        self.writable = True

    def adopt(self, run_id: str, name: str) -> None:
        """Take the names that the job's first node chose."""
        self.run_id = run_id
        if self._is_default:
            self.name, self.path = name, self.path.with_name(name)

    def create(self, undo: ExitStack, *, overwrite: bool) -> None:
        """Make the folder, and copy the launcher's messages into it until `undo` closes."""
        problem = unless_stalled(self._make, self.path, _CREATE_S)
        if problem != "":
            self.writable = False
            problem = f"cannot write the run folder {self.path} ({problem or 'its disk is stuck'})"
            _log.warning("%s; going on without logs. --run-dir names another", problem)
            return
        pod_log = self.path / f"pod{self.node_suffix}.log"
        if overwrite:
            unless_stalled(lambda: os.truncate(pod_log, 0), pod_log)
        handler = _FileHandler(undo.enter_context(closing(Appender(pod_log, LOG_BYTES))))
        logging.getLogger("resil").addHandler(handler)
        undo.callback(logging.getLogger("resil").removeHandler, handler)

    def log_path(self, name: str) -> Path | None:
        return self.path / f"{name}.log" if self.writable else None

    def record_environment(self, name: str, env: Mapping[str, str]) -> None:
        def write() -> None:
            (self.path / "env").mkdir(exist_ok=True)
            # Only the owner may read it, because masking by name cannot know every secret.
            flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
            with open(os.open(self.path / "env" / f"{name}.json", flags, 0o600), "w") as file:
                json.dump(mask_environment(env), file, indent=1)

        if self.writable:
            unless_stalled(write, self.path / "env")

    def _make(self) -> str:
        """Return what has gone wrong, or an empty string."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            with replacing(self.path / "run.json") as draft:
                draft.write_text(json.dumps({"version": FORMAT_VERSION, "run_id": self.run_id}))
        except OSError as error:
            return str(error.strerror)
        if self._is_default:
            with suppress(OSError):
                hide_from_git(self.path.parent.parent)
                with replacing(self.path.parent / "latest") as draft:
                    draft.symlink_to(self.path.name)
        return ""


class _FileHandler(logging.Handler):
    def __init__(self, file: Appender) -> None:
        super().__init__()
        self._file = file
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s"))

    def emit(self, record: logging.LogRecord) -> None:
        # A message can quote a worker's output, which must not act on a terminal that shows it.
        text = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], self.format(record))
        self._file.write(f"{text}\n".encode(errors="backslashreplace"))


def _stored_id(path: Path) -> str | None:
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        return str(json.loads((path / "run.json").read_text())["run_id"])
    return None
