"""Count backward passes and steps, and tell from those whether a loop's top is a safe point."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from resil.checkpoint.internal import local_part
from resil.core.hooks.steps import has_hidden_steps, take_hidden_step
from resil.resume._activity import first_settings
from resil.resume._source.modules import any_marks_a_loop
from resil.resume._torch import version_of
from resil.resume._training.gradients import parameters_of
from resil.resume._training.loop_frames import LoopFrame
from resil.resume._values.baseline import Baseline


class StepCounter:
    def __init__(self) -> None:
        self.backwards = self.steps = 0
        self.stepped: list[Any] = []  # These optimizers have stepped since the safe point.
        self.is_marked: bool | None = None  # If the script marks a loop, nothing else is one.
        self._at_safe_point = 0, 0
        self._trained = weakref.WeakValueDictionary[int, Any]()
        self._versions = weakref.WeakKeyDictionary[Any, int]()
        self._sample: list[tuple[int, Any]] = []
        self._by_hand = weakref.WeakValueDictionary[int, Any]()  # A loop may change these itself.
        self.optimizers_have_stepped = False  # This is about the running stack of loops.
        self._latest: Callable[[], object] = lambda: None  # This optimizer has stepped last.

    @property
    def has_stepped(self) -> bool:
        return self.steps > self._at_safe_point[1]

    def begin_step(self) -> None:
        self._at_safe_point, self.stepped = (self.backwards, self.steps), []

    def count_step(self, optimizer: Any) -> None:
        if optimizer not in self.stepped:
            self.optimizers_have_stepped = True
            self.stepped.append(optimizer)
        if optimizer is not self._latest():
            self._meet(optimizer)
        self.steps += not self.is_marked

    def _meet(self, optimizer: Any) -> None:
        self._latest = weakref.ref(optimizer)
        parameters = optimizer.param_groups[0]["params"]
        if parameters and id(parameters[0]) not in self._trained:
            self._trained.update((id(tensor), tensor) for tensor in parameters_of(optimizer))
        if self.is_marked is None:
            self.is_marked = any_marks_a_loop()

    @property
    def sees_plain_steps(self) -> bool:
        """Whether optimizers make the steps, and the hook hears of them."""
        return self.optimizers_have_stepped and not (self.is_marked or has_hidden_steps())

    def take_whole_step(self, level: LoopFrame) -> list[Any] | None:
        """It is `is_safe` and `begin_step` for plain steps. It returns a step's optimizers."""
        now, (backwards, steps) = (self.backwards, self.steps), level.counts
        level.counts = now
        is_whole = self.backwards > backwards or self.backwards == self._at_safe_point[0]
        if not (self.steps > steps and is_whole):
            return None
        optimizers, self.stepped, self._at_safe_point = self.stepped, [], now
        return optimizers

    def is_new_model(self, optimizer: Any) -> bool:
        return not any(id(parameter) in self._trained for parameter in parameters_of(optimizer))

    def is_safe(self, level: LoopFrame) -> bool:
        """Whether the loop's last pass has made a whole step, which no loop inside it has had."""
        if has_hidden_steps():
            self._look_for_hidden_steps()
        is_by_hand = not (self.optimizers_have_stepped or self.is_marked)
        if is_by_hand and self.backwards > level.counts[0]:
            self._look_for_a_step_by_hand()
        if self.is_marked:
            is_marked, level.is_marked = level.is_marked, False
            return is_marked
        backwards, steps = map(max, level.counts, self._at_safe_point)
        # A loop over optimizers steps with no backward pass, and the gradients are still there.
        is_whole = self.backwards > backwards or self.backwards == self._at_safe_point[0]
        return self.steps > steps and is_whole and level.loop.index > 0

    def _look_for_hidden_steps(self) -> None:
        """A compiled step calls no hook. It raises the parameters' versions, unless it is fused."""
        has_stepped = take_hidden_step()
        for optimizer in list(first_settings):
            trained = [tensor for tensor in parameters_of(optimizer) if tensor.requires_grad]
            version = version_of(trained[-1]) if trained else 0
            is_fused = any(group.get("fused") for group in optimizer.param_groups)
            if version != self._versions.get(optimizer) or (
                has_stepped and is_fused and optimizer.state
            ):
                self._versions[optimizer] = version
                self.count_step(optimizer)

    def begin_stack(self) -> None:
        self.begin_step()
        self.optimizers_have_stepped = False
        self._by_hand.clear()

    def note_loss(self, loss: Any, baseline: Baseline) -> None:
        """Choose two of the parameters that it depends on, and that are older than the loop."""
        watched = list(self._by_hand.values())
        if not watched or not all(map(baseline.node_of, watched)):
            known = (leaf for leaf in _leaves_of(loss) if baseline.node_of(leaf))
            self._by_hand = weakref.WeakValueDictionary({id(p): p for p in islice(known, 2)})
            self._sample = self._sample_by_hand()

    def _look_for_a_step_by_hand(self) -> None:
        """A script with no optimizer may change its parameters itself, even through `.data`."""
        earlier, self._sample = self._sample, self._sample_by_hand()
        pairs = list(zip(earlier, self._sample, strict=False))
        # Comparing the values waits for a GPU, so the versions come first.
        has_new_version = any(then[0] != now[0] for then, now in pairs)
        self.steps += has_new_version or any(a[1].tolist() != b[1].tolist() for a, b in pairs)

    def _sample_by_hand(self) -> list[tuple[int, Any]]:
        return [(version_of(p), _first_values(p)) for p in self._by_hand.values()]


def _leaves_of(loss: Any) -> Iterator[Any]:
    """Yield the tensors that get gradients, the nearest first."""
    losses = loss if isinstance(loss, list | tuple) else [loss]
    queue, seen = deque[Any](getattr(one, "grad_fn", None) for one in losses), {None}
    while queue:
        if (function := queue.popleft()) not in seen:
            seen.add(function)
            queue.extend(earlier for earlier, _ in function.next_functions)
            if hasattr(function, "variable"):
                yield function.variable


def _first_values(parameter: Any) -> Any:
    return local_part(parameter.detach()).flatten()[:8].clone()
