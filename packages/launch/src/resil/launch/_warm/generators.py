"""Give each forked worker the random state that a cold start would have given it.

A fork repeats the generators of torch and numpy, and reseeds `random`. Instead, one that the
imports seeded must keep its state, and one that they left alone must start afresh.
"""

import sys
from typing import Any

from resil.core.hooks.after_import import after_import

_WORDS = 624  # A Mersenne Twister, as in `random` and numpy, has a key of this many words.
_MOST_TWISTS = 256

# A generator's state is its seed (for a twister, its key) and how far it has got from there.
_State = tuple[Any, Any]


def _state(name: str) -> _State:
    module = sys.modules[name]
    if name == "random":
        words = module.getstate()[1]
        return words[:_WORDS], words[_WORDS]
    if name == "numpy.random":
        state = module.get_state(legacy=False)["state"]
        return tuple(int(word) for word in state.get("key", ())), state.get("pos")
    generator = module.default_generator
    return generator.initial_seed(), generator.get_state().tolist()


def _follows_from(first_key: Any, key: Any) -> bool:
    """Whether drawing numbers alone leads from one key to the other."""
    twister = sys.modules["random"].Random()
    twister.setstate((3, (*first_key, _WORDS), None))
    for _ in range(_MOST_TWISTS):
        twister.getrandbits(32 * _WORDS)
        if twister.getstate()[1][:_WORDS] == key:
            return True
    return False


class Generators:
    def __init__(self) -> None:
        self._fresh: dict[str, _State] = {}
        self._seeded: set[str] = set()
        for name in ("random", "numpy.random", "torch"):
            self._record_fresh_state(name)

    def _record_fresh_state(self, name: str) -> None:
        after_import(name, lambda _: self._fresh.update({name: _state(name)}))

    def review(self) -> bool:
        """Call this after each import. It returns True if numbers were drawn with no seed."""
        drawn = False
        for name, fresh in self._fresh.items():
            if name in self._seeded or (now := _state(name)) == fresh:
                continue
            if now[0] == fresh[0] or (name != "torch" and _follows_from(fresh[0], now[0])):
                drawn = True
            else:
                self._seeded.add(name)
        return drawn

    def capture(self) -> object:
        """Return the state that a fork would destroy, for `renew` to put back."""
        return sys.modules["random"].getstate() if "random" in self._seeded else None

    def renew(self, captured: object) -> None:
        """Call this in a forked worker."""
        if captured:
            sys.modules["random"].setstate(captured)
        unseeded = self._fresh.keys() - self._seeded
        if "numpy.random" in unseeded:
            sys.modules["numpy.random"].seed()
        if "torch" in unseeded:
            sys.modules["torch"].default_generator.seed()
