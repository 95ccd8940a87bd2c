"""What torch.compile has made stays with a run that has not finished."""

import pytest


@pytest.mark.exhaustive
def test_a_new_machine_finds_what_was_compiled(work):
    work.script("""
        import torch
        from torch._dynamo.utils import counters
        torch.compile(lambda x: x @ x)(torch.ones(2, 2))
        print("hits:", counters["inductor"]["fxgraph_cache_hit"])
        await_mark("run/compile-cache.bin")
        sys.exit(int(sys.argv[1]))
    """)

    def on_a_new_machine(name, status):
        env = {"TORCHINDUCTOR_CACHE_DIR": str(work / name)}
        return work.launch("train.py", status, env=env).expect(status)

    cache = work / "run/compile-cache.bin"
    assert "hits: 0" in on_a_new_machine("first", 75)
    cache.chmod(0o666)  # It holds code, so one that others can write is not loaded.
    assert "hits: 0" in on_a_new_machine("second", 75)
    cache.chmod(0o600)
    assert "hits: 1" in on_a_new_machine("third", 0)
    assert not cache.exists()
