"""How each kind of thing in a Checkpointer's state is read, and written back."""

import itertools
import re
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from resil.checkpoint._state import generators, rnn_dropout
from resil.checkpoint._state.data.epochs import Epochs
from resil.checkpoint._state.data.position import Position
from resil.checkpoint._state.data.usage_checker import LoaderUsageChecker
from resil.checkpoint._state.tree import Where, fill, is_odd, local_part
from resil.core import UsageError

_COMPILED = re.compile(r"(^|(?<=\.))_orig_mod\.")
_NAMES_SHOWN = 3


class MisfitError(Exception):
    """The stored state does not fit the script's objects, as when the model has changed."""


class Entry(ABC):
    per_rank = False
    in_place = False  # If True, a restore fills the very tensors that `read` returns.
    is_optional = False  # If True, a checkpoint may lack it.

    @abstractmethod
    def read(self) -> Any: ...

    @abstractmethod
    def write(self, state: Any, same_world: bool) -> None: ...

    def check(self, state: Any) -> None:  # noqa: B027 - most kinds cannot tell
        """Raise MisfitError if `write` would not fit. The tensors are not filled yet."""

    def is_per_rank(self, where: Where) -> bool:
        return self.per_rank

    def is_weight(self, where: Where, tensor: torch.Tensor) -> bool:
        """Return whether the tensor is a parameter or an optimizer's, and so must stay finite."""
        return tensor.requires_grad and tensor.is_leaf

    def can_fill(self, where: Where, live: torch.Tensor) -> bool:
        return self.in_place

    def borrows(self, where: Where) -> bool:
        """Return whether a view of a snapshot will do, which is good until the next is taken."""
        return False

    def model_for(self, where: Where) -> torch.Tensor | None:
        """Return a tensor to copy the sharding from, for a stored one that does not exist yet."""
        return None


class ModuleEntry(Entry):
    """A module, saved under the bare model's keys so that DDP and compilation can come and go."""

    in_place = True

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._wrappers: list[str] = []
        for name, submodule in module.named_modules():
            if any(kind.__name__ == "FullyShardedDataParallel" for kind in type(submodule).__mro__):
                raise UsageError(
                    "FullyShardedDataParallel cannot be saved; use fully_shard (FSDP2)"
                )
            if isinstance(submodule, DistributedDataParallel):
                self._wrappers.insert(0, f"{name}." if name else "")
        rnn_dropout.note_model(module)
        self._bare_keys: dict[str, str] = {}
        self._parameter_keys = set(self.parameters())

    def parameters(self) -> dict[str, nn.Parameter]:
        named = self.module.named_parameters(remove_duplicate=False)
        return {self.bare(name): parameter for name, parameter in named}

    def read(self) -> dict[str, Any]:
        return {self.bare(key): value for key, value in self.module.state_dict().items()}

    def is_weight(self, where: Where, tensor: torch.Tensor) -> bool:
        return where[1] in self._parameter_keys

    def is_per_rank(self, where: Where) -> bool:
        return self.per_rank or where[1] not in self._parameter_keys

    def check(self, state: Any) -> None:
        current = self.read()
        require_same_names(current, state)
        for key in self._parameter_keys & set(current):  # A module may resize a buffer on loading.
            if not is_lazy(current[key]) and current[key].shape != state[key].shape:
                saved, now = list(state[key].shape), list(current[key].shape)
                raise MisfitError(f"{key} was saved as {saved} and is {now} now")

    def write(self, state: Any, same_world: bool) -> None:
        current = self.module.state_dict()
        ours: Any = OrderedDict((key, state[self.bare(key)]) for key in current)
        ours._metadata = getattr(current, "_metadata", None)  # noqa: SLF001 - BatchNorm reads its version here
        odd = {key: live for key, live in current.items() if is_odd(live)}
        for key, live in odd.items():
            fill(live, ours.pop(key))
        has_own_load = type(self.module).load_state_dict is not nn.Module.load_state_dict
        if has_own_load or self._parameter_keys <= set(map(self.bare, current)):
            self.module.load_state_dict(ours, **({"strict": False} if odd else {}))
            return
        # The script's own `state_dict` drops or renames weights, as for an adapter.
        weights = itertools.chain(self.module.parameters(), self.module.buffers())
        addresses = {local_part(weight).data_ptr() for weight in weights}
        for key in self.module.load_state_dict(ours, strict=False).unexpected_keys:
            if (
                not torch.is_tensor(live := current[key])
                or local_part(live).data_ptr() not in addresses
            ):
                raise MisfitError(f"its state_dict has {key}, which load_state_dict does not take")
            fill(live, ours[key])

    def bare(self, key: str) -> str:
        if key not in self._bare_keys:
            bare = key
            for prefix in self._wrappers:
                if bare.startswith(f"{prefix}module."):
                    bare = prefix + bare.removeprefix(f"{prefix}module.")
            bare = _COMPILED.sub("", bare)
            self._bare_keys[key] = bare.replace("_checkpoint_wrapped_module.", "")
        return self._bare_keys[key]


class StatefulEntry(Entry):
    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def read(self) -> Any:
        return self._owner.state_dict()

    def write(self, state: Any, same_world: bool) -> None:
        self._owner.load_state_dict(state)


class TensorEntry(Entry):
    in_place = True

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def read(self) -> torch.Tensor:
        return self._tensor

    def check(self, state: Any) -> None:
        if not isinstance(state, torch.Tensor) or state.shape != self._tensor.shape:
            saved = list(state.shape) if isinstance(state, torch.Tensor) else "something else"
            raise MisfitError(f"it was saved as {saved} and is {list(self._tensor.shape)} now")

    def write(self, state: Any, same_world: bool) -> None:
        fill(self._tensor, state)


class ValuesEntry(Entry):
    """A dict of plain values. Keys that were not saved are kept, so a script can gain a counter."""

    def __init__(self, values: dict[Any, Any]) -> None:
        self._values = values
        self.filled: set[int] = set()  # The tensors at these addresses are already restored.

    def read(self) -> dict[Any, Any]:
        return self._values

    def check(self, state: Any) -> None:
        if not isinstance(state, Mapping):
            raise MisfitError("what was saved is not a dict")

    def is_per_rank(self, where: Where) -> bool:
        return True

    def write(self, state: Any, same_world: bool) -> None:
        for key, stored in state.items():
            self._values[key] = self._merged(self._values.get(key), stored)

    def _merged(self, current: Any, stored: Any) -> Any:
        """Restore in place where possible, as a model or optimizer may refer to the old object."""
        if isinstance(current, dict) and isinstance(stored, Mapping):
            merged = {key: self._merged(current.get(key), value) for key, value in stored.items()}
            current.clear()
            for key, value in merged.items():
                current[key] = value
            return current
        if isinstance(current, list) and isinstance(stored, list):
            olds = itertools.chain(current, itertools.repeat(None))
            current[:] = [self._merged(old, new) for old, new in zip(olds, stored, strict=False)]
            return current
        if not (isinstance(current, torch.Tensor) and isinstance(stored, torch.Tensor)):
            return stored
        if (current.shape, current.dtype) != (stored.shape, stored.dtype):
            return stored
        if (address := local_part(current).data_ptr()) in self.filled:
            return current if torch.equal(current, stored.to(current.device)) else stored
        self.filled.add(address)
        return fill(current, stored)


class GeneratorEntry(Entry):
    per_rank = True

    def __init__(self, generator: object | None) -> None:
        """None stands for the global generators of Python, numpy, torch and CUDA."""
        self._generator = generator

    def read(self) -> Any:
        if self._generator is None:
            return generators.global_states()
        return generators.state_of(self._generator)

    def write(self, state: Any, same_world: bool) -> None:
        if self._generator is None:
            generators.set_global_states(state)
        else:
            generators.set_state(self._generator, state)


class LoaderEntry(Entry):
    per_rank = True

    def __init__(self, name: str, source: Any, beside: Sequence[Epochs]) -> None:
        self._epochs = source if isinstance(source, Epochs) else None
        self._loader = source.loader if self._epochs else source
        self._position = Position.of(self._loader)
        self._beside = beside
        self._position.flaws.name = f"the loader {name!r}"
        self.checker = LoaderUsageChecker(
            self._position, self._epochs, follows_epochs=bool(beside) and not self._epochs
        )

    def read(self) -> dict[str, Any]:
        if self._epochs:
            state = self._epochs._state_dict()  # noqa: SLF001 - hidden from users
        else:
            usage_ends_it = self._is_cut_short or self.checker.has_abandoned_its_pass
            state = self._position.state_dict(end_the_pass=usage_ends_it)
        return {**state, "usage": self.checker.state()}

    @property
    def _is_cut_short(self) -> bool:
        """`zip` drops its other loaders when the first one runs out."""
        has_ended = any(loader._is_between_passes for loader in self._beside)  # noqa: SLF001 - hidden from users
        return has_ended and not self._position.is_in_a_pass

    def check(self, state: Any) -> None:
        if ("position" in state) != bool(self._epochs) or not {"passes", "position"} & set(state):
            kind = "an Epochs" if self._epochs else "a bare loader"
            raise MisfitError(f"what was saved is not {kind}")

    def write(self, state: Any, same_world: bool) -> None:
        if self._epochs:
            self._epochs._load_state_dict(state, same_world=same_world)  # noqa: SLF001 - hidden from users
        else:
            self._position.load_state_dict(state, same_world=same_world)
        self.checker.note_restore(state, same_world=same_world)


def require_same_names(here: Iterable[str], there: Iterable[str]) -> None:
    problems = []
    for names, verdict in ((set(here) - set(there), "new"), (set(there) - set(here), "gone")):
        if names:
            more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            problems.append(f"{verdict}: {', '.join(sorted(names)[:_NAMES_SHOWN])}{more}")
    if problems:
        raise MisfitError("; ".join(problems))
