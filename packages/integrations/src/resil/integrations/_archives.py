"""Read the files of `torch.save` without running code, and find damage in them."""

import enum
import io
import pickle
import re
import sys
import types
import zipfile
import zlib
from typing import IO, Any

import torch

# Calling any of these builds a value from plain arguments, and does nothing else.
_DATA_TYPES = re.compile(
    r"""
    (builtins|__builtin__)\.(bool|int|long|float|complex|str|unicode|bytes|bytearray
        |tuple|list|dict|set|frozenset|range|xrange|slice)
    | _codecs\.encode | typing\.Any | argparse\.Namespace | types\.SimpleNamespace
    | collections\.(OrderedDict|defaultdict|Counter|deque)
    | datetime\.(date|time|datetime|timedelta|timezone)
    | pathlib(\._local)?\.(Pure)?(Posix)?Path
    | numpy\.(ndarray|dtype)
    | numpy\._?core\.(multiarray\.(_reconstruct|scalar)|numeric\._frombuffer)
    | torch\.(Size|device|Tensor) | torch\.nn\.parameter\.Parameter
    | torch\.serialization\._get_layout | torch\._tensor\._rebuild_from_type_v2
    | torch\._utils\._rebuild_(tensor_v[23]|parameter|parameter_with_state|sparse_tensor|qtensor)
    | torch\.storage\.UntypedStorage
    | torch\.optim\.swa_utils\.SWALR\._(cosine|linear)_anneal
    | lightning(\.|_)fabric\.utilities\.data\.AttributeDict
    | omegaconf\.(dictconfig\.DictConfig|listconfig\.ListConfig|base\.(Container)?Metadata
        |nodes\.\w+Node)
    """,
    re.VERBOSE,
)
ZIP_MAGIC = b"PK\x03\x04"


class Unloaded:
    """It stands for a class or function that was not loaded, and for whatever that would make."""

    name = ""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def _ignore(self, *args: object) -> None:
        pass

    __call__ = __setstate__ = __setitem__ = append = extend = _ignore

    def __repr__(self) -> str:
        return f"<{self.name}, which resil has not loaded>"


def load(file: IO[bytes], **options: Any) -> Any:
    """Load a file of `torch.save`, or a plain pickle. What is not data becomes `Unloaded`.

    `weights_only=True` would refuse the whole file for one hyperparameter that a resume never
    reads, and takes neither a plain pickle nor a deque.
    """
    is_archive = file.read(len(ZIP_MAGIC)) == ZIP_MAGIC
    file.seek(0)
    if not is_archive:
        return _Unpickler(file).load()
    with zipfile.ZipFile(file) as archive:
        if any(name.endswith("constants.pkl") for name in archive.namelist()):
            raise pickle.UnpicklingError("it is a TorchScript program")  # torch would load that.
    file.seek(0)
    return torch.load(file, pickle_module=_RESTRICTED, weights_only=False, **options)


def unloaded_in(value: object) -> list[str]:
    """Name what `load` has left out of a value."""
    names = set()

    class Walker(pickle.Pickler):
        def persistent_id(self, part: Any) -> object:
            if issubclass(part if isinstance(part, type) else type(part), Unloaded):
                names.add(part.name)
                return part.name
            return "tensor" if isinstance(part, torch.Tensor) else None

    Walker(io.BytesIO()).dump(value)
    return sorted(names)


def is_intact(file: IO[bytes]) -> bool:
    """Read it back, and compare each of its records with the check that torch has stored."""
    try:
        with zipfile.ZipFile(file) as archive:
            return not torch.serialization.get_crc32_options() or archive.testzip() is None
    # A flipped bit in the index can ask for another compression, version or a password.
    except (zipfile.BadZipFile, zlib.error, OSError, EOFError, RuntimeError, ValueError):
        return False


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{module}.{name}"
        if full_name == "torch.storage._load_from_bytes":  # This is a tensor in a plain pickle.
            return _load_storage
        if _DATA_TYPES.fullmatch(full_name):
            return super().find_class(module, name)
        found = vars(sys.modules[module]).get(name) if module in sys.modules else None
        is_enum = isinstance(found, enum.EnumMeta) and len(found.__members__) > 0
        is_constant = isinstance(found, torch.dtype | torch.qscheme)
        is_allowed = any(found is allowed for allowed in torch.serialization.get_safe_globals())
        if is_enum or is_constant or is_allowed:
            return found
        return type("Unloaded", (Unloaded,), {"name": full_name})


_RESTRICTED = types.SimpleNamespace(
    __name__=__name__,
    Unpickler=_Unpickler,
    load=lambda file, **options: _Unpickler(file, **options).load(),
)


def _load_storage(data: bytes) -> Any:
    """It is in torch's old format, which `weights_only=True` no longer takes in torch 2.16."""
    if data.startswith(ZIP_MAGIC):
        return load(io.BytesIO(data))
    return torch.load(io.BytesIO(data), pickle_module=_RESTRICTED, weights_only=False)
