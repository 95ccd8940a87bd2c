"""Where each container's output goes: torchrun's --redirects, --tee and filters."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from string import Template

from resil.core.system.files import make_private_folder
from resil.core.system.logs import unless_stalled
from resil.launch._output.run_folder import RunFolder
from resil.launch._spec.job import Container
from resil.launch._spec.options import OutputOptions, Streams

STDOUT, STDERR = 1, 2
_NAMES = {STDOUT: "stdout", STDERR: "stderr"}


@dataclass(frozen=True, kw_only=True)
class Route:
    """Where one stream of one container goes in one attempt."""

    shown: bool = True
    prefix: str = ""
    files: tuple[Path, ...] = ()
    filters: Sequence[str] = ()
    filtered_file: Path | None = None


class Router:
    def __init__(self, options: OutputOptions, role: str, folder: RunFolder) -> None:
        self._options = options
        self._role = role
        self._folder = folder
        self._log_dir: Path | None = None
        if options.log_overwrite:
            for stream in _NAMES.values():
                for earlier in folder.path.glob(f"attempt_*{folder.node_suffix}/**/*{stream}.log"):
                    with suppress(OSError):
                        earlier.unlink()
        if options.log_dir and str(options.log_dir) != os.devnull:
            name = re.sub(r"[^\w.-]", "_", folder.run_id)[:100]
            self._log_dir = Path(options.log_dir, f"{name}_{os.urandom(4).hex()}").absolute()

    def routes(self, container: Container, index: int, attempt: int) -> dict[int, Route]:
        return {stream: self._route(container, index, attempt, stream) for stream in _NAMES}

    def new_error_file(self, container: Container, index: int, attempt: int) -> Path | None:
        """Return a path for `@record` to write, in a folder that exists and with no old file."""
        if self._log_dir:
            path = self._log_dir / f"attempt_{attempt}" / str(index) / "error.json"
        else:
            path = self._folder.path / "errors" / f"{container.name}.attempt-{attempt}.json"

        def prepare() -> Path:
            make_private_folder(path.parent)
            path.unlink(missing_ok=True)
            return path

        return unless_stalled(prepare, path)

    def _route(self, container: Container, index: int, attempt: int, stream: int) -> Route:
        options, name = self._options, _NAMES[stream]
        teed = _includes(options.tee, index, stream)
        redirected = _includes(options.redirects, index, stream)
        wanted = not options.local_ranks_filter or index in options.local_ranks_filter
        files = [container.log] if container.log else []
        in_run_folder = self._folder.path / f"attempt_{attempt}{self._folder.node_suffix}"
        base = self._log_dir / f"attempt_{attempt}" if self._log_dir else in_run_folder
        keeps_files = str(options.log_dir) != os.devnull
        if (teed or redirected) and keeps_files:
            files.append(base / str(index) / f"{name}.log")
        filters = getattr(options, f"duplicate_{name}_filters")
        filtered = filters and teed and wanted and keeps_files
        return Route(
            shown=wanted and (teed or not redirected),
            prefix=self._prefix(container, index) if teed else "",
            files=tuple(files),
            filters=filters if filtered else (),
            filtered_file=base / f"filtered_{name}.log" if filtered else None,
        )

    def _prefix(self, container: Container, index: int) -> str:
        given = self._options.log_line_prefix_template
        if template := given or os.environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE"):
            rank = container.env.get("RANK", index)
            return Template(template).safe_substitute(
                role_name=self._role, rank=rank, local_rank=index, hostname=os.uname().nodename
            )
        return f"[{self._role}{index}]:"


def _includes(streams: Streams, index: int, stream: int) -> bool:
    return bool((streams.get(index, 0) if isinstance(streams, Mapping) else streams) & stream)
