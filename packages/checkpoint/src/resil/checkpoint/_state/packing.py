"""Pack a small state into one run of bytes, which is cheaper to pass on than its many tensors."""

import json
import math
from typing import Any

import torch

from resil.checkpoint._errors import UnsavableError
from resil.checkpoint._state import tree

_LENGTH_BYTES = 8
_ROUNDED_TO = 256  # A size that stays the same lets a snapshot keep its layout.


def pack(value: Any) -> bytes:
    tensors: dict[tree.Where, torch.Tensor] = {}
    try:
        text = json.dumps(tree.split(value, ("",), tensors)).encode()
    except RecursionError:
        raise UnsavableError("a value contains itself") from None
    length = len(text).to_bytes(_LENGTH_BYTES, "little")
    return b"".join([length, text, *map(tree.bytes_of, tensors.values())])


def unpack(data: bytes) -> Any:
    offset = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")
    structure = json.loads(data[_LENGTH_BYTES:offset])

    def next_tensor(where: tree.Where, spec: tree.TensorSpec) -> torch.Tensor:
        nonlocal offset
        dtype = tree.dtype_named(spec.dtype)
        if not (size := math.prod(spec.shape) * dtype.itemsize):
            return torch.empty(spec.shape, dtype=dtype, device="cpu")
        chunk = bytearray(data[offset : offset + size])
        offset += size + -size % tree.ALIGNMENT
        return torch.frombuffer(chunk, dtype=dtype).view(spec.shape)

    return tree.join(structure, ("",), next_tensor)


def as_tensor(data: bytes) -> torch.Tensor:
    """Pad the bytes with zeros, which `unpack` does not read."""
    return torch.frombuffer(bytearray(data + bytes(-len(data) % _ROUNDED_TO)), dtype=torch.uint8)


def as_bytes(tensor: torch.Tensor) -> bytes:
    return tensor.cpu().numpy().tobytes()
