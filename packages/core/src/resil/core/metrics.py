"""Record a run's metrics, and read them back. docs/reference/formats.md describes the files."""

import atexit
import json
import math
import mmap
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, SupportsFloat, SupportsIndex

from resil.core._errors import UsageError
from resil.core._signature import signature
from resil.core.ipc.link import wait_for_turn
from resil.core.storage.runs import DEFAULT_PARENT, mark_as_latest
from resil.core.system.environment import RUN_DIR_VARIABLE
from resil.core.system.files import open_private
from resil.core.system.logs import Appender, unless_stalled

FORMAT_VERSION = 1
_FOLDER = "metrics"
_SUMMARY = b'{"version": '
_LEAST_BYTES_BETWEEN_SUMMARIES = 500
_PUMP_GAP_S = 0.05
_OPEN_WAIT_S = 30.0
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)


class Point(NamedTuple):
    step: int
    time: float
    value: float


def log_metrics(
    step: SupportsIndex, *dicts: Mapping[str, SupportsFloat], **values: SupportsFloat
) -> None:
    """Record some numbers of a step, for `resil status` and `resil report`.

    Give them by name, or in a dict. Only rank 0's are kept.
    A step that is made again replaces its earlier values.
    """
    try:
        number = step.__index__()
    except (AttributeError, TypeError):
        raise UsageError(f"log_metrics takes a whole number as its step, not {step!r}") from None
    for mapping in dicts:
        if not isinstance(mapping, Mapping):
            raise UsageError("log_metrics needs a name for each value, as in loss=0.5")
        values |= {str(name): value for name, value in mapping.items()}
    if writer := _writer():
        writer.write(number, {name: _number(name, value) for name, value in values.items()})


def log_what_is_numeric(step: int, logged: Mapping[str, Any]) -> None:
    """This is for a framework's logs, which are kept only where there is a run folder."""
    if logged and RUN_DIR_VARIABLE in os.environ and (writer := _writer()):
        values = {}
        for name, value in logged.items():
            with suppress(UsageError):
                values[str(name)] = _number(name, value)
        writer.write(step, values)


def _number(name: str, value: Any) -> float:
    try:
        return float(value.item() if hasattr(value, "item") else value.__float__())
    except (AttributeError, TypeError, ValueError, RuntimeError, OverflowError):
        kind = type(value).__name__
        raise UsageError(f"log_metrics takes single numbers, but {name} is a {kind}") from None


class _Writer:
    """Each process has its own file. From time to time it sums up the latest value of every name,
    so that `resil status` need only read the end of the newest file."""

    def __init__(self, run_dir: Path) -> None:
        _, self._latest = latest_metrics(run_dir)
        (run_dir / _FOLDER).mkdir(parents=True, exist_ok=True)
        number = len(_files(run_dir))
        while True:
            with suppress(FileExistsError):
                path = run_dir / _FOLDER / f"{(number := number + 1):06}.jsonl"
                with open(path, "xb", opener=open_private) as file:
                    file.write(self._summary())
                break
        self._file, self._lock = Appender(path), threading.Lock()
        self._waiting: deque[tuple[int, float, dict[str, float]]] = deque()
        threading.Thread(target=self._pump, name="resil-metrics", daemon=True).start()
        atexit.register(self._close, os.getpid())

    def write(self, step: int, values: dict[str, float]) -> None:
        self._waiting.append((step, time.time(), values))

    def _pump(self) -> None:
        """It looks from time to time, because waking a thread would cost each call 50 µs."""
        while True:
            time.sleep(_PUMP_GAP_S)
            self._write_what_waits()

    def _write_what_waits(self) -> None:
        with self._lock:
            lines = []
            for _ in range(len(self._waiting)):
                step, at, values = self._waiting.popleft()
                line = f'{{"step": {step}, "time": {at:.3f}, "values": {_encoded(values)}}}\n'
                self._latest.update(values)
                self._room -= len(line)
                lines.append(line.encode())
            if lines and self._room < 0:
                lines.insert(-1, self._summary())  # The line after it shows the latest step.
            if lines:
                self._file.write(b"".join(lines))

    def _summary(self) -> bytes:
        line = f'{FORMAT_VERSION}, "values": {_encoded(self._latest)}}}\n'.encode()
        self._room = max(_LEAST_BYTES_BETWEEN_SUMMARIES, 4 * len(line))
        return _SUMMARY + line

    def _close(self, pid: int) -> None:
        if os.getpid() == pid:
            self._write_what_waits()
            self._file.flush()


def _encoded(values: dict[str, float]) -> str:
    """JSON has no NaN and no infinity, so those are strings."""
    pairs = (
        f"{_quoted(name)}: {value if math.isfinite(value) else _quoted(str(value))}"
        for name, value in values.items()
    )
    return "{" + ", ".join(pairs) + "}"


_quoted = json.encoder.encode_basestring_ascii


@cache
def _writer() -> _Writer | None:
    env = os.environ
    rank = env.get("RANK") or env.get("OMPI_COMM_WORLD_RANK") or env.get("LOCAL_RANK")
    if (rank or env.get("SLURM_PROCID") or "0") != "0":
        return None
    wait_for_turn("logs metrics")
    # With no launcher of ours, the same command finds the same folder again after a restart.
    script = getattr(sys.modules["__main__"], "__file__", ".")
    own = DEFAULT_PARENT.absolute() / signature(script, sys.argv[1:])
    run_dir = Path(env.get(RUN_DIR_VARIABLE) or own)
    writer = unless_stalled(lambda: _Writer(run_dir), run_dir, _OPEN_WAIT_S)
    if not writer:
        print(f"[resil] cannot write {run_dir}, so no metrics are kept", file=sys.stderr)
    elif run_dir == own:
        mark_as_latest(run_dir)
    return writer


os.register_at_fork(after_in_child=_writer.cache_clear)  # The thread that writes is not forked.


def latest_metrics(run_dir: str | os.PathLike[str]) -> tuple[int | None, dict[str, float]]:
    """Return the last step that was logged, and the last value of each name."""
    step, latest = None, {}
    for path in reversed(_files(run_dir)):
        with suppress(OSError, ValueError), open(path, "rb") as file:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                whole = data.rfind(b"\n") + 1
                lines = data[data.rfind(b"\n" + _SUMMARY, 0, whole) + 1 : whole].splitlines()
            for place, values in _parsed(lines):
                step = place[0] if place else step
                latest.update(values)
            if lines:
                break
    return step, latest


def read_metrics(run_dirs: Iterable[str | os.PathLike[str]]) -> dict[str, list[Point]]:
    """Return each name's points in the order of their steps, without those that were redone."""
    series: dict[str, list[Point]] = {}
    for path in (path for run_dir in run_dirs for path in _files(run_dir)):
        with open(path, "rb") as lines:
            for place, values in _parsed(lines):
                if place is None:
                    continue
                for name, value in values.items():
                    points, point = series.setdefault(name, []), Point(*place, value)
                    while points and points[-1].step >= point.step:
                        points.pop()
                    points.append(point)
    return series


def _parsed(lines: Iterable[bytes]) -> Iterator[tuple[tuple[int, float] | None, dict[str, float]]]:
    """Yield the step and time of each line, or None for a summary. Damaged lines are skipped."""
    for line in lines:
        try:
            fields = json.loads(line)
            place = (int(fields["step"]), float(fields["time"])) if "step" in fields else None
            yield place, {name: float(value) for name, value in fields["values"].items()}
        except _DAMAGE:
            continue


def _files(run_dir: str | os.PathLike[str]) -> list[str]:
    folder = f"{run_dir}/{_FOLDER}"
    with suppress(OSError):
        return [
            f"{folder}/{name}" for name in sorted(os.listdir(folder)) if name.endswith(".jsonl")
        ]
    return []
