"""All that a script holds beside its weights: taken at one start, and put back at another."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from resil.core.ipc.remarks import log_once, report_unprotected
from resil.resume._checks import set_up
from resil.resume._checks.fingerprints import Fingerprinter
from resil.resume._report import OVERRIDE, listed, object_to, refuse
from resil.resume._values import changes, clocks, links
from resil.resume._values.baseline import Baseline
from resil.resume._values.decoding import Decoder, Terms
from resil.resume._values.nodes import Node
from resil.resume._values.process import ProcessSettings, keeps_cast_weights
from resil.resume._values.reach import Identity
from resil.resume._values.records import Record
from resil.resume._values.restoring import Restorer
from resil.resume._values.scopes import Scope
from resil.resume._values.walk import Elsewhere, Walk

Json = dict[str, Any]

_MOST_NAMED = 5
_WAYS_TO_SAVE = (
    "Give what holds it state_dict and load_state_dict, and pass that to resil.resume.track() "
    "before the loop. If it does not matter, pass it to resil.resume.ignore()"
)
_CAST_WEIGHTS = (
    "the old weights that autocast keeps while it stays on between steps. If the steps use those, "
    "a resume will be refused; enter autocast anew for each forward pass"
)


class Taken(NamedTuple):
    record: Record  # It is good only until the script goes on, unless it is copied.
    names: list[str]  # These are the paths of what is saved.
    uncapturable: list[str]
    not_reconstructible: dict[Identity, str]


class ScriptState:
    def __init__(self) -> None:
        self.baseline, self.process = Baseline(), ProcessSettings()
        self.roots: dict[str, Any] = {}  # These lead to state, beside the script's variables.
        self.elsewhere: Callable[[], Elsewhere] = Elsewhere
        self._named: set[str] = set()

    def take(
        self, scopes: Sequence[Scope], *, with_checks: bool, beside: Json | None = None
    ) -> Taken:
        """What is `beside` it goes into the same record."""
        captured = changes.capture(self.baseline, scopes, self.elsewhere(), self.roots)
        found, walk = captured.changes, captured.walk
        unsaved, doubts = captured.uncapturable, captured.doubts
        if keeps_cast_weights(walk.reached.values()):
            doubts.append(_CAST_WEIGHTS)
        for doubt in doubts[:_MOST_NAMED]:
            if walk.elsewhere.has_a_trainer:  # After a notice, no replay would check it.
                unsaved.append(doubt.partition(". ")[0])
            else:
                log_once(f"auto-resume cannot save {doubt}")
        saved = {"changes": found, "process": self.process.changes(), **(beside or {})}
        saved["seeds"] = {node.path: node.sign for node in walk.reached if node.kind == "random"}
        if with_checks and not unsaved:
            places = {
                node.path: (node, value)
                for node, value in walk.reached.items()
                if node.path in found["objects"]
            }
            saved["fingerprints"] = Fingerprinter(walk, {}).of_all(found, scopes, places.get)
            saved["has_threads"] = links.has_own_threads()
            saved["set_up"] = set_up.describe(walk)
            saved["ages"] = clocks.ages(walk, scopes)
        objects = (
            path for path, one in found["objects"].items() if one.get("contents", 1) is not None
        )
        names = [*objects, *found["variables"]]
        return Taken(Record.of(saved), names, unsaved, captured.not_reconstructible)

    def say_what_is_unsaved(self, names: list[str]) -> None:
        for name in names:
            if name not in self._named and len(self._named) < _MOST_NAMED:
                self._named.add(name)
                problem = f"auto-resume cannot save {name}, so this run will not resume"
                report_unprotected(f"{problem}. {_WAYS_TO_SAVE}", is_lasting=True)


def require_a_whole_state(unsaved: list[str], *, anyway: bool) -> None:
    if unsaved and not anyway:
        refuse(f"the state lacks {listed(unsaved)}. Add --fresh to start anew; {OVERRIDE}")


class Restoration:
    """One record on its way back into the script. The baseline must be pinned."""

    def __init__(self, state: ScriptState, read: Callable[[], Json], terms: Terms) -> None:
        self._state, self._read, self._terms = state, read, terms
        self._restorer = Restorer(state.baseline, Decoder(state.baseline, terms))
        self.saved = read()
        self._is_used = False
        for path, seed in self.saved.get("seeds", {}).items() if terms.is_new_rank else ():
            node = state.baseline.resolve(path)
            if node and node.sign != seed:  # The script seeds it differently on each rank.
                self._restorer.decoder.own_generators.add(node.id)

    def apply(self, scopes: Sequence[Scope], *, moves_iterators: bool, is_lenient: bool) -> None:
        """Raises MisfitError. It may be called again, after the loops' iterators have moved."""
        if self._is_used:  # The script may have changed the lists and dicts that it was given.
            self.saved = self._read()
        self._is_used = True
        self._restorer.apply(
            self.saved["changes"], scopes, moves_iterators=moves_iterators, is_lenient=is_lenient
        )
        if "process" in self.saved:
            self._state.process.apply(self.saved["process"])

    def check(self, scopes: Sequence[Scope], *, anyway: bool) -> list[str]:
        """Refuse the resume if a check fails. Return the names of those that have passed."""
        saved, state = self.saved, self._state
        if "fingerprints" not in saved or not self._terms.is_same_world:
            return []
        walk = Walk(state.baseline, state.elsewhere())
        lost = self._restorer.take_back_the_rest(walk, scopes, state.roots)
        passed = []
        if other_data := set_up.differences(saved["set_up"], walk):
            object_to(
                f"the script has built {listed(other_data)} with other values than when the run "
                "began. Undo your change, or seed what makes it. If it does not matter, pass it to "
                "resil.resume.ignore()",
                anyway,
            )
        else:
            passed.append("set-up")
        if not (lost := lost + self._differing(walk, scopes)):
            passed.append("state")
        elif saved["has_threads"] or links.has_own_threads():
            log_once(
                f"{listed(lost)} has other values than were saved, as a thread may have changed it"
            )
        else:
            object_to(f"{listed(lost)} did not come back as it was saved. {_WAYS_TO_SAVE}", anyway)
        if reordered := self._restorer.decoder.reordered_sets:
            log_once(
                f"the set {listed(reordered)} has its items in another order now. That changes the "
                "run only if the script goes through it unsorted"
            )
        clocks.restore_ages(saved["ages"], walk, scopes)
        return passed

    def _differing(self, walk: Walk, scopes: Sequence[Scope]) -> list[str]:
        decoder, baseline = self._restorer.decoder, self._state.baseline

        def find(path: str) -> tuple[Node, Any] | None:
            node = decoder.node_at(path)
            return (node, baseline.value_of(node)) if node else None

        fingerprinter = Fingerprinter(walk, decoder.paths, decoder.added)
        now = fingerprinter.of_all(self.saved["changes"], scopes, find)
        then: Mapping[str, int] = self.saved["fingerprints"]
        return [path for path, digest in then.items() if now.get(path, digest) != digest]
