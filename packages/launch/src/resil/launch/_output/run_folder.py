"""The folder that holds a run's logs, error files and events. See docs/reference/formats.md."""

import json
import logging
import os
import re
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path

from resil.core import signature
from resil.core.masking import mask_environment, mask_urls
from resil.core.records.checks import with_check
from resil.core.storage.runs import DEFAULT_PARENT, mark_as_latest, stored_field
from resil.core.system.environment import EXPERIMENT_VARIABLE
from resil.core.system.files import make_private_folder, replacing
from resil.core.system.logs import LOG_BYTES, Appender, unless_stalled
from resil.launch._spec.options import LaunchOptions

_log = logging.getLogger("resil.launch")

FORMAT_VERSION = 1
_CREATE_S = 30.0  # A busy disk can take seconds to sync, and no worker is waiting for us yet.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class RunFolder:
    """It knows its paths from the start, and writes nothing before `create`."""

    def __init__(self, path: Path | None, run_id: str | None, host: str = "") -> None:
        # The suffix goes into names that would otherwise be the same on each of several nodes.
        self.node_suffix = f".{host}" if host else ""
        self._is_default = path is None
        self.run_id = run_id or (path and stored_field(Path(path), "run_id")) or os.urandom(4).hex()
        self.name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
        self.path = Path(os.path.abspath(path or DEFAULT_PARENT / self.name))
        self.writable = True
        self.state: str | None = None  # This is the folder of the run under --auto-resume.
        self._handler: _FileHandler | None = None

    def adopt(self, run_id: str, name: str) -> None:
        """Take the names that the job's first node chose."""
        self.run_id = run_id
        if self._is_default:
            self.name, self.path = name, self.path.with_name(name)

    def create(self, undo: ExitStack, options: LaunchOptions) -> None:
        """Make the folder, and copy the launcher's messages into it until `undo` closes."""
        problem = unless_stalled(lambda: self._make(options), self.path, _CREATE_S)
        if problem != "":
            self.writable = False
            problem = f"cannot write the run folder {self.path} ({problem or 'its disk is stuck'})"
            _log.warning("%s; going on without logs. --run-dir names another", problem)
            return
        pod_log = self.path / f"pod{self.node_suffix}.log"
        if options.output.log_overwrite:
            unless_stalled(lambda: os.truncate(pod_log, 0), pod_log)
        file = undo.enter_context(closing(Appender(pod_log, LOG_BYTES)))
        self._handler = handler = _FileHandler(file)
        logging.getLogger("resil").addHandler(handler)
        undo.callback(logging.getLogger("resil").removeHandler, handler)

    def log(self, text: str) -> None:
        """Write to the launcher's log alone, whatever the logger's level is."""
        if self._handler:
            self._handler.emit(logging.makeLogRecord({"msg": text}))

    def log_path(self, name: str) -> Path | None:
        return self.path / f"{name}.log" if self.writable else None

    def record_environment(self, name: str, env: Mapping[str, str]) -> None:
        def write() -> None:
            (self.path / "env").mkdir(exist_ok=True)
            # Only the owner may read it, because masking by name cannot know every secret.
            flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
            with open(os.open(self.path / "env" / f"{name}.json", flags, 0o600), "w") as file:
                json.dump(mask_environment(env), file, indent=1)

        if self._handler:
            unless_stalled(write, self.path / "env")

    def _make(self, options: LaunchOptions) -> str:
        """Return what has gone wrong, or an empty string."""
        try:
            make_private_folder(self.path)
            fields: dict[str, object] = {"version": FORMAT_VERSION, "run_id": self.run_id}
            if self._is_default and (command := options.entrypoint):  # The report joins launches.
                fields["signature"] = signature(command.target, command.args)
                fields["state"] = self.state and os.path.basename(self.state)
                fields["fresh"] = options.fresh or None
            with replacing(self.path / "run.json") as draft:
                draft.write_bytes(with_check(json.dumps(fields).encode()))
        except OSError as error:
            return str(error.strerror)
        if self._is_default or EXPERIMENT_VARIABLE not in os.environ:
            mark_as_latest(self.path)
        return ""


class _FileHandler(logging.Handler):
    def __init__(self, file: Appender) -> None:
        super().__init__()
        self._file = file
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s"))

    def emit(self, record: logging.LogRecord) -> None:
        # A message can quote a worker's output, which must not act on a terminal that shows it.
        text = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], mask_urls(self.format(record)))
        self._file.write(f"{text}\n".encode(errors="backslashreplace"))
