"""The private parts of torch that this package needs. The corpus's compiled scripts pin them."""

import sys
from collections.abc import Callable
from typing import Any

from resil.core.hooks.after_import import after_import

_DYNAMO = "torch._dynamo"


def is_under_compile() -> bool:
    """Whether the caller is being traced, or runs between the graphs of a compiled function."""
    if _DYNAMO not in sys.modules:
        return False
    torch = sys.modules["torch"]
    return bool(
        torch.compiler.is_dynamo_compiling()
        or torch._C._dynamo.eval_frame.get_eval_frame_callback()
    )


def never_compile(function: Callable[..., Any]) -> None:
    """`torch.compiler.disable` would add its frame to tracebacks, and reach the callees too."""
    after_import(_DYNAMO, lambda dynamo: dynamo.eval_frame.skip_code(function.__code__))


def has_run_torchscript() -> bool:
    return sys.modules["torch"]._C._last_executed_optimized_graph() is not None


def iterators_have(name: str) -> bool:
    """Whether a DataLoader's iterator has this method."""
    return hasattr(sys.modules["torch"].utils.data.dataloader._BaseDataLoaderIter, name)


def version_of(tensor: Any) -> int:
    """Return a count of the changes in place, but for those through `.data`."""
    return 0 if tensor.is_inference() else int(tensor._version)
