"""Checkpointers that take turns in one loop come back at one step."""

import pytest

from trainees import TWO, saved_steps

NOTICE_AT_STEP_11 = """
    import torch.distributed as dist
    from resil.checkpoint import Checkpointer
    dist.init_process_group("gloo")
    heard = []
    if rank() in {with_handler}:
        signal.signal(signal.SIGTERM, lambda *_: heard.append(1))
    both = [Checkpointer(name, dict(values=dict())) for name in "ab"]
    for step in range(1, 10**9):
        dist.barrier()
        for checkpoints in both:
            if step == 11 and checkpoints is both[{between}]:
                os.kill(os.getpid(), signal.SIGTERM)
            checkpoints.snapshot(step)
        if heard and step == 12:
            break
"""


@pytest.mark.parametrize(("with_handler", "between"), [((), 0), ((), 1), ((0, 1), 0), ((0,), 0)])
def test_a_notice_keeps_one_step_of_two_checkpointers_with_any_handler(work, with_handler, between):
    work.script(NOTICE_AT_STEP_11.format(with_handler=with_handler, between=between))
    work.launch(TWO, "train.py").expect(75)
    assert saved_steps(work, "a") == saved_steps(work, "b") in ([11], [12])


def test_two_checkpointers_in_one_loop_resume_from_the_same_step(work):
    work.script("""
        from resil.checkpoint import Checkpointer
        a, b = Checkpointer("a", {"a": {}}), Checkpointer("b", {"b": {}}, overhead=1)
        print("restored", a.restore(), b.restore(), flush=True)
        if not attempt():
            for step in range(1, 51):
                a.snapshot(step)
                b.snapshot(step)
            os.kill(os.getpid(), signal.SIGKILL)
    """)
    output = work.launch("--max-restarts=1", "train.py").expect(0)
    assert "restored 50 50" in output
    assert output.count("Put all the state into one Checkpointer") == 1


def test_checkpointers_that_are_used_one_after_the_other_keep_their_pace(work):
    work.script("""
        from resil.checkpoint import Checkpointer
        for each in [Checkpointer(name, {"values": {}}) for name in "ab"]:
            each.restore()
            assert sum(each.snapshot(step) for step in range(1, 201)) < 50
    """)
    work.launch("train.py").expect(0)
