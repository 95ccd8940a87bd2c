"""The states of random generators, as tensors and plain values."""

import random
import sys
from array import array
from types import ModuleType
from typing import Any

import torch

from resil.checkpoint._state import rnn_dropout
from resil.core.system.gpu import own_gpu


def generator_classes() -> tuple[type, ...]:
    kinds: tuple[type, ...] = (torch.Generator, random.Random)
    if numpy_random := sys.modules.get("numpy.random"):
        kinds += (numpy_random.Generator, numpy_random.RandomState)
    return kinds


def is_generator(value: object) -> bool:
    return isinstance(value, generator_classes()) and not isinstance(value, random.SystemRandom)


def state_of(generator: Any) -> Any:
    """Return a generator's state. The modules `random` and `numpy.random` count as generators."""
    return storable(native_state_of(generator))


def native_state_of(generator: Any) -> Any:
    """Return it in the generator's own form, which is several times quicker to get."""
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if hasattr(generator, "getstate"):
        return generator.getstate()
    if hasattr(generator, "bit_generator") and not isinstance(generator, ModuleType):
        return generator.bit_generator.state  # A subclass may have a `get_state` of its own.
    return generator.get_state(legacy=False)


def storable(state: Any) -> Any:
    """Put a Mersenne Twister's 624 words into a tensor. Any other state is returned as it is."""
    if isinstance(state, tuple) and isinstance(state[1], tuple):
        version, words, gauss = state
        return [version, torch.frombuffer(array("q", words), dtype=torch.int64), gauss]
    if isinstance(state, dict) and "gauss" in state and state["bit_generator"] == "MT19937":
        words = torch.from_numpy(state["state"]["key"].astype("int64"))
        return ["MT19937", words, state["state"]["pos"], state["has_gauss"], state["gauss"]]
    return state


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(state.cpu())
    elif hasattr(generator, "bit_generator") and not isinstance(generator, ModuleType):
        generator.bit_generator.state = state
    elif isinstance(state, dict):
        generator.set_state(state)
    elif hasattr(generator, "setstate"):
        generator.setstate((state[0], tuple(state[1].tolist()), state[2]))
    else:
        generator.set_state((state[0], state[1].cpu().numpy().astype("uint32"), *state[2:]))


def global_states() -> dict[str, Any]:
    return {name: storable(state) for name, state in native_global_states().items()}


def native_global_states() -> dict[str, Any]:
    states = {"python": random.getstate(), "torch": torch.get_rng_state()}
    if numpy_random := sys.modules.get("numpy.random"):
        states["numpy"] = numpy_random.get_state(legacy=False)
    if (gpu := own_gpu()) is not None:
        by_index = list(map(torch.Generator.get_state, torch.cuda.default_generators))
        states["cuda"] = by_index[gpu]
        if len(by_index) > 1:  # A model may be spread over several.
            states["every_gpu"] = torch.stack(by_index)
        if (dropout := rnn_dropout.state_on(gpu)) is not None:
            states["rnn_dropout"] = dropout
    if torch.xpu.is_initialized():  # type: ignore[no-untyped-call]
        states["xpu"] = torch.xpu.get_rng_state()
    return states


def set_global_states(states: dict[str, Any]) -> None:
    set_state(random, states["python"])
    torch.set_rng_state(states["torch"].cpu())
    if "numpy" in states:
        import numpy.random

        set_state(numpy.random, states["numpy"])
    if "cuda" in states and torch.cuda.is_available():
        _set_gpu_states(states)
    if "xpu" in states and torch.xpu.is_available():
        torch.xpu.set_rng_state(states["xpu"].cpu())


def _set_gpu_states(states: dict[str, Any]) -> None:
    """The rank's own GPU comes last, as it may have another index now."""
    torch.cuda.init()  # type: ignore[no-untyped-call]
    gpu, generators = own_gpu() or 0, torch.cuda.default_generators
    for generator, state in zip(generators, states.get("every_gpu", ()), strict=False):
        generator.set_state(state.to("cpu", copy=True))
    generators[gpu].set_state(states["cuda"].cpu())
    if "rnn_dropout" in states:
        rnn_dropout.set_state_on(gpu, states["rnn_dropout"])
