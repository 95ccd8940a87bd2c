"""What goes wrong for a job on several nodes, on both stores."""

import os
import signal
import socket

import pytest

from cluster import expect_all
from resil.report._accounting import account_for
from resil.report._reading import read_run

HOST = socket.gethostname()

# Each attempt checks that its store is empty, and all-reduces its own number.
ROUNDS = """
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
assert dist.group.WORLD.get_group_store().add(f"seen-{rank()}", 1) == 1, "an old attempt's key"
attempts = torch.tensor([attempt()])
dist.all_reduce(attempts)
assert attempts.item() == attempt() * dist.get_world_size()
ready()
await_mark("finish")
"""

COUNTING = """
import torch
import torch.distributed as dist
from resil.checkpoint import Checkpointer
from resil.signals import DistributedSignalHandler

dist.init_process_group("gloo")
state = {"x": torch.ones(1)}
with DistributedSignalHandler() as signals, Checkpointer("ckpt", state, overhead=0) as saved:
    step = saved.restore()
    mark(f"from-{attempt()}", f"{step} of {dist.get_world_size()}")
    while True:
        dist.barrier()
        step += 1
        ready()
        if signals.should_stop():
            break
    saved.save(step)
mark(f"to-{attempt()}", step)
"""


@pytest.mark.thorough
def test_stale_keys(work, cluster):
    work.script(ROUNDS)
    first, second = cluster.nodes(2, "--max-restarts=2")
    os.kill(first.await_ready()[1], signal.SIGKILL)
    first.await_ready(attempt=1)
    assert work.warm_starts() == [False, False, True, True]

    second.signal(signal.SIGKILL)
    second.wait()
    replacement = cluster.node("--nnodes=2", "--max-restarts=2")
    first.await_ready(attempt=2)
    work.write("finish", "")
    output, _ = expect_all([first, replacement], 0)
    assert f"Root cause: rank 1 on {HOST} was killed by SIGKILL" in output
    assert f"Root cause: lost {HOST} (rank 1)" in output
    assert "restart 2 of 2" in output
    account = account_for(read_run(work / "run"))
    assert ([each.is_failure for each in account.interruptions], account.status) == ([True] * 2, 0)


@pytest.mark.thorough
def test_leave_and_return_lose_no_step_and_cost_no_restart(work, cluster):
    work.script(COUNTING)
    first, second = cluster.nodes(2, "--nnodes=1:2")
    first.await_ready()
    second.signal(signal.SIGTERM)
    second.expect(75)
    first.await_ready(ranks=1, attempt=1)
    assert first.await_mark("from-1") == f"{first.await_mark('to-0')} of 1"

    returned = cluster.node("--nnodes=1:2")
    first.await_ready(attempt=2)
    assert first.await_mark("from-2") == f"{first.await_mark('to-1')} of 2"
    rank_0 = [e["warm"] for e in work.events("start") if e["container"] == "rank-0"]
    assert rank_0 == [False, True, True]
    for node in (returned, first):
        node.signal(signal.SIGTERM)
    assert "Root cause" not in "".join(expect_all([first, returned], 75))


@pytest.mark.thorough
def test_unknown_host_name(work, cluster):
    work.script(ROUNDS)
    work.write("finish", "")
    work.write(
        "site/sitecustomize.py",
        """
        import socket
        socket.gethostname = socket.getfqdn = lambda *_: "nowhere.invalid"
        """,
    )
    outputs = expect_all(cluster.nodes(2, env={"PYTHONPATH": str(work / "site")}), 0)
    assert "nowhere.invalid, nowhere.invalid" in outputs[0]


@pytest.mark.thorough
def test_ipv6(work, cluster):
    work.script(ROUNDS + 'mark("address", os.environ["MASTER_ADDR"])')
    work.write("finish", "")
    cluster.host = "[::1]"
    expect_all(cluster.nodes(2), 0)
    assert (work / "address").read_text() == "::1"


def test_a_failure_that_every_node_sees_is_one_restart_and_one_status(work, cluster):
    work.script("""
        ready()
        for other in range(3):
            await_mark(f"ready-{other}-{attempt()}")
        if rank() != 1:
            raise RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer")
        time.sleep(0.5)  # in its own clean-up, so the victims are seen first
        sys.exit(7)
    """)
    for output in expect_all(cluster.nodes(3, "--max-restarts=1"), 7):
        assert output.count(f"Root cause: rank 1 on {HOST} exited with status 7") == 2
        assert output.count("restart 1 of 1") == 1
        assert "not restarting: --max-restarts is 1" in output


def test_nodes_that_disagree_are_refused_and_the_rest_say_who_is_missing(work, cluster):
    work.script("pass")
    first = cluster.node("--nnodes=2", "--node-rank=0")
    first.await_output(f"1 of 2 nodes have arrived ({HOST}); missing: node rank 1")
    refusal = cluster.node("--nnodes=2:3", "--max-restarts=4").expect(2)
    assert "--nnodes is 2:3 here, and 2:2 there; --max-restarts is 4 here, and 0 there" in refusal
    expect_all([first, cluster.node("--nnodes=2")], 0)
