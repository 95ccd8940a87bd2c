"""The states of random generators, as tensors and plain values."""

import random
import sys
from array import array
from typing import Any

import torch

from resil.core.system.gpu import own_gpu


def is_generator(value: object) -> bool:
    kinds: tuple[type, ...] = (torch.Generator, random.Random)
    if numpy_random := sys.modules.get("numpy.random"):
        kinds += (numpy_random.Generator, numpy_random.RandomState)
    return isinstance(value, kinds) and not isinstance(value, random.SystemRandom)


def state_of(generator: Any) -> Any:
    """Return a generator's state. The modules `random` and `numpy.random` count as generators."""
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if hasattr(generator, "bit_generator") and not hasattr(generator, "get_state"):
        return generator.bit_generator.state
    if hasattr(generator, "getstate"):
        version, words, gauss = generator.getstate()
        return [version, torch.frombuffer(array("q", words), dtype=torch.int64), gauss]
    state = generator.get_state(legacy=False)
    if state["bit_generator"] != "MT19937":
        return state
    words, position = torch.from_numpy(state["state"]["key"].astype("int64")), state["state"]["pos"]
    return ["MT19937", words, position, state["has_gauss"], state["gauss"]]


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(state.cpu())
    elif isinstance(state, dict) and hasattr(generator, "set_state"):
        generator.set_state(state)
    elif isinstance(state, dict):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate((state[0], tuple(state[1].tolist()), state[2]))
    else:
        generator.set_state((state[0], state[1].cpu().numpy().astype("uint32"), *state[2:]))


def global_states() -> dict[str, Any]:
    states = {"python": state_of(random), "torch": torch.get_rng_state()}
    if numpy_random := sys.modules.get("numpy.random"):
        states["numpy"] = state_of(numpy_random)
    if (gpu := own_gpu()) is not None:
        states["cuda"] = torch.cuda.get_rng_state(gpu)
    return states


def set_global_states(states: dict[str, Any]) -> None:
    set_state(random, states["python"])
    torch.set_rng_state(states["torch"].cpu())
    if "numpy" in states:
        import numpy.random

        set_state(numpy.random, states["numpy"])
    if "cuda" in states and torch.cuda.is_available():
        gpu = own_gpu()
        torch.cuda.set_rng_state(states["cuda"].cpu(), "cuda" if gpu is None else gpu)
