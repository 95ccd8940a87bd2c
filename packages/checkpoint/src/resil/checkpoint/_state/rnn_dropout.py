"""The random state with which cuDNN makes the dropout between the layers of an RNN.

torch keeps it in one hidden tensor for each GPU, which shows only as an argument of the kernel.
Whenever the GPU's generator has been seeded or set, the next RNN draws a new state from that.
"""

import gc
from collections import defaultdict
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from resil.core.hooks.graphs import before_each_capture
from resil.core.system.gpu import own_gpu

_ONE_DRAW = 4  # Drawing the seed of a new state moves the generator's offset by this much.
_is_in_use = False
_in_graphs = defaultdict[int, list[torch.Tensor]](list)


def note_model(model: nn.Module) -> None:
    """Reading the state starts cuDNN and takes time, so only a model that needs it pays."""
    global _is_in_use
    _is_in_use |= any(map(_has_dropout, model.modules()))


def _has_dropout(layer: Any) -> bool:
    return issubclass(type(layer), nn.RNNBase) and vars(layer).get("dropout", 0) > 0


@cache
def _existed_at_the_first_capture() -> bool:
    """No model may have been noted yet. The compiler makes too many captures to look at each."""
    return any(map(_has_dropout, gc.get_objects()))


def _keep_for_the_graph() -> None:
    """A graph holds the tensor's address, and torch frees it when it draws a new state."""
    gpu = own_gpu()
    if gpu is not None and (_is_in_use or _existed_at_the_first_capture()):
        hidden = _unless_it_is_new(gpu)
        _in_graphs[gpu].extend([] if hidden is None else [hidden.data])


def state_on(gpu: int) -> torch.Tensor | None:
    """Return None if the next RNN will draw a new one."""
    if not _is_in_use:
        return None
    hidden = _in_graphs[gpu][-1] if _in_graphs[gpu] else _unless_it_is_new(gpu)
    return None if hidden is None else hidden.clone()


def _unless_it_is_new(gpu: int) -> torch.Tensor | None:
    generator = torch.cuda.default_generators[gpu]
    offset = generator.get_offset()
    hidden = _hidden_tensor(gpu)
    if generator.get_offset() != offset:
        generator.set_offset(offset)  # That draw was the script's to make.
        return None
    return hidden


def set_state_on(gpu: int, state: torch.Tensor) -> None:
    """Call this once the generator is set. The draw that is then due is made up for in advance."""
    generator = torch.cuda.default_generators[gpu]
    offset = generator.get_offset()
    generator.set_offset((offset - _ONE_DRAW) % 2**64)
    hidden = _hidden_tensor(gpu)
    if hidden is not None and hidden.shape == state.shape:
        if _in_graphs[gpu]:
            hidden.data = _in_graphs[gpu][-1]
        hidden.data.copy_(state)  # It may have been made in inference mode.
    else:  # cuDNN is off, or this is another kind of GPU.
        generator.set_offset(offset)


def _hidden_tensor(gpu: int) -> torch.Tensor | None:
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cuda", enabled=False):
        layer, inputs = _smallest_rnn(gpu)
        finder = _Finder()  # type: ignore[no-untyped-call]
        with finder:
            layer.forward(inputs)
    return finder.hidden


@cache
def _smallest_rnn(gpu: int) -> tuple[Any, torch.Tensor]:
    """It is made on the meta device, so that it draws no random numbers for its weights."""
    layer = nn.RNN(1, 1, num_layers=2, dropout=0.5, device="meta", dtype=torch.float32)
    device = torch.device("cuda", gpu)
    return layer.to_empty(device=device), torch.zeros(1, 1, 1, device=device, dtype=torch.float32)


class _Finder(TorchDispatchMode):  # type: ignore[no-untyped-call]
    hidden: torch.Tensor | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._cudnn_rnn.default:  # noqa: SLF001 - nothing public has the state
            self.hidden = args[-1]
            args = (*args[:-1], args[-1].clone())  # The kernel moves the state on.
        return func(*args, **kwargs or {})


before_each_capture(_keep_for_the_graph)
