"""Notice that training's numbers have stopped being finite. See docs/guides/nonfinite.md."""

from __future__ import annotations

import gc
import logging
import math
import os
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Container, Iterable, Mapping
from functools import cache, partial
from itertools import islice
from typing import Any, Literal, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from resil.core._errors import NonFiniteError
from resil.core.hooks.steps import (
    after_each_step,
    before_each_update,
    before_first_step,
    treat_all_optimizers_as_new,
)
from resil.core.ipc.link import launcher_link
from resil.core.storage.resumable import ResumePlan
from resil.core.system.environment import NONFINITE_VARIABLE
from resil.core.system.gpu import mark_stream, raise_if_failed, send_to_host

_log = logging.getLogger("resil.core")

Action = Literal["warn", "stop", "rollback"]
ACTIONS = ("warn", "stop", "rollback")
Key = TypeVar("Key")
_SAMPLED_VALUES = 1024
# The gap between two samples grows from the first figure to the second, by a tenth each time.
_FIRST_SAMPLE_GAP_S, _LAST_SAMPLE_GAP_S = 0.05, 2.0
# Adam's state is twice the size of the weights. Only a rollback needs the very step that spoilt it.
_STEPS_BETWEEN_STATE_CHECKS = 50


class Position(NamedTuple):
    """A step that every attempt knows by one name, whatever the script's own numbers count."""

    base: int  # The script last passed this step to its Checkpointer, or got it from `restore`.
    updates: int  # The optimizer has made this many steps since.


def can_be_nonfinite(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_meta:
        return False
    return bool(tensor.is_floating_point() and tensor.element_size() > 1)


def first_nonfinite(tensors: Mapping[Key, Any], masks: Container[Key] = ()) -> Key | None:
    """In `masks` only NaN counts, as they are infinite by design. This waits for the GPU."""
    if math.isfinite(_total(tensors.values())):
        return None
    for key, tensor in tensors.items():  # The total may only have overflowed.
        if (tensor.isnan() if key in masks else ~tensor.isfinite()).any():
            return key
    return None


def has_nan(parameters: Iterable[Any]) -> bool:
    """This waits for the GPU. Of a sharded parameter it sees only this rank's shard."""
    tensors = dict(enumerate(filter(can_be_nonfinite, map(_local, parameters))))
    return first_nonfinite(tensors, masks=tensors) is not None


def infinite_now(tensors: Mapping[Key, Any]) -> set[Key]:
    """Before training, this finds the tensors that are infinite by design."""
    if math.isfinite(_total(tensors.values())):
        return set()
    return {key for key, tensor in tensors.items() if tensor.isinf().any()}


def _total(tensors: Iterable[Any]) -> Any:
    """Return one number, on the tensors' device, that is finite only if they all are."""
    if len(tensors := list(tensors)) == 1:
        return tensors[0].detach().sum()
    return sys.modules["torch"].nn.utils.get_total_norm(tensors)


class FiniteWatch:
    """Checks after optimizer steps, and acts on what it or a Checkpointer finds."""

    def __init__(self) -> None:
        self._chosen = os.environ.get(NONFINITE_VARIABLE)
        # Unless the user has asked for more, snapshots and saves are the only full checks.
        self._reads_all = self._chosen in ("stop", "rollback")
        self.has_found = False
        self._base: int | None = None
        # The keys are optimizers' hashes, as each call of `id` would run the audit hooks.
        self._updates: dict[int, int] = {}
        self._masks: WeakKeyDictionary[Any, set[Any]] = WeakKeyDictionary()
        self._on_their_way: deque[tuple[Any, Any, Any, Position]] = deque()
        self._next_sample_at, self._sample_gap_s = 0.0, _FIRST_SAMPLE_GAP_S
        self._checks: Counter[int] = Counter()
        self._skips: set[Position] = set()

    @property
    def action(self) -> str:
        return self._chosen or ("stop" if ResumePlan.of_this_worker() else "warn")

    def act_by(self, action: str | None) -> Callable[[], object]:
        """Return a function that undoes this."""
        undo = partial(self.act_by, self._chosen)
        self._chosen, self._reads_all = action, action in ("stop", "rollback")
        treat_all_optimizers_as_new()  # A sample has looked for masks in fewer tensors.
        return undo

    def mark(self, step: int) -> None:
        self._base = step
        self._updates.clear()

    def skip(self, positions: Iterable[Iterable[int]]) -> None:
        """Leave out the updates of these steps, which have gone bad twice."""
        skips = {Position(*position) for position in positions}
        if skips and not self._skips:
            before_each_update(self._drop_gradients)
        self._skips |= skips

    def will_skip_after(self, step: int) -> bool:
        return any(position.base == step for position in self._skips)

    def note_masks(self, optimizer: Any) -> None:
        self._masks[optimizer] = infinite_now(self._watched(optimizer))

    def after_step(self, optimizer: Any) -> None:
        key = hash(optimizer)
        self._updates[key] = self._updates.get(key, 0) + 1
        now = time.monotonic()
        if (now < self._next_sample_at and not self._reads_all) or self.has_found:
            return
        self._next_sample_at = now + self._sample_gap_s
        self._sample_gap_s = min(self._sample_gap_s * 1.1, _LAST_SAMPLE_GAP_S)
        while self._on_their_way and self._on_their_way[0][0].query():
            self._judge(*self._on_their_way.popleft()[1:])
        masks, position = self._masks.get(optimizer, ()), self._position(optimizer)
        checks = self._checks[hash(optimizer)]
        self._checks[hash(optimizer)] += 1
        with_state = self.action == "rollback" or checks % _STEPS_BETWEEN_STATE_CHECKS == 0
        tensors = self._watched(optimizer, with_state=with_state).items()
        # Clamping hides what is infinite in a mask, and keeps NaN.
        total = _total(tensor.clamp(-1, 1) if key in masks else tensor for key, tensor in tensors)
        answer = send_to_host(total)
        if total.is_cuda:  # It is read at a later step, so that this one does not wait for the GPU.
            self._on_their_way.append((mark_stream(), answer, optimizer, position))
        else:
            self._judge(answer, optimizer, position)

    def found(self, tensor: str, position: Position, *, may_raise: bool = True) -> None:
        """Act on the first bad tensor. Later findings are its consequences."""
        if self.has_found:
            return
        if may_raise:
            raise_if_failed()  # An aborted collective leaves any numbers, and a restart mends that.
        self.has_found = True
        step = f"step {sum(position)}" + (" of this attempt" if self._base is None else "")
        text = f"{tensor} is not finite after {step}"
        action, link = self.action if may_raise else "warn", launcher_link()
        if action == "rollback" and (self._base is None or not link):
            action, text = "stop", f"{text}; a rollback needs resil launch and a Checkpointer"
        if link:
            link.send("nonfinite", text=text, position=position, action=action)
        elif action == "warn":
            _log.warning("%s", text)
        if action != "warn":
            raise NonFiniteError(text)

    def _position(self, optimizer: Any) -> Position:
        return Position(self._base or 0, self._updates.get(hash(optimizer), 0))

    def _drop_gradients(self, optimizer: Any) -> None:
        """An optimizer leaves alone a parameter that has no gradient, and that one's state."""
        base, updates = self._position(optimizer)
        if (base, updates + 1) in self._skips:
            for parameter in _parameters(optimizer):
                parameter.grad = None

    def _judge(self, total: Any, optimizer: Any, position: Position) -> None:
        if not math.isfinite(total):
            tensors = self._watched(optimizer)
            if key := first_nonfinite(tensors, self._masks.get(optimizer, ())):
                index, state = key
                name = _name_of(_parameters(optimizer)[index]) or f"parameter {index}"
                self.found(f"the optimizer's {state} of {name}" if state else name, position)

    def _watched(self, optimizer: Any, *, with_state: bool = True) -> dict[tuple[int, str], Any]:
        """The keys are a parameter's index, and the name of its state or an empty string."""
        parameters, found = _parameters(optimizer), {}
        if not self._reads_all:
            # A bad batch spoils nearly all tensors at once, so one is enough to notice it.
            trained = (i for i in reversed(range(len(parameters))) if parameters[i].requires_grad)
            found = {(index, ""): _sample_of(parameters[index]) for index in islice(trained, 1)}
        else:
            for index, parameter in enumerate(parameters):
                found[index, ""] = _local(parameter)
            for index, parameter in enumerate(parameters if with_state else ()):
                state = optimizer.state.get(parameter, {}).items()
                # A scalar in the state is a count, or a best loss that starts out infinite.
                found |= {(index, k): _local(v) for k, v in state if getattr(v, "ndim", 0)}
        return {key: tensor for key, tensor in found.items() if can_be_nonfinite(tensor)}


@cache
def finite_watch() -> FiniteWatch:
    """The process has one. Call this only after `torch.optim.optimizer` has been imported."""
    watch = FiniteWatch()
    before_first_step(watch.note_masks)
    after_each_step(watch.after_step)
    return watch


def _parameters(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _local(tensor: Any) -> Any:
    if not isinstance(tensor, sys.modules["torch"].Tensor):
        return None
    return tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor.detach()


def _sample_of(parameter: Any) -> Any:
    if type(parameter).__name__ not in ("Parameter", "Tensor", "DTensor"):
        return None  # It may be quantized or offloaded, and a script that asked for nothing has it.
    tensor = _local(parameter)
    if tensor.numel() <= _SAMPLED_VALUES:
        return tensor
    is_flat = tensor.layout == sys.modules["torch"].strided and tensor.is_contiguous()
    return tensor.view(-1)[:_SAMPLED_VALUES] if is_flat else None


def _name_of(parameter: Any) -> str | None:
    """An optimizer does not know its model, so search. The longest name is the outermost one."""
    kind = sys.modules["torch"].nn.Module
    modules = [value for value in gc.get_objects() if issubclass(type(value), kind)]
    named = (module.named_parameters() for module in modules if "_modules" in vars(module))
    names = (name for pairs in named for name, candidate in pairs if candidate is parameter)
    return max(names, key=len, default="").removeprefix("module.") or None
