"""The messages that go through the store. They are JSON, and are checked whenever they are read."""

import string
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from resil.core import ResilError, UsageError
from resil.core.masking import mask_message
from resil.core.stragglers import Pace
from resil.launch._policy.diagnosis import Diagnosis, Observation
from resil.launch._policy.outcome import NodeState, Outcome, Stop
from resil.launch._policy.recovery import FailureHistory
from resil.launch._policy.verdict import StopRequest
from resil.launch._spec.job import PodInfo, RunClaim
from resil.launch._spec.options import MOST_NODES, MOST_WORKERS, LaunchOptions
from resil.launch._spec.status import ContainerStatus

MOST_BYTES = 1 << 20  # etcd takes up to 1.5 MB by default.
_IN_ADDRESSES = f"{string.ascii_letters}{string.digits}_.:%-".encode()
_LONGEST_TEXT = 100_000
_version = cache(version)

Word = Annotated[str, Meta(pattern=r"^\w[\w.-]*\Z", max_length=120)]
Name = Annotated[str, Meta(min_length=1, max_length=255)]
Port = Annotated[int, Meta(ge=1, le=65535)]
Count = Annotated[int, Meta(ge=0, le=2**53)]


class Member(Struct, frozen=True, array_like=True, gc=False):
    node: Name
    name: Name
    workers: Annotated[int, Meta(ge=1, le=2 * MOST_WORKERS)]
    address: Name
    port: Port
    ports: tuple[Port, ...] = ()

    @classmethod
    def of(cls, node: str, pod: PodInfo) -> "Member":
        return cls(node, pod.name, pod.workers, pod.store_address, pod.store_port, pod.ports)

    def pod(self) -> PodInfo:
        return PodInfo(
            name=self.name,
            workers=self.workers,
            store_address=self.address,
            store_port=self.port,
            ports=self.ports,
        )


class JobSpec(Struct, frozen=True):
    """What the first node settles for all. Every node must have the same `shape`."""

    shape: dict[str, str]
    run_id: Annotated[str, Meta(pattern=r"^[^\x00]+\Z", max_length=1000)]
    run_name: Word
    meeting: Word = "none"


class NodeReport(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A node's whole state, so that a new leader needs only the latest."""

    member: Member
    serial: Count = 0
    hosts_store: bool = False
    run: RunClaim | None = None
    rank: Count | None = None  # The node would like to have this rank.
    ready_for: int = -1  # It is ready for the attempt with this number.
    attempt: int = -1  # This is the last attempt that it took part in.
    progress: NodeState = "running"
    alarms: Count = 0
    inspection: Count = 0  # `observation` answers the inspection with this number.
    observation: Observation | None = None
    statuses: list[ContainerStatus] | None = None  # They are set once the attempt is over.
    paces: dict[str, Pace] | None = None
    request: StopRequest | None = None
    unfit: str | None = None
    withdrawn: Outcome | None = None

    @property
    def node(self) -> str:
        return self.member.node

    @property
    def run_token(self) -> str:
        return self.run.token if self.run else ""

    @property
    def stays(self) -> bool:
        return not (self.request or self.unfit or self.withdrawn)


class Decision(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The job's whole state, except that the roster of members is sent only when it changes."""

    number: Count
    leader: Word
    spec: JobSpec
    phase: Literal["gather", "run", "stop", "end"] = "gather"
    attempt: Count = 0
    roster_in: Count = 0  # The decision with this number holds the roster. At first it is 0.
    roster: Annotated[tuple[Member, ...], Meta(max_length=MOST_NODES)] = ()
    run_token: str = ""  # The members have this token in their `run`.
    deputy: Count = 0  # The node of this rank would outlive the store's host.
    history: FailureHistory = msgspec.field(default_factory=FailureHistory)
    ending: bool = False
    inspection: Count = 0
    diagnosis: Diagnosis | None = None
    stop: Stop | None = None
    outcome: Outcome | None = None  # It is that of the attempt before, or of the job.
    released: tuple[Word, ...] = ()  # These nodes asked to leave, and may now do so.
    present: tuple[Word, ...] = ()  # These nodes were alive when the job ended.
    message: str = ""


class _Heading(Struct):
    """The part of a decision that shows a node of another version that it does not match."""

    spec: JobSpec


class InvalidMessageError(ResilError):
    pass


Message = TypeVar("Message", NodeReport, Decision, _Heading)


def shape_of(options: LaunchOptions) -> dict[str, str]:
    assert options.rendezvous
    rendezvous = options.rendezvous
    return {
        "resil's version": _version("resil"),
        "--nnodes": f"{rendezvous.min_nodes}:{rendezvous.max_nodes}",
        "--auto-resume": str(options.auto_resume),
        "--max-restarts": str(options.max_restarts),
        "--elastic-level": str(options.elasticity),
        "--run-mode": options.run_mode,
        "the time for a node to count as lost": f"{rendezvous.lease_s:g} s",
    }


def check_shape(decision_text: str, ours: dict[str, str]) -> None:
    theirs = decode(decision_text, _Heading).spec.shape
    if theirs.get("--auto-resume", ours["--auto-resume"]) != ours["--auto-resume"]:
        return  # The leader refuses that on every node, and the flag changes other defaults.
    if differences := [
        f"{name} is {value} here, and {theirs.get(name, 'unset')} there"
        for name, value in ours.items()
        if theirs.get(name) != value
    ]:
        raise UsageError(
            f"this node does not match the job: {'; '.join(differences)}. Start all nodes alike, "
            "or give another job its own --rdzv-id"
        )


def encode(message: NodeReport | Decision) -> str:
    try:
        data = msgspec.json.encode(message)
    except UnicodeEncodeError:  # A traceback can have a file name that is not UTF-8.
        data = msgspec.json.encode(_mended(msgspec.to_builtins(message)))
    if len(data) > MOST_BYTES:
        longest = _LONGEST_TEXT if isinstance(message, Decision) else 200
        data = msgspec.json.encode(_mended(msgspec.json.decode(data), longest))
    return data.decode()


def decode(text: str, kind: type[Message]) -> Message:
    try:
        if len(text) > MOST_BYTES:
            raise ValueError(f"it is over {MOST_BYTES} bytes")
        message = msgspec.json.decode(text, type=kind)
        if isinstance(message, Decision):
            _check_names(message.roster)
        elif isinstance(message, NodeReport):
            _check_names([message.member])
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        raise InvalidMessageError(
            f"the store holds a value that resil did not write ({error}); use another --rdzv-id"
        ) from None
    return message


def for_sharing(
    statuses: Sequence[ContainerStatus], host: str, began: float
) -> list[ContainerStatus]:
    """Times count from the attempt's start, which all nodes saw at once, whatever their clocks."""

    def since(at: float | None) -> float | None:
        return None if at is None else at - began

    def shared(status: ContainerStatus) -> ContainerStatus:
        status, hang, raised = replace(status, host=host), status.hang, status.raised
        may_matter = status.went_wrong_at is not None or status.returncode == 0
        status.log_tail = [mask_message(line)[:500] for line in status.log_tail if may_matter]
        status.ended_at = since(status.ended_at)
        status.first_signalled_at = since(status.first_signalled_at)
        status.hang = hang and replace(hang, at=hang.at - began)
        if raised:
            message = mask_message(raised.message)
            # A large job has thousands of victims, whose tracebacks say nothing.
            trace = "" if status.is_victim else mask_message(raised.traceback)
            status.raised = replace(raised, at=raised.at - began, message=message, traceback=trace)
        return status

    return list(map(shared, statuses))


def _check_names(members: Sequence[Member]) -> None:
    """Check all names in one piece, as a pattern for each would dominate a large job's restart."""
    words = "".join([member.node + member.address for member in members])
    names = "".join([member.name for member in members])
    if words.encode().translate(None, _IN_ADDRESSES) or not names.isprintable():
        raise ValueError("a node's name or address has a character that none can have")


def _mended(value: object, longest: int | None = None, key: str = "") -> object:
    """Make a message's texts encodable, and cut each to `longest` characters if that is given."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()[:longest]
    if isinstance(value, dict):
        return {name: _mended(item, longest, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        kept = value[-1:] if longest and key == "log_tail" else value
        return [_mended(status, longest) for status in kept]
    return value
