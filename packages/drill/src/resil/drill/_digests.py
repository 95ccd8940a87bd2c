"""Hash tensors and random generators, on the tensors' own device and without drawing numbers."""

import random
import sys
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

import torch

from resil.core.system.gpu import own_gpu

_CHUNK = 1 << 20
_SAMPLE_SIZE = 64
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_DEEPEST = 6


def digest(value: object) -> int:
    """Hash the tensors and numbers that a value holds, in their order."""
    parts = [_of_tensor(v) if isinstance(v, torch.Tensor) else v for v in _leaves(value)]
    return zlib.crc32(repr(parts).encode())


def sample(tensors: Sequence[torch.Tensor]) -> list[float]:
    """Return a few of the tensors' values, taken from the same places every time."""
    chosen = tensors[:: max(len(tensors) // _SAMPLE_SIZE, 1)]
    per_tensor = max(_SAMPLE_SIZE // max(len(chosen), 1), 1)
    values = []
    for tensor in chosen:
        flat = _local(tensor).reshape(-1)
        stride = max(len(flat) // per_tensor, 1)
        values += flat[::stride][:per_tensor].tolist()
    return [abs(value) if isinstance(value, complex) else value for value in values]


def generators() -> dict[str, int]:
    states = {"torch's": digest(torch.get_rng_state()), "Python's": hash(random.getstate()[1])}
    if numpy_random := sys.modules.get("numpy.random"):
        _, words, position, *_ = numpy_random.get_state()
        states["numpy's"] = zlib.crc32(words.tobytes(), position)
    if (gpu := own_gpu()) is not None:
        states["CUDA's"] = digest(torch.cuda.get_rng_state(gpu))
    return states


def _leaves(value: object, depth: int = 0) -> Iterator[object]:
    if isinstance(value, torch.Tensor | int | float):
        yield value
    elif isinstance(value, Mapping) and depth < _DEEPEST:
        for key in sorted(value, key=str):
            yield from _leaves(value[key], depth + 1)
    elif isinstance(value, list | tuple) and depth < _DEEPEST:
        for item in value:
            yield from _leaves(item, depth + 1)


def _local(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _of_tensor(tensor: torch.Tensor) -> int:
    """Hash a tensor's bits, as a sum that weights each word by its place and may wrap around."""
    tensor = _local(tensor)
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta or tensor.is_nested:
        return 0
    flat = tensor.resolve_conj().reshape(-1).contiguous()
    words = flat.view(_INTEGERS[min(tensor.element_size(), 8)])
    total = 0
    for chunk in torch.split(words, _CHUNK):
        total = total * 31 + int((chunk * _weights(chunk.device)[: len(chunk)]).sum())
    return total


@cache
def _weights(device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        places = torch.arange(1, _CHUNK + 1, device=device)
        return (places * places * 0x5851F42D4C957F2D >> 11) | 1
