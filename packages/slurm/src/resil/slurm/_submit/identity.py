"""Tell which experiment a command is, even if the ledger has it under an earlier signature."""

from collections.abc import Collection, Sequence

import msgspec

from resil.slurm._state.experiment import Experiment, Fingerprints, signature_of
from resil.slurm._state.key_order import KeyOrders
from resil.slurm._state.tracker import Tracker


class SignatureMatcher:
    """It caches what it works out from the ledger, as a sweep asks once for each experiment."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._moved_signatures: dict[tuple[str, ...], dict[str, str]] = {}
        self._key_orders: dict[tuple[str, ...], KeyOrders] = {}

    def matched(
        self,
        experiment: Experiment,
        ignore: Sequence[str],
        fingerprints: Fingerprints,
        *,
        in_any_order: bool,
    ) -> Experiment:
        """Give it the signature that it had before a move, or with its keys in another order."""
        if experiment.sig in self._tracker.ledger.entries:
            return experiment
        if sig := self._moved(ignore).get(experiment.sig):
            return msgspec.structs.replace(experiment, sig=sig, has_moved=True)
        is_module = experiment.kind in ("module", "function")
        folders = fingerprints.config_folders(experiment.target, is_module)
        if in_any_order or folders.is_hydras:
            return self._orders_of(experiment, ignore, folders.groups).matched(experiment)
        return experiment

    def _moved(self, ignore: Sequence[str]) -> dict[str, str]:
        """Map the signatures that moved experiments would get now to those that they have."""
        if (key := tuple(ignore)) not in self._moved_signatures:
            known = (entry.experiment for entry in self._tracker.ledger.entries.values())
            moved = {signature_of(other, ignore): other.sig for other in known if other.has_moved}
            self._moved_signatures[key] = moved
        return self._moved_signatures[key]

    def _orders_of(
        self, experiment: Experiment, ignore: Sequence[str], groups: Collection[str]
    ) -> KeyOrders:
        program = experiment.kind, experiment.target
        if (key := (*program, *ignore)) not in self._key_orders:
            known = (entry.experiment for entry in self._tracker.ledger.entries.values())
            alike = (other for other in known if (other.kind, other.target) == program)
            self._key_orders[key] = KeyOrders(alike, ignore, groups)
        return self._key_orders[key]
