"""Find the experiment that has the same `key=value` arguments in another order.

The signature itself depends on the order, and must stay as it is for stored experiments to be
found. So the order that came first gives the signature, and any other is matched to it.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from itertools import groupby

from msgspec.structs import replace

from resil.slurm._state.experiment import Experiment, counted_args, signature_of

_PAIR = re.compile(r"(?:--|[+~]{0,2})([A-Za-z_][\w./-]*)(?:@[\w.]*)?=")


class KeyOrders:
    """The experiments of one script. `groups` names its Hydra config groups."""

    def __init__(
        self, known: Iterable[Experiment], ignore: Collection[str], groups: Collection[str]
    ) -> None:
        self._ignore, self._groups = ignore, groups
        self._first: dict[tuple[str, ...], Experiment] = {}
        for experiment in known:
            self._first.setdefault(self._in_one_order(experiment), experiment)

    def matched(self, experiment: Experiment) -> Experiment:
        """Return it with the signature that the first order of its keys was given."""
        first = self._first.setdefault(self._in_one_order(experiment), experiment)
        # One that was submitted with another --ignore only looks the same.
        if first.sig == experiment.sig or signature_of(first, self._ignore) != first.sig:
            return experiment
        return replace(experiment, sig=first.sig, signed_args=first.signed_args or first.args)

    def _in_one_order(self, experiment: Experiment) -> tuple[str, ...]:
        words = [experiment.name or ""]
        args = counted_args(experiment.args, self._ignore)
        for are_pairs, run in groupby(args, lambda word: bool(_PAIR.match(word))):
            neighbours = list(run)
            words += self._sorted(neighbours) if are_pairs else neighbours
        return tuple(words)

    def _sorted(self, pairs: Sequence[str]) -> list[str]:
        """Pairs that can override each other get one sort key, and so keep their order."""
        keys = {match[0]: match[1] for match in map(_PAIR.match, pairs) if match}
        names = set(keys.values())

        def sort_key(pair: str) -> str:
            key = keys[pair.partition("=")[0] + "="]
            if pair.startswith("+") and key.rpartition("/")[2] in self._groups:
                return ""  # Hydra merges the groups that are added in the order of their adding.
            parents = (key[: dot.start()] for dot in re.finditer(r"\.", key))
            return next((parent for parent in parents if parent in names), key)

        return sorted(pairs, key=sort_key)
