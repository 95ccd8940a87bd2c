"""The private parts of torch that this package needs. The corpus's compiled scripts pin them."""

import functools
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


def hear_gradients(callback: Callable[[], bool]) -> None:
    """Call back at each `autograd.grad`, as of `torch.func`, for as long as that returns True.

    The compiler knows that public function by its identity, so it cannot be wrapped itself.
    """
    autograd = sys.modules["torch"].autograd
    plain = autograd._engine_run_backward

    @functools.wraps(plain)
    def run(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("accumulate_grad") or not (is_under_compile() or callback()):
            autograd._engine_run_backward = plain
        return plain(*args, **kwargs)

    never_compile(run)
    autograd._engine_run_backward = run


def has_run_torchscript() -> bool:
    return sys.modules["torch"]._C._last_executed_optimized_graph() is not None


def iterators_have(name: str) -> bool:
    """Whether a DataLoader's iterator has this method."""
    return hasattr(sys.modules["torch"].utils.data.dataloader._BaseDataLoaderIter, name)


def global_hook_names() -> list[str]:
    """Return the full names of the variables in which torch keeps the hooks for all modules."""
    owners = ("torch.nn.modules.module", "torch.optim.optimizer")
    names = ((owner, name) for owner in owners for name in vars(sys.modules[owner]))
    return [f"{owner}.{name}" for owner, name in names if name.startswith("_global_")]


def map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    """Return new lists, tuples and dicts, with the function's results for the tensors in them."""
    torch = sys.modules["torch"]
    return torch.utils._pytree.tree_map_only(torch.Tensor, function, value)


def version_of(tensor: Any) -> int:
    """Return a count of the changes in place, but for those through `.data`."""
    return 0 if tensor.is_inference() else int(tensor._version)
