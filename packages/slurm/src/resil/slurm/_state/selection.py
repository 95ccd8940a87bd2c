"""Find the experiments that a user means by an id, a name or a state."""

import os
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase

from resil.core import UsageError
from resil.core.settings import suggestion
from resil.slurm._state.experiment import Experiment
from resil.slurm._state.ledger import Ledger
from resil.slurm._state.states import STATES, is_over

_FEWEST_DIGITS = 4


def find(ledger: Ledger, id_: str) -> list[str]:
    """Return signatures. A short number may be a job's, so it is never the start of one."""
    entries = ledger.entries
    if id_ in entries:
        return [id_]
    if sig := with_job(ledger, id_):
        return [sig]
    latest = ((sig, ledger.id_of(entry.jobs[-1]) or "") for sig, entry in entries.items())
    if array := [sig for sig, job_id in latest if job_id.startswith(f"{id_}_")]:
        return array
    if named := [sig for sig, entry in entries.items() if has_name(entry.experiment, id_)]:
        return named
    may_be_prefix = not id_.isdecimal() or len(id_) >= _FEWEST_DIGITS
    return [sig] if may_be_prefix and (sig := with_prefix(ledger, id_)) else []


def with_job(ledger: Ledger, job_id: str) -> str | None:
    for sig, entry in reversed(ledger.entries.items()):
        if any(ledger.id_of(job) == job_id for job in entry.jobs):
            return sig
    return None


def with_prefix(ledger: Ledger, prefix: str) -> str | None:
    found = [sig for sig in ledger.entries if prefix and sig.startswith(prefix)]
    if len(found) > 1:
        raise UsageError(f"{prefix} matches both {found[0]} and {found[1]}; give more of it")
    return found[0] if found else None


def has_name(experiment: Experiment, pattern: str) -> bool:
    """An experiment with no name goes by that of its script."""
    name = experiment.name or os.path.basename(experiment.target)
    return name == pattern or fnmatchcase(name, pattern)


def state_filter(given: Iterable[str]) -> Callable[[str | None], bool]:
    """`failed` stands for every end that nobody asked for, such as TIMEOUT and NODE_FAIL."""
    wanted = {word.strip().upper() for listed in given for word in listed.split(",")}
    wanted = {"CANCELLED" if word == "CANCELED" else word for word in wanted}
    known = sorted(state.lower() for state in STATES)
    for word in sorted(wanted - STATES):
        hint = suggestion(word, known) or "; choose from running, pending, failed and so on"
        raise UsageError(f"there is no state {word.lower()!r}{hint}")
    if "FAILED" in wanted:
        wanted |= set(filter(is_over, STATES)) - {"COMPLETED", "CANCELLED"}
    return lambda state: not wanted or state in wanted
