"""What is known of one container in one attempt, as plain data. Times are monotonic seconds."""

import re
import signal
from dataclasses import dataclass, field
from typing import Literal

from resil.core import ExitStatus
from resil.core.system.processes import shell_status
from resil.core.text import Place

# What gloo, NCCL and the store say when another rank has gone, or never turned up. A bare
# "Connection reset by peer" is not enough: that may be the script's own upload.
_PEER_GONE = re.compile(
    r"(gloo/transport|NCCL).*(Connection (closed|reset|refused)|Broken pipe|Socket closed"
    r"|(Read|Write|writev) error|remote process exited)"
    r"|connectFullMesh failed|ncclRemoteError|DistNetworkError|NCCL communicator was aborted"
)
_PEER_LATE = re.compile(
    r"Timed out waiting \d+ms for (recv|send)|collective operation timeout|DistStoreError"
    r"|failed to pass monitoredBarrier|Application timeout caused pair closure"
    r"|Observed flight recorder dump signal"
)
# The watchdog says this, and then prints so many frames that it scrolls out of sight.
NCCL_VERDICT = (
    r"(Watchdog caught collective operation timeout|ProcessGroupNCCL's watchdog got stuck"
    r"|Process group watchdog thread terminated with exception).*"
)


@dataclass(frozen=True, kw_only=True)
class Raised:
    at: float
    type: str
    message: str
    place: Place | None = None
    returncode: int = 1
    before_script: bool = False
    traceback: str = ""


@dataclass(frozen=True, kw_only=True)
class Hang:
    at: float
    reason: str
    place: Place | None
    stacks: str  # This text shows the stacks of all ranks, grouped.
    at_teardown: bool = False
    all_waiting: bool = False  # All ranks were in a collective, so the blame is a guess.


@dataclass(frozen=True)
class Nonfinite:
    action: Literal["stop", "rollback"]
    position: tuple[int, int]  # This is a `finite.Position`, whose sum is the step.


@dataclass(kw_only=True)
class ContainerStatus:
    """How one container stands, or how it ended."""

    name: str
    host: str = ""  # It is set once the status is shared with other nodes.
    service: bool = False
    pid: int = 0
    warm: bool = False
    steps: int = 0
    steps_are_hidden: bool = False  # It is not Python, or its optimizer step is compiled.
    restored_step: int = 0
    keeps_state: bool = False  # It has used a Checkpointer or one of resil's callbacks.
    snapshot_step: int | None = None  # The last step that it passed to `snapshot`.
    saved_more: bool = False  # --resume-if has a newer match than when it started.
    loop_has_ended: bool | None = None  # It is None until --auto-resume has found a loop.
    ran_s: float = 0.0

    returncode: int | None = None
    ended_at: float | None = None
    raised: Raised | None = None
    hang: Hang | None = None
    nonfinite: Nonfinite | None = None
    died_with: str | None = None  # This process of resil's own was killed, and took it along.
    gpu: str | None = None  # This is the UUID of the GPU that it trained on,
    gpu_fault: str | None = None  # and this error has shown that GPU to be broken.
    log: str | None = None
    log_tail: list[str] = field(default_factory=list)
    oom_kills: int | None = None  # Its cgroup's out-of-memory count rose by this much.
    evidence: list[str] = field(default_factory=list)  # The usage watch adds to this.

    signals_sent: list[int] = field(default_factory=list)
    first_signalled_at: float | None = None

    handler_signals: list[int] = field(default_factory=list)  # resil's handler has these.
    handler_pid: int = 0  # Behind a wrapper, that handler is in another process.
    was_heard_below: bool = False  # A process that it started has handled our signal.
    left_handler: bool = False
    lightning_handler: bool = False
    heard_notice: bool = False
    agreed_stop: bool = False

    @property
    def running(self) -> bool:
        return self.returncode is None

    @property
    def exit_status(self) -> int:
        """Its status as a shell would show it. If we killed it on its way out, that is ignored."""
        if self.raised and (self.running or self.ended_by_us or self.returncode == 0):
            return self.raised.returncode
        return shell_status(self.returncode or 0)

    @property
    def ended_by_us(self) -> bool:
        return self.returncode is not None and any(
            shell_status(self.returncode) == 128 + signum for signum in self.signals_sent
        )

    @property
    def went_wrong_at(self) -> float | None:
        if self.raised:
            return self.raised.at
        if self.hang:
            return self.hang.at
        fine = self.returncode in (0, ExitStatus.STOPPED) or self.ended_by_us
        return None if fine else self.ended_at

    @property
    def has_refused(self) -> bool:
        """Whether the worker has found that it would resume wrongly."""
        return bool(self.raised and self.raised.type == "ResumeError")

    @property
    def nccl_verdict(self) -> str | None:
        found = re.search(NCCL_VERDICT, "\n".join(self.log_tail))
        return found[0] if found and self.exit_status == 128 + signal.SIGABRT else None

    @property
    def lost_peer(self) -> bool:
        """Whether it failed because another rank had gone."""
        return self._last_words_match(_PEER_GONE)

    @property
    def is_victim(self) -> bool:
        """Whether it failed because another rank had gone or kept it waiting."""
        return self.lost_peer or self._last_words_match(_PEER_LATE)

    @property
    def needs_every_rank(self) -> bool:
        """Whether it has a SIGTERM handler that can do nothing once another rank is lost."""
        return bool(self.handler_signals or self.lightning_handler) and not self.agreed_stop

    def _last_words_match(self, pattern: re.Pattern[str]) -> bool:
        if self.raised and self.raised.type != "SystemExit":
            return bool(pattern.search(f"{self.raised.type}: {self.raised.message}"))
        # NCCL's watchdog aborts from C++, and a shell script hides its Python's exception.
        could_tell = self.exit_status in (1, 128 + signal.SIGABRT)
        return could_tell and bool(pattern.search("\n".join(self.log_tail)))
