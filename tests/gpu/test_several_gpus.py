"""A machine with several GPUs. Its stand-ins have only generators and memory."""

import pytest
import torch

from resil.checkpoint.internal import global_states, pack, set_global_states, unpack
from resil.core.system import gpu
from resil.launch._probes import compile_cache


@pytest.fixture
def generators(monkeypatch):
    """The script has put its model on GPU 2, and has never called `set_device`."""
    made = tuple(torch.Generator().manual_seed(index) for index in range(3))
    answers = {"is_initialized": True, "is_available": True, "init": None, "device_count": 3}
    for name, answer in (answers | {"current_device": 0}).items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda index: index == 2)
    monkeypatch.setattr(torch.cuda, "default_generators", made)
    monkeypatch.setattr(gpu, "_found", [])
    return made


def draws(generators):
    return [torch.rand(1, generator=generator).item() for generator in generators]


@pytest.mark.usefixtures("generators")
def test_what_was_on_a_gpu_comes_back_on_the_ranks_own():
    assert (gpu.own_device("cuda"), gpu.own_device("cpu")) == ("cuda:2", "cpu")


def test_the_random_state_of_each_comes_back(generators):
    saved, expected = pack(global_states()), draws(generators)
    set_global_states(unpack(saved))
    assert draws(generators) == expected

    gpu._found[:] = [0]  # The rank has got another GPU, which must go on as its last one would.
    set_global_states(unpack(saved))
    assert draws(generators)[0] == expected[2]


def test_so_does_that_of_an_xpu(monkeypatch):
    generator = torch.Generator()
    for name in ("is_initialized", "is_available"):
        monkeypatch.setattr(torch.xpu, name, lambda: True)
    monkeypatch.setattr(torch.xpu, "get_rng_state", generator.get_state)
    monkeypatch.setattr(torch.xpu, "set_rng_state", generator.set_state)
    saved, expected = global_states(), draws([generator])
    set_global_states(saved)
    assert draws([generator]) == expected


@pytest.mark.usefixtures("generators")
def test_each_has_a_compile_cache_until_the_job_has_finished(monkeypatch, tmp_path):
    monkeypatch.setenv("RESIL_RUN_DIR", str(tmp_path))
    compile_cache._Cache()._write(b"kernels")
    assert [file.name for file in tmp_path.iterdir()] == ["compile-cache-2.bin"]
    compile_cache.delete_from(tmp_path)
    assert not list(tmp_path.iterdir())
