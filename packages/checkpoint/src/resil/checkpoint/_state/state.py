"""A Checkpointer's state as a whole: captured for a copy, or prepared to be filled."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
from torch.distributed import tensor as dtensor
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils.data import DataLoader

from resil.checkpoint._errors import ResumeError
from resil.checkpoint._state import entries, tree
from resil.checkpoint._state.allocation import FreshMemory
from resil.checkpoint._state.data.epochs import Epochs
from resil.checkpoint._state.data.wrappers import has_own_state, is_loader
from resil.checkpoint._state.entries import Entry, MisfitError
from resil.checkpoint._state.generators import is_generator
from resil.checkpoint._state.optimizers import OptimizerEntry, has_torchs_layout
from resil.checkpoint._state.settings import ModuleSettings
from resil.checkpoint._state.tree import Json, TensorSpec, Where
from resil.core import UsageError
from resil.core.hooks.finite import can_be_nonfinite, first_nonfinite, infinite_now
from resil.core.system.gpu import own_device

RESERVED = "resil"
GENERATORS = f"{RESERVED}.generators"
MODULES = f"{RESERVED}.modules"
Tensors = dict[Where, torch.Tensor]


def is_ours(name: str) -> bool:
    return name.partition(".")[0] == RESERVED


class Capture(NamedTuple):
    structure: dict[str, Json]  # The keys are the names of the entries.
    tensors: dict[Where, torch.Tensor]  # These are the script's own tensors, not copies.


class Restoration(NamedTuple):
    values: dict[str, Any]  # The keys are the names of the entries.
    targets: dict[Where, torch.Tensor]  # These are the tensors in `values`, still to be filled.


class State:
    def __init__(
        self, state: Mapping[str, Any], per_rank: Collection[str], *, resumes_in_place: bool = False
    ) -> None:
        """It `resumes_in_place` if a resume goes on from the very line at which it is read."""
        self._resumes_in_place = resumes_in_place
        if not isinstance(state, Mapping) or not state:
            raise UsageError('state maps names to what is to be saved, as in {"model": model}')
        per_rank = [per_rank] if isinstance(per_rank, str) else per_rank
        if unknown := set(per_rank) - set(state):
            raise UsageError(f"per_rank names {unknown.pop()!r}, which is not in state")
        members = [(top, *member) for top in state for member in _members(top, state[top])]
        found = ((name, value) for _, name, value in members if isinstance(value, torch.nn.Module))
        modules = {name: entries.ModuleEntry(module) for name, module in found}
        epochs = [value for _, _, value in members if isinstance(value, Epochs)]
        self.entries: dict[str, Entry] = {}
        self.masks: set[Where] = set()
        self.differing: set[Where] = set()  # A snapshot has found that these are no replicas.
        for top, name, value in members:
            entry = modules.get(name) or _entry_for(name, value, modules, epochs)
            entry.per_rank |= top in per_rank
            self.entries[name] = entry
        given = (entry for entry in self.entries.values() if isinstance(entry, ModuleSettings))
        self.settings = next(given, None) or ModuleSettings(
            {n: e.module for n, e in modules.items()}
        )
        if modules and self.settings not in self.entries.values():
            self.entries[MODULES] = self.settings
        # The global generators are restored last, as restoring the others may draw from them.
        self.entries[GENERATORS] = entries.GeneratorEntry(None)
        loaders = (
            entry for entry in self.entries.values() if isinstance(entry, entries.LoaderEntry)
        )
        self.loader_checkers = [loader.checker for loader in loaders]

    def watch(self) -> Callable[[], None]:
        """Begin to follow what the loop does, and return a function that ends that."""
        undo = ExitStack()
        undo.callback(self.settings.watch(follows_modes=not self._resumes_in_place))
        for checker in self.loader_checkers:
            undo.callback(checker.watch())
        return undo.close

    def capture(self) -> Capture:
        tensors: dict[Where, torch.Tensor] = {}
        values = ((name, entry.read()) for name, entry in self.entries.items())
        structure = {name: tree.split(value, (name,), tensors) for name, value in values}
        return Capture(structure, tensors)

    def is_per_rank(self, where: Where, tensor: torch.Tensor) -> bool:
        """A DTensor's shards differ too, but together they are one tensor."""
        entry = self.entry_at(where)
        if isinstance(tensor, DTensor):
            return entry.per_rank
        return entry.is_per_rank(where) or where in self.differing

    def replicated(self, tensors: Tensors) -> Tensors:
        """Return those that should be the same on every rank."""
        return {
            where: tensor
            for where, tensor in tensors.items()
            if not (isinstance(tensor, DTensor) or self.is_per_rank(where, tensor))
        }

    def buffers(self) -> Tensors:
        return {
            (name, key): buffer
            for name, entry in self.entries.items()
            if isinstance(entry, entries.ModuleEntry)
            for key, buffer in entry.module.named_buffers()
        }

    def needs_the_weights_of(self, other: "State") -> bool:
        """Whether an optimizer in this state trains parameters that only the other one has."""
        optimizers = (entry for entry in self.entries.values() if isinstance(entry, OptimizerEntry))
        trained = {id(parameter) for entry in optimizers for parameter in entry.parameters()}
        return bool((trained - self.parameter_ids()) & other.parameter_ids())

    def parameter_ids(self) -> set[int]:
        modules = (e.module for e in self.entries.values() if isinstance(e, entries.ModuleEntry))
        return {id(parameter) for module in modules for parameter in module.parameters()}

    def must_be_finite(self, where: Where, tensor: torch.Tensor) -> bool:
        entry = self.entry_at(where)
        # An optimizer's scalar is a count, or a best loss that starts out infinite.
        is_scalar_state = isinstance(entry, OptimizerEntry) and not tensor.ndim
        return entry.is_weight(where, tensor) and can_be_nonfinite(tensor) and not is_scalar_state

    def note_masks(self) -> None:
        """Call this before training. What is infinite now is so by design."""
        with suppress(Exception):  # A restore or a save will say why the state cannot be read.
            self.masks = infinite_now(self._weights(self.capture().tensors))

    def first_nonfinite(self, tensors: Tensors) -> str | None:
        where = first_nonfinite(tree.without_aliases(self._weights(tensors)), self.masks)
        return (where and tree.key_of(where)) or None

    def _weights(self, tensors: Tensors) -> Tensors:
        with torch.no_grad():
            return {w: tree.local_part(t) for w, t in tensors.items() if self.must_be_finite(w, t)}

    def entry_at(self, where: Where) -> Entry:
        return self.entries[str(where[0])]

    def prepare(self, structure: Mapping[str, Json], *, is_new_rank: bool = False) -> Restoration:
        """Check and allocate for a restore, but change nothing yet. Raises MisfitError."""
        current = self.capture().tensors
        restoration, memory = Restoration({}, {}), FreshMemory()

        def target(where: Where, spec: TensorSpec) -> torch.Tensor:
            entry = self.entry_at(where)
            restoration.targets[where] = _target(entry, where, spec, current.get(where), memory)
            return restoration.targets[where]

        for name, entry in self.entries.items():
            if is_new_rank and isinstance(entry, entries.GeneratorEntry):
                continue  # With another rank's generators, it would repeat that rank's dropout.
            if name not in structure and entry.is_optional:
                continue
            if name not in structure:
                known = ", ".join(name for name in structure if not is_ours(name))
                raise MisfitError(f"it has no {name!r}, only {known}")
            try:
                restoration.values[name] = value = tree.join(structure[name], (name,), target)
                entry.check(value)
            except MisfitError as error:
                raise MisfitError(f"in {name!r}, {error}") from None
            except (KeyError, TypeError, AttributeError):
                raise MisfitError(f"{name!r} was saved from another kind of object") from None
        return restoration

    def apply(self, restoration: Restoration, *, same_world: bool = True) -> None:
        in_place = (t for where, t in restoration.targets.items() if self.entry_at(where).in_place)
        filled = {tree.local_part(tensor).data_ptr() for tensor in in_place}
        for name, value in restoration.values.items():
            if isinstance(entry := self.entries[name], entries.ValuesEntry):
                entry.filled = filled
            try:
                entry.write(value, same_world)
            except ResumeError:
                raise
            except Exception as error:
                raise MisfitError(f"{name!r} refused it: {error!r}") from error


def _members(name: object, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the entries for one name. A list or dict of stateful objects gives one for each."""
    is_reserved = str(name).partition(".")[0] in ("", RESERVED)
    if not isinstance(name, str) or (is_reserved and not isinstance(value, Entry)):
        raise UsageError(f"{name!r} cannot be a name in state; use a word other than {RESERVED!r}")
    if isinstance(value, list | tuple | dict) and value:
        inner = value if isinstance(value, dict) else dict(enumerate(value))
        if all(_is_stateful(v) or isinstance(v, Epochs) or is_loader(v) for v in inner.values()):
            for key, child in inner.items():
                yield f"{name}.{key}", child
            return
    yield name, value


def _is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _entry_for(
    name: str, value: Any, modules: Mapping[str, entries.ModuleEntry], epochs: list[Epochs]
) -> Entry:
    if isinstance(value, Entry):  # The framework callbacks bring their own.
        return value
    if isinstance(value, Epochs) or (is_loader(value) and not has_own_state(value)):
        return entries.LoaderEntry(name, value, epochs)
    if isinstance(value, torch.optim.Optimizer) and has_torchs_layout(value):
        return OptimizerEntry(value, modules)
    if _is_stateful(value):
        entry = entries.StatefulEntry(value)
        entry.per_rank = isinstance(value, DataLoader)
        return entry
    if isinstance(value, torch.Tensor):
        return entries.TensorEntry(value)
    if isinstance(value, dict):
        return entries.ValuesEntry(value)
    if is_generator(value):
        return entries.GeneratorEntry(value)
    raise UsageError(
        f"state[{name!r}] is a {type(value).__name__}, which cannot be restored in place; "
        "put plain values in a dict, and give an object state_dict and load_state_dict"
    )


def _target(
    entry: Entry, where: Where, spec: TensorSpec, live: torch.Tensor | None, memory: FreshMemory
) -> torch.Tensor:
    """Choose or allocate the tensor into which a stored one is read."""
    dtype = tree.dtype_named(spec.dtype)
    fits = live is not None and (*live.shape, live.dtype) == (*spec.shape, dtype)
    if live is not None and fits and entry.can_fill(where, live) and not tree.is_odd(live):
        return live
    model = entry.model_for(where) if live is None else live
    if isinstance(model, DTensor):
        if list(model.shape) == spec.shape and (spec.shape or spec.shards):
            return torch.empty_like(model, dtype=dtype)
        if spec.shards and len(spec.shards) == model.device_mesh.ndim:
            placements = [Replicate() if dim is None else Shard(dim) for dim in spec.shards]
            mesh = model.device_mesh
            return dtensor.empty(spec.shape, dtype=dtype, device_mesh=mesh, placements=placements)
    device: Any = "cpu"
    if spec.device == "cuda" and torch.cuda.is_available() and not entry.borrows(where):
        device = own_device("cuda") if model is None else model.device
    if isinstance(entry, OptimizerEntry):
        # A fused kernel goes through the state and the weight in the order of their memory.
        if model is not None and list(model.shape) == spec.shape and not model.is_contiguous():
            return torch.empty_like(model, dtype=dtype, device=device)
        if device == "cpu":
            return memory.empty(spec.shape, dtype)  # This cannot grow, but such state never does.
    return torch.empty(spec.shape, dtype=dtype, device=device)
