"""Store a description of the script's values as one run of bytes, with large tensors beside it.

The bytes are a pickle of plain data, which Python writes in C. Reading it can call nothing but the
two functions here.
"""

from __future__ import annotations

import io
import itertools
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from resil.checkpoint.internal import as_tensor, checksum, pack, unpack
from resil.resume._report import MisfitError

_INLINE_BYTES = 1 << 16
_numbers = itertools.count()

Blobs = Mapping[str, torch.Tensor]


@dataclass
class Record:
    text: torch.Tensor
    blobs: dict[str, torch.Tensor]  # They go by their contents, so that records can share them.

    @classmethod
    def of(cls, value: Any) -> Record:
        """Its blobs are the script's own tensors, and not copies."""
        file = io.BytesIO()
        writer = _Writer(file)
        writer.dump(value)
        return cls(as_tensor(file.getvalue()), writer.blobs)

    def copied(self, earlier: Blobs) -> Record:
        """Return one that outlasts the script's next change. It shares what `earlier` has."""
        blobs = {
            key: earlier[key] if key in earlier else blob.to("cpu", copy=True)
            for key, blob in self.blobs.items()
        }
        return Record(self.text, blobs)

    def read(self) -> Any:
        """Each call makes new lists and dicts, but the blobs stay the same objects."""
        return _Reader(self.text, self.blobs).load()


def _blob(key: str) -> None:
    """A pickle names this function where a blob belongs."""


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=4)
        self.blobs: dict[str, torch.Tensor] = {}

    def reducer_override(self, value: Any) -> Any:
        if value is _blob or value is unpack:
            return NotImplemented
        if not (isinstance(value, torch.Tensor) and value.nbytes > _INLINE_BYTES):
            return unpack, (pack(value),)
        labels = str(value.dtype), tuple(value.shape)
        # A GPU's checksum is too weak to stand for the contents.
        key = f"{checksum([value], labels):016x}" if value.is_cpu else f"gpu{next(_numbers)}"
        self.blobs[key] = value
        return _blob, (key,)


class _Reader(pickle.Unpickler):
    def __init__(self, text: torch.Tensor, blobs: Blobs) -> None:
        super().__init__(io.BytesIO(text.numpy().data))
        self._functions = {"_blob": blobs.__getitem__, "unpack": unpack}

    def find_class(self, module: str, name: str) -> Any:
        if name not in self._functions:
            raise MisfitError(f"it names {module}.{name}, which resil never stores")
        return self._functions[name]
