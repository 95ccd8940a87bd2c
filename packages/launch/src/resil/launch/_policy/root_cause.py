"""Put a failure into words, as the "Root cause" message. Each kind of cause is phrased here."""

import signal
import textwrap
from collections import defaultdict

from resil.core.system.processes import signal_name
from resil.core.text import describe_place, short_path
from resil.launch._policy.names import name_list
from resil.launch._policy.verdict import Verdict, without_services
from resil.launch._spec.status import ContainerStatus

_TAIL_LINES = 8
_MOST_FATES = 10
_LONGEST_LINE = 200


def summarize(verdict: Verdict) -> str:
    cause = verdict.cause
    assert cause is not None
    lines = [f"Root cause: {headline(cause)}"]
    if cause.nonfinite or cause.has_refused:  # Nothing has crashed, so there is no more to tell.
        return lines[0]
    if hang := cause.hang:
        lines.append(f"  resil sent it SIGKILL: {hang.reason}.")
        if hang.all_waiting:
            lines.append("  Every rank was waiting for another: is their data or code uneven?")
        lines.append(textwrap.indent(hang.stacks, "  "))
    elif cause.returncode == -signal.SIGKILL and not cause.died_with:
        lines.append(f"  {_who_killed(cause)}")
    lines += [f"  {finding}" for finding in cause.evidence]
    if cause.log_tail:
        lines.append(f"  The end of {short_path(cause.log) if cause.log else 'its output'}:")
        lines += [f"    | {_clip(line)}" for line in cause.log_tail[-_TAIL_LINES:]]
    fates = defaultdict(list)
    for follower in without_services(verdict.statuses):
        if follower is not cause and (fate := _fate(follower)):
            fates[fate].append(follower.name)
    commonest = sorted(fates, key=lambda fate: -len(fates[fate]))[:_MOST_FATES]
    lines += [f"  Followed: {name_list(fates[fate])} ({fate})" for fate in commonest]
    return "\n".join(lines)


def headline(status: ContainerStatus) -> str:
    where = f" on {status.host}" if status.host else ""
    return f"{name_list([status.name])}{where} {_what_happened(status)}"


def _what_happened(status: ContainerStatus) -> str:
    if status.gpu_fault:
        return f"has a broken GPU: {status.gpu_fault}"
    if hang := status.hang:
        where = f" at {describe_place(hang.place)}" if hang.place else ""
        return f"hung{' in teardown' if hang.at_teardown else ''}{where}"
    if raised := status.raised:
        where = f" at {describe_place(raised.place)}" if raised.place else ""
        message = _clip(raised.message.strip().partition("\n")[0])
        if raised.type == "SystemExit":
            said = "" if message == str(raised.returncode) else f": {message}"
            return f"exited with status {raised.returncode}{where}{said}"
        if status.has_refused:
            return f"will not resume: {raised.message}"
        if raised.type == "NonFiniteError":
            return f"found that {message}"
        if raised.type == "NotFoundError" and raised.before_script:
            return f"could not start: {message}"
        return f"raised {raised.type}{where}" + (f": {message}" if message else "")
    if verdict := status.nccl_verdict:
        return f"was aborted by NCCL: {verdict[: 2 * _LONGEST_LINE]}"
    if status.died_with:
        return f"died because {status.died_with} was killed"
    if (status.returncode or 0) < 0:
        return f"was killed by {signal_name(-(status.returncode or 0))}"
    if status.returncode == 0:
        return "exited with status 0 while the others still needed it"
    return f"exited with status {status.returncode}"


def _who_killed(status: ContainerStatus) -> str:
    oom_kills = status.oom_kills
    if status.ended_by_us:
        return "It did not exit within the grace, so resil sent it SIGKILL."
    if oom_kills:
        return (
            f"resil did not send it. The cgroup's out-of-memory count rose by {oom_kills}: "
            "the job ran out of host memory."
        )
    count = "cannot be read" if oom_kills is None else "did not rise"
    return (
        f"resil did not send it. The cgroup's out-of-memory count {count}; "
        "if no one killed it, suspect host memory (see dmesg)."
    )


def _fate(status: ContainerStatus) -> str | None:
    if status.is_victim:
        return (
            "lost the connection to a peer" if status.lost_peer else "timed out waiting for a peer"
        )
    if status.signals_sent and not status.raised:
        return "stopped by resil"
    return None if status.returncode == 0 else _what_happened(status)


def _clip(line: str) -> str:
    return line if len(line) <= _LONGEST_LINE else line[: _LONGEST_LINE - 3] + "..."
