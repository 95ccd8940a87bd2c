"""Read a checkpoint with torch.distributed.checkpoint, and run no code from it.

torch would unpickle `.metadata` and the plain values unchecked. Here `.metadata` may name only
torch's own classes, and plain values come from the structure, which is JSON. Tensors go through
`torch.load(weights_only=True)`.
"""

import io
import json
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint import default_planner, filesystem, metadata

from resil.checkpoint._disk.in_store import downloads
from resil.checkpoint._disk.stored import OUR_FILE, Checksum, StoredCheckpoint
from resil.checkpoint._disk.writing import rank_key, structure_key
from resil.checkpoint._errors import DamageError
from resil.checkpoint._state.tree import Json, Where, dtype_named, specs_in, unique_keys
from resil.core.storage.stores import Url
from resil.core.storage.stores.requests import StoreError
from resil.core.text import short_path

_ALLOWED = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {*metadata.__all__, "_MEM_FORMAT_ENCODING"},
}


class Reader:
    """Reads one rank's part of a checkpoint, and raises DamageError if that goes wrong."""

    def __init__(self, checkpoint: StoredCheckpoint, rank: int) -> None:
        self._checkpoint, self._path, self._rank = checkpoint, checkpoint.path, rank
        self._storage = dcp.FileSystemReader(self._path if isinstance(self._path, Path) else "")
        self._keys: dict[Where, str] = {}
        with self._as_damage():
            data = self._checked(".metadata", (self._path / ".metadata").read_bytes())
            self._metadata = _Unpickler(io.BytesIO(data)).load()
            for place in self._metadata.storage_data.values():
                if not OUR_FILE.fullmatch(place.relative_path) or place.transform_descriptors:
                    raise ValueError(f"its .metadata points at {place.relative_path!r}")
            self._storage.set_up_storage_reader(self._metadata, False)

    def structure(self) -> dict[str, Json]:
        with self._as_damage():
            key = structure_key(self._rank)
            text = bytearray(self._metadata.state_dict_metadata[key].size.numel())
            self._load({key: torch.frombuffer(text, dtype=torch.uint8)})
            structure = dict(json.loads(text))
            self._keys = unique_keys(specs_in(structure))
            return structure

    def fill(self, targets: Mapping[Where, torch.Tensor]) -> None:
        """Call this after `structure`."""
        stored, wanted = self._metadata.state_dict_metadata, {}
        for where, target in targets.items():
            key = self._keys[where]
            own = rank_key(self._rank, key)
            wanted[own if own in stored else key] = target.detach()
        with self._as_damage():
            self._load(wanted)

    def _load(self, targets: dict[str, torch.Tensor]) -> None:
        planner = _TensorsOnly(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner(targets, self._metadata)
        plan = default_planner.create_default_local_load_plan(targets, self._metadata)
        if not isinstance(folder := self._path, Url):
            self._storage.read_data(plan, planner).wait()
            return
        items: dict[str, list[Any]] = {}
        for item in plan.items:
            name = self._metadata.storage_data[item.storage_index].relative_path
            items.setdefault(name, []).append(item)
        for name, data in zip(items, downloads(folder / name for name in items), strict=True):
            self._storage.fs = _Downloaded(self._checked(name, data))
            self._storage.read_data(dcp.LoadPlan(items[name]), planner).wait()

    def _checked(self, name: str, data: bytes) -> bytes:
        """A store's files are checked as they arrive, so that each is downloaded only once."""
        if Checksum.of(data) != self._checkpoint._files[name]:  # noqa: SLF001 - hidden from users
            raise DamageError(f"{short_path(self._path / name)} fails its checksum")
        return data

    @contextmanager
    def _as_damage(self) -> Iterator[None]:
        try:
            yield
        except (MemoryError, torch.OutOfMemoryError, StoreError, DamageError):
            raise  # An older checkpoint is no smaller, and no easier to reach.
        except Exception as error:
            reason = str(error).partition("\n")[0]
            raise DamageError(f"cannot read {short_path(self._path)} ({reason})") from None


class _Downloaded(filesystem.FileSystem):
    """Gives torch's reader the one file that it is about to ask for."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def create_stream(self, path: Any, mode: str) -> Any:
        return io.BytesIO(self._data)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name in _ALLOWED.get(module, ()):
            return super().find_class(module, name)
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return dtype_named(name)
        raise pickle.UnpicklingError(f"its .metadata would run {module}.{name}")


class _TensorsOnly(dcp.DefaultLoadPlanner):
    def load_bytes(self, read_item: Any, value: Any) -> None:
        raise pickle.UnpicklingError(f"{read_item.dest_index.fqn} is a pickle, not a tensor")
