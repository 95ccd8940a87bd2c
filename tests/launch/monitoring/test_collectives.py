"""What NCCL does that gloo does not: it returns early, waits for ever, and aborts from C++."""

import pytest

from resil.launch._policy.collectives import Collective, find_lag

THREE = "--nproc-per-node=3"
READY = """
    import ctypes, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    dist.barrier()
    torch.optim.SGD([torch.zeros(1)]).step()
"""


def test_the_rank_that_is_behind_is_named_though_all_stacks_are_alike(work):
    work.script(f"""{READY}
    if rank() != 1:
        pending = dist.all_reduce(torch.ones(5), async_op=True)
    idle()
    """)
    output = work.launch(THREE, "--hang-timeout=2s", "train.py").expect(137)
    assert "Root cause: rank 1 hung" in output
    said = "Ranks 0, 2 called all_reduce of [[5]] as collective 2 of gloo group 0, which rank 1 has"
    assert said in output


@pytest.mark.thorough
def test_so_is_a_rank_that_calls_another_collective(work):
    work.script(f"""{READY}
    dist.broadcast(torch.ones(5), 0) if rank() == 2 else dist.all_reduce(torch.ones(5))
    """)
    output = work.launch(THREE, "--hang-timeout=2s", "train.py").expect(137)
    assert "Root cause: rank 2 hung" in output
    assert "ranks 0, 1 called all_reduce of [[5]]; rank 2 called broadcast of [[5]]" in output


def test_a_rank_that_waits_in_another_group_is_not_to_blame():
    def entry(group, number, is_pending=False):
        return Collective(f"nccl group {group}", number, "all_gather", "", is_pending)

    records = {
        "rank-0": [entry(0, 8, is_pending=True)],
        "rank-1": [entry(0, 7), entry(1, 3, is_pending=True)],
        "rank-2": [entry(0, 7), entry(1, 2)],
    }
    assert find_lag(records).culprit == "rank-2"
    assert find_lag({name: [entry(0, 8, is_pending=True)] for name in records}) is None


@pytest.mark.thorough
def test_a_teardown_that_blocks_hides_no_exception_and_holds_up_no_restart(work):
    work.script(f"""{READY}
    try:
        if attempt() == 0:
            dist.ProcessGroup.shutdown = lambda group: dist.recv(torch.ones(1), 1)
            raise ValueError("a bad batch") if rank() == 0 else idle()
    finally:
        dist.destroy_process_group()
    """)
    output = work.launch("--nproc-per-node=2", "--max-restarts=1", "--grace=1h", "train.py")
    assert "Root cause: rank 0 raised ValueError at train.py" in output.expect(0)


@pytest.mark.thorough
def test_survivors_that_cannot_run_their_handler_are_not_awaited(work):
    work.script(f"""{READY}
    signal.signal(signal.SIGTERM, lambda *_: None)
    others = dist.new_group([1, 2])
    dist.barrier()
    if rank() == 0:
        await_mark("ready-1-0"), await_mark("ready-2-0")
        os.kill(os.getpid(), signal.SIGKILL)
    ready()
    dist.recv(torch.ones(1), 3 - rank(), others)  # As in NCCL, the loss of rank 0 goes unnoticed.
    """)
    assert "Followed: ranks 1, 2" in work.launch(THREE, "--grace=1h", "train.py").expect(137)


def test_nccls_reason_for_an_abort_is_the_root_cause(work):
    work.script("""
        print("[rank0]:[E ProcessGroupNCCL.cpp] [Rank 0] Watchdog caught collective operation "
              "timeout: WorkNCCL(SeqNum=7, OpType=ALLREDUCE)", file=sys.stderr)
        for frame in range(400):
            print(f"frame #{frame}: c10::Error::Error() + 0x80 in libc10.so", file=sys.stderr)
        os.abort()
    """)
    output = work.launch("train.py").expect(134).partition("Root cause: ")[2]
    assert output.startswith("rank 0 was aborted by NCCL: Watchdog caught collective operation")
    assert "SeqNum=7" in output
