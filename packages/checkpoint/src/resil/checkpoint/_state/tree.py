"""Split a state into its tensors and a JSON structure, and put the two together again."""

import base64
import ctypes
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from importlib import import_module
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy

from resil.checkpoint._errors import UnsavableError

Where = tuple[str | int, ...]  # These keys lead from the top of the state down to a value.
Json = Any

ALIGNMENT = 16  # This suits every dtype.

_SCALARS = {type(None), bool, int, float, str}
_MAPPINGS: dict[str, type] = {"dict": dict, "ordered": OrderedDict, "counter": Counter}
_MAPPING_TAGS = {kind: tag for tag, kind in _MAPPINGS.items()}
_SEQUENCES: dict[str, type] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "size": torch.Size,
}
_SEQUENCE_TAGS = {kind: tag for tag, kind in _SEQUENCES.items()}


class TensorSpec(NamedTuple):
    dtype: str
    shape: list[int]
    device: str  # Only the device's type is kept, as a rank may get another GPU.
    shards: list[int | None] | None  # Each axis of a DTensor's mesh splits this dimension.


def key_of(where: Where) -> str:
    """Return the key that torch.distributed.checkpoint would give to this value."""
    return ".".join(map(str, where))


def unique_keys(wheres: Iterable[Where]) -> dict[Where, str]:
    """The key "a.b" and the key "b" inside "a" would otherwise have one name in a checkpoint."""
    keys: dict[Where, str] = {}
    counts: Counter[str] = Counter()
    for where in wheres:
        counts[key := key_of(where)] += 1
        keys[where] = key if counts[key] == 1 else f"{key}#{counts[key]}"
    return keys


def dtype_named(name: str) -> torch.dtype:
    found = vars(torch).get(name)  # getattr would import a module for some names.
    if not isinstance(found, torch.dtype):
        raise ValueError(f"{name!r} is not a dtype")
    return found


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's shard of a DTensor, or a plain tensor. Turn gradients off to fill it."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def without_aliases(tensors: dict[Where, torch.Tensor]) -> dict[Where, torch.Tensor]:
    """Keep only the first name of tied weights, so that their bytes are read once."""
    firsts: dict[object, Where] = {}
    for where, tensor in tensors.items():
        memory = tensor.data_ptr() or id(tensor)
        firsts.setdefault((memory, tensor.stride(), tensor.dtype, tensor.shape), where)
    return {where: tensors[where] for where in firsts.values()}


def is_odd(value: object) -> bool:
    """Return whether it is a tensor that a plain `copy_` would refuse to fill."""
    if type(value) is not torch.Tensor or value.layout != torch.strided:
        return False
    return value.is_inference() or _without_repeats(value) is not value


def fill(live: torch.Tensor, stored: torch.Tensor) -> torch.Tensor:
    if not is_odd(live):
        with torch.no_grad():
            return live.copy_(stored)
    with torch.inference_mode(live.is_inference()), torch.no_grad():
        once = _without_repeats(live)
        once.copy_(stored[tuple(map(slice, once.shape))])
    return live


def _without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """An expanded tensor has many elements in one place."""
    for dim, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
        tensor = tensor.narrow(dim, 0, 1) if size > 1 and not stride else tensor
    return tensor


def bytes_of(tensor: torch.Tensor) -> bytes:
    """Read a small tensor by its address, which is far quicker than any torch operation."""
    is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.is_contiguous()
    if not is_plain or tensor.is_conj() or tensor.is_neg():
        local = local_part(tensor.detach())
        tensor = torch.empty(local.shape, dtype=local.dtype, device="cpu").copy_(local)
    size = tensor.nbytes
    return ctypes.string_at(tensor.data_ptr(), size) + bytes(-size % ALIGNMENT)


def specs_in(structure: Mapping[str, Json]) -> dict[Where, TensorSpec]:
    specs: dict[Where, TensorSpec] = {}
    for name, layout in structure.items():
        join(layout, (name,), specs.setdefault, portable=True)  # type: ignore[arg-type]
    return specs


def split(value: Any, where: Where, tensors: dict[Where, torch.Tensor]) -> Json:
    """Return the structure of a value, and add its tensors to `tensors` without copying them."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind is dict:  # This is the commonest case, and an abstract class is slow to test for.
        return {"dict": _pairs(value, where, tensors)}
    if isinstance(value, torch.Tensor):
        if kind is not torch.Tensor and is_lazy(value):
            return None
        tensors[where] = value
        return {"tensor": _spec_of(value, where)}
    if isinstance(value, Mapping):
        return {_MAPPING_TAGS.get(kind, "dict"): _pairs(value, where, tensors)}
    if kind is list and _SCALARS.issuperset(map(type, value)):
        return value.copy()
    if kind is list or kind in _SEQUENCE_TAGS:
        items = [
            item if type(item) in _SCALARS else split(item, (*where, index), tensors)
            for index, item in enumerate(value)
        ]
        return items if kind is list else {_SEQUENCE_TAGS[kind]: items}
    return _split_rare(value, where, tensors)


def join(
    structure: Json,
    where: Where,
    tensor_for: Callable[[Where, TensorSpec], torch.Tensor],
    *,
    portable: bool = False,
) -> Any:
    """Rebuild the value that `split` took apart. Its tensors may be filled afterwards.

    A `portable` result has only what `torch.load` accepts by default: no numpy, and no Path.
    """
    inner = partial(join, tensor_for=tensor_for, portable=portable)
    if isinstance(structure, list):
        return [inner(item, (*where, index)) for index, item in enumerate(structure)]
    if not isinstance(structure, dict):
        return structure
    ((tag, body),) = structure.items()
    if tag in _MAPPINGS:
        items = {inner(key, where): item for key, item in body}
        return _MAPPINGS[tag]({k: inner(v, (*where, _name(k, items))) for k, v in items.items()})
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](inner(body, where))
    if tag in ("tensor", "array"):
        tensor = tensor_for(where, TensorSpec(*body))
        return tensor.numpy() if tag == "array" and not portable else tensor
    if tag == "number":
        dtype, number = body
        return number if portable else import_module("numpy").dtype(dtype).type(number)
    return body if tag == "path" and portable else _BUILD_RARE[tag](body)


def _pairs(value: Mapping[Any, Any], where: Where, tensors: dict[Where, torch.Tensor]) -> Json:
    return [
        [
            key if type(key) is str else split(key, where, tensors),
            item if type(item) in _SCALARS else split(item, (*where, _name(key, value)), tensors),
        ]
        for key, item in value.items()
    ]


def _name(key: object, siblings: Mapping[Any, Any]) -> str:
    name = str(key)
    is_taken = not isinstance(key, str) and name in siblings  # The keys 1 and "1" differ.
    return f"{type(key).__name__}({name})" if is_taken else name


def _spec_of(tensor: torch.Tensor, where: Where) -> TensorSpec:
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
        raise UnsavableError(
            f"cannot save {key_of(where)}: it is a sparse, quantized or meta tensor; "
            "return a dense one from state_dict"
        )
    shards, device = None, "cpu" if tensor.is_cpu else tensor.device.type
    if isinstance(tensor, DTensor):
        if any(placement.is_partial() for placement in tensor.placements):
            raise UnsavableError(
                f"cannot save {key_of(where)}: it is a partial sum; reduce it first"
            )
        shards = [getattr(placement, "dim", None) for placement in tensor.placements]
    return TensorSpec(_name_of(tensor.dtype), list(tensor.shape), device, shards)


@cache
def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _split_rare(value: Any, where: Where, tensors: dict[Where, torch.Tensor]) -> Json:
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.ndarray) and value.dtype.kind in "biufc":
        tensors[where] = torch.from_numpy(numpy.require(value, requirements="CW"))
        return {"array": _spec_of(tensors[where], where)}
    if numpy and isinstance(value, numpy.generic) and value.dtype.kind in "biuf":
        return {"number": [value.dtype.name, value.item()]}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, torch.dtype):
        return {"dtype": _name_of(value)}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if isinstance(value, PurePath):
        return {"path": str(value)}
    if hasattr(value, "load_state_dict"):
        name = key_of(where)
        raise UnsavableError(f"cannot save {name} inside a dict; give it its own name in state")
    raise UnsavableError(
        f"cannot save {key_of(where)}: loading a {type(value).__name__} would run code; "
        "use numbers, strings, lists, dicts and tensors, or give it state_dict and load_state_dict"
    )


_BUILD_RARE: dict[str, Callable[[str], Any]] = {
    "bytes": base64.b64decode,
    "dtype": dtype_named,
    "device": torch.device,
    "path": Path,
}
