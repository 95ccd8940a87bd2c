"""Choose the nodes of an attempt and their ranks, and name them in messages."""

from collections.abc import Collection, Sequence

from resil.launch._policy.names import name_list
from resil.launch._rendezvous.messages import Member, NodeReport

OF_ANOTHER_RUN = (
    "it is not part of its run; give all nodes the same command, and a --checkpoint-dir that they "
    "share"
)
_MOST_NAMED = 8


def assign_ranks(
    ready: Collection[NodeReport], earlier: Sequence[Member], most: int
) -> tuple[Member, ...]:
    """A node keeps its rank where it can, as its templates and snapshots depend on it."""
    had = {member.node: rank for rank, member in enumerate(earlier)}
    queue = sorted(
        ready,
        key=lambda c: (c.node not in had, c.rank is None, not c.hosts_store, c.member.name, c.node),
    )[:most]
    seats: dict[int, Member] = {}
    unseated = []
    for report in queue:
        wanted = had.get(report.node, report.rank)
        if wanted is not None and wanted < len(queue) and wanted not in seats:
            seats[wanted] = report.member
        else:
            unseated.append(report.member)
    rest = iter(unseated)
    return tuple(seats.get(rank) or next(rest) for rank in range(len(queue)))


def some_of(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def describe_members(roster: Sequence[Member], nodes: Collection[str]) -> str:
    """Name nodes with their ranks, as in "gpu7 (ranks 8-15)"."""
    names, first = [], 0
    for member in roster:
        if member.node in nodes:
            ranks = name_list([f"rank-{first + index}" for index in range(member.workers)])
            names.append(f"{member.name} ({ranks})")
        first += member.workers
    return some_of(names)


def describe_arrivals(
    ready: Collection[NodeReport],
    here: Collection[NodeReport],
    earlier: Sequence[Member],
    wanted: int,
) -> str:
    arrived = {report.node for report in ready}
    text = f"{len(ready)} of {wanted} nodes have arrived"
    if ready:
        text += f" ({some_of(sorted(report.member.name for report in ready))})"
    if unready := sorted(report.member.name for report in here if report.node not in arrived):
        text += f"; still getting ready: {some_of(unready)}"
    known = {report.node for report in here}
    if absent := {member.node for member in earlier} - known:
        return f"{text}; missing: {describe_members(earlier, absent)}"
    ranks = {report.rank for report in here}
    if None not in ranks and (open_ranks := [str(r) for r in range(wanted) if r not in ranks]):
        return f"{text}; missing: node rank {some_of(open_ranks)}"
    return f"{text}; {wanted - len(here)} missing" if len(here) < wanted else text


def describe_disagreement(one: NodeReport, other: NodeReport) -> str:
    """Say why two nodes have not taken up the same run."""
    if not (one.run and other.run):
        lacking = other if one.run else one
        return f"{lacking.member.name} has no --auto-resume, and another node has; give it to all"
    if one.run.command != other.run.command:
        return (
            f"{one.member.name} runs {one.run.command}, and {other.member.name} runs "
            f"{other.run.command}. --auto-resume needs the same arguments on all nodes; a script "
            "can read its node's rank from GROUP_RANK"
        )
    return (
        f"{other.member.name} does not see in {other.run.folder} what {one.member.name} has "
        f"written to {one.run.folder}; give --checkpoint-dir a folder that all nodes share, or a "
        "URL"
    )
