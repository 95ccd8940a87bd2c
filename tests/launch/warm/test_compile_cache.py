"""What torch.compile has made stays with a run that has not finished."""

import pytest

from resil.launch._probes.compile_cache import read_if_ours


@pytest.mark.thorough
def test_a_new_machine_finds_what_was_compiled(work):
    work.script("""
        import torch
        from torch._dynamo.utils import counters
        import threading
        for function in (lambda x: x @ x, lambda x: x @ x @ x):
            torch.compile(function)(torch.ones(2, 2))
        print("hits:", counters["inductor"]["fxgraph_cache_hit"])
        [each.join() for each in threading.enumerate() if each.name == "resil-compile-cache"]
        sys.exit(int(sys.argv[1]))
    """)

    def on_a_new_machine(name, status):
        env = {"TORCHINDUCTOR_CACHE_DIR": str(work / name)}
        return work.launch("train.py", status, env=env).expect(status)

    cache = work / "run/compile-cache.bin"
    assert "hits: 0" in on_a_new_machine("first", 75)
    assert "hits: 2" in on_a_new_machine("second", 0)
    assert not cache.exists()


def test_code_that_others_could_have_written_is_not_loaded(work):
    file = work.write("cache", "code")
    file.chmod(0o644)
    assert read_if_ours(file) == b"code"
    file.chmod(0o664)
    assert read_if_ours(file) is None
