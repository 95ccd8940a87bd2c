"""Membership, notices and hangs across nodes. These do not depend on the store."""

import os
import signal
import socket

import pytest

import fake_gpus
from cluster import expect_all
from harness import is_alive

pytestmark = pytest.mark.system

HOST = socket.gethostname()
WAITING = """
    mark(f"size-{attempt()}", os.environ["WORLD_SIZE"])
    ready()
    await_mark("finish")
"""


def finish(work, nodes):
    work.write("finish", "")
    return expect_all(nodes, 0)


def leader_first(cluster, *options):
    first = cluster.node("--node-rank=0", *options)
    first.until(lambda: cluster.work.events("launch"), "the first node")
    return first


def test_a_notice_to_one_node_stops_all_with_its_signal(work, on_etcd):
    work.script("""
        signal.signal(signal.SIGUSR1, lambda *_: (mark(f"saved-{rank()}"), sys.exit(0)))
        ready()
        idle()
    """)
    nodes = on_etcd.nodes(2, "--max-restarts=3", "--nproc-per-node=2")
    nodes[0].await_ready(ranks=4)
    nodes[1].signal(signal.SIGUSR1)
    assert f"{HOST}: got SIGUSR1" in expect_all(nodes, 75)[0]
    assert len(list(work.path.glob("saved-*"))) == 4


def test_ctrl_c_on_one_node_is_130_on_all(work, on_etcd):
    work.script(WAITING)
    nodes = on_etcd.nodes(2)
    nodes[0].await_ready()
    nodes[1].signal(signal.SIGINT)
    expect_all(nodes, 130)


def test_the_job_outlives_its_first_node_and_the_others_keep_their_ranks(work, on_etcd):
    work.script(WAITING)
    options = ["--nnodes=2:3", "--max-restarts=1"]
    first = leader_first(on_etcd, *options)
    others = [on_etcd.node(f"--node-rank={rank}", *options) for rank in (1, 2)]
    first.await_ready(ranks=3)
    first.signal(signal.SIGKILL)
    assert others[0].await_mark("size-1") == "2"
    others[0].await_ready(attempt=1)
    assert f"Root cause: lost {HOST} (rank 0)" in finish(work, others)[1]
    kept = next((work / "run/events").glob(f"*.{others[0].pid}.jsonl")).read_text()
    assert kept.count('"node_rank": 1') == 2


def test_the_first_attempt_starts_short_after_the_last_call(work, on_etcd):
    work.script(WAITING)
    node = on_etcd.node("--nnodes=1:3", conf="last_call_timeout=0.5")
    assert node.await_mark("size-0") == "1"
    finish(work, [node])


def test_too_few_nodes_end_with_who_is_missing(work, on_etcd):
    work.script(WAITING)
    output = on_etcd.node("--nnodes=3", "--node-rank=1", conf="join_timeout=3").expect(1)
    assert "(join_timeout) for the job's nodes: 1 of 3" in output
    assert "missing: node rank 0, 2" in output


def test_at_level_0_a_lost_node_is_not_done_without(work, on_etcd):
    work.script(WAITING)
    options = ["--nnodes=1:2", "--elastic-level=0", "--max-restarts=3"]
    first, second = on_etcd.nodes(2, *options, conf="rejoin_timeout=1")
    first.await_ready()
    second.signal(signal.SIGKILL)
    assert f"missing: {HOST} (rank 1)" in first.expect(1)


def test_level_minus_1_ends_the_job_on_any_failure(work, on_etcd):
    work.script("sys.exit(3) if rank() else idle()")
    for output in expect_all(on_etcd.nodes(2, "--elastic-level=-1", "--max-restarts=3"), 3):
        assert "not restarting: --elastic-level is -1" in output


def test_an_unfit_node_leaves_and_a_warm_spare_takes_its_rank(work, on_etcd):
    work.write("slow.py", "import time\ntime.sleep(0.1)\nopen('imports', 'a').write('x')")
    work.write("ranked.py", "import os\nRANK = os.environ['RANK']")
    work.script(
        f"""
    import slow
    import ranked
    mark(f"saw-{{rank()}}-{{attempt()}}", ranked.RANK){WAITING}"""
    )
    check = '--health-check=test ! -e "sick-$WHO" || { echo "fan is broken"; exit 9; }'
    options = ["--nnodes=2", "--max-restarts=1", check]
    well, sick = (on_etcd.node(f"--node-rank={r}", *options, env={"WHO": str(r)}) for r in (0, 1))
    pids = well.await_ready()
    spare = on_etcd.node(*options)
    spare.await_output("waiting as a spare")
    spare.until(lambda: (work / "imports").read_text() == "xxx", "the spare's imports")

    work.write("sick-1", "")
    os.kill(pids[0], signal.SIGKILL)
    assert "exited with status 9: fan is broken" in sick.expect(1)
    well.await_ready(attempt=1)
    assert "leaves the job: health-check exited" in finish(work, [well, spare])[0]
    assert (work / "saw-1-1").read_text() == "1"
    assert (work / "imports").read_text() == "xxx"


def test_a_template_that_read_its_place_is_not_used_in_another(work, on_etcd):
    work.write("sized.py", "import os\nlist(os.environ)\nSIZE = os.environ.get('WORLD_SIZE')")
    work.script(
        "import sized\nmark(f'size-{attempt()}', sized.SIZE)\nready()\nawait_mark('finish')"
    )
    first, second = on_etcd.nodes(2, "--nnodes=1:2")
    first.await_ready()
    second.signal(signal.SIGTERM)
    second.expect(75)
    assert first.await_mark("size-1") == "1"
    assert "its imports use WORLD_SIZE, which has changed" in finish(work, [first])[0]


def test_a_frozen_launchers_workers_are_dead_before_the_others_go_on(work, on_etcd):
    work.script(WAITING)
    first, second = on_etcd.nodes(2, "--nnodes=1:2", "--max-restarts=1")
    pids = first.await_ready()
    second.signal(signal.SIGSTOP)
    assert first.await_mark("size-1") == "1"
    assert not is_alive(pids[1])
    second.signal(signal.SIGCONT)
    assert first.await_mark("size-2") == "2"
    finish(work, [first, second])


def test_a_frozen_leader_that_has_no_workers_costs_no_restart(work, on_etcd):
    work.script(WAITING)
    leader = leader_first(
        on_etcd, "--nnodes=2", "--health-check=until [ -e go ]; do sleep .1; done"
    )
    members = on_etcd.nodes(2)
    members[0].await_ready()
    work.write("go", "")
    leader.await_output("waiting as a spare")
    inboxes = len(on_etcd.node_reports())
    leader.signal(signal.SIGSTOP)
    members[0].until(lambda: len(on_etcd.node_reports()) > inboxes, "another leader")
    leader.signal(signal.SIGCONT)
    assert "Root cause" not in "".join(finish(work, [*members, leader]))
    assert len(work.events("start")) == 2


def test_a_failed_init_command_ends_every_node(work, on_etcd):
    work.script(WAITING)
    waiting = leader_first(on_etcd, "--nnodes=2")
    for output in expect_all([waiting, on_etcd.node("--nnodes=2", "--init=exit 4")], 4):
        assert f"init-0 on {HOST} exited with status 4" in output


def test_a_job_id_can_be_used_again_after_an_end_or_a_crash(work, on_etcd):
    work.script(WAITING)
    crashed = on_etcd.nodes(2)
    crashed[0].await_ready()
    for node in crashed:
        node.signal(signal.SIGKILL)
        node.wait()
    for _ in range(2):
        assert "Root cause" not in "".join(finish(work, on_etcd.nodes(2)))


def test_all_nodes_get_one_run_folder(work, on_etcd):
    work.script('mark(f"folder-{rank()}", sys.argv[1])')
    rendezvous = [
        "--nnodes=2",
        f"--master=etcd://localhost:{on_etcd.port}",
        f"--job-id={on_etcd.job_id}",
    ]
    command = ["-m", "resil.cli", "launch", *rendezvous, "train.py", "{run_dir}"]
    expect_all([work.python(*command) for _ in range(2)], 0)
    assert (work / "folder-0").read_text() == (work / "folder-1").read_text()
    assert len(list(work.path.glob(".resil/runs/2*"))) == 1


HANGING = """
    import torch.distributed as dist
    from datetime import timedelta
    from resil.timers import expires, heartbeat, section

    def load_batch():
        idle()

    dist.init_process_group("gloo")
    dist.barrier()
    heartbeat()
"""


@pytest.mark.parametrize(
    ("options", "wait"),
    [
        (["--hang-timeout=2s"], "dist.barrier()"),
        ([], "dist.monitored_barrier(timeout=timedelta(seconds=2))"),
        ([], "with expires(after=2): dist.barrier()"),
    ],
    ids=["silence", "a peer's timeout", "a peer's timer"],
)
def test_a_hang_is_blamed_on_the_rank_that_the_other_node_waits_for(work, on_etcd, options, wait):
    work.script(f"{HANGING}\n    if rank() == 1: load_batch()\n    {wait}")
    for output in expect_all(on_etcd.nodes(2, *options), 137):
        assert f"Root cause: rank 1 on {HOST} hung at " in output
        assert "in load_batch" in output


def test_a_node_that_waits_for_a_busy_one_has_not_hung(work, on_etcd):
    work.script(f"""{HANGING}
    if rank() == 1:
        with section("save", 100):
            time.sleep(6)
    dist.barrier()
    """)
    expect_all(on_etcd.nodes(2, "--hang-timeout=2s"), 0)


def test_a_hang_is_found_after_a_finished_node_has_gone(work, on_etcd):
    work.script("""
        from resil.timers import expires
        if rank() == 0:
            await_mark("gone")
            with expires(after=0.1):
                idle()
    """)
    first = leader_first(on_etcd, "--nnodes=2")
    second = on_etcd.node("--nnodes=2")
    first.until(lambda: any("statuses" in each for each in on_etcd.node_reports()), "its report")
    second.signal(signal.SIGKILL)
    work.write("gone", "")
    assert "Root cause: rank 0" in first.expect(137)


def test_an_expired_timer_waits_for_a_slow_leader(work, on_etcd):
    work.script("""
        from resil.timers import expires
        ready()
        if rank() == 1:
            await_mark("frozen")
            with expires(after=0.1):
                time.sleep(1)  # The node looks at its workers several times meanwhile.
                mark("overdue")
                idle()
        idle()
    """)
    options = ["--nnodes=2", "--hang-timeout=1h"]
    nodes = [leader_first(on_etcd, *options), on_etcd.node(*options)]
    nodes[0].await_ready(ranks=2)
    nodes[0].signal(signal.SIGSTOP)
    work.write("frozen", "")
    nodes[1].await_mark("overdue")
    nodes[0].signal(signal.SIGCONT)
    assert "Root cause: rank 1" in expect_all(nodes, 137)[0]


@pytest.mark.cold
def test_a_spare_ends_with_the_job_even_amid_its_imports(work, on_etcd):
    work.write(
        "slow.py", "from kit import *\nif os.environ.get('SPARE'): mark('importing'), idle()"
    )
    work.script(f"\n    import slow{WAITING}")
    nodes = on_etcd.nodes(2, "--max-restarts=1")
    nodes[0].await_ready()
    spare = on_etcd.node("--nnodes=2", "--max-restarts=1", env={"SPARE": "1"})
    spare.await_mark("importing")
    finish(work, [*nodes, spare])


def test_a_spare_replaces_a_node_whose_gpu_is_broken(work, on_etcd):
    work.script("""
        import gpu, torch
        from resil.checkpoint import Checkpointer
        torch.distributed.init_process_group("gloo")
        with Checkpointer("ckpt", {"weight": torch.ones(2)}) as checkpoints:
            checkpoints.snapshot(checkpoints.restore() + 1)
            ready()
            if (rank(), attempt()) == (1, 0):
                await_mark("fail")
                gpu.fail(1, 79)
            await_mark("finish")
        torch.distributed.destroy_process_group()
    """)
    options, env = ["--nnodes=2", "--max-restarts=1"], fake_gpus.install(work)
    first = leader_first(on_etcd, *options)
    broken = on_etcd.node(*options, env=env)
    first.await_ready()
    spare = on_etcd.node(*options)
    spare.await_output("waiting as a spare")
    broken.until(lambda: fake_gpus.are_watched(work.events("usage")), "the GPUs")
    work.write("fail", "")
    assert "has a broken GPU" in broken.expect(1)
    spare.await_ready(attempt=1)
    finish(work, [first, spare])


def test_trainers_that_all_stop_need_no_grace(work, on_etcd):
    work.script('idle() if os.environ["ROLE_NAME"] == "server" else sys.exit(75)')
    expect_all(on_etcd.nodes(2, "--run-mode=ps", "--grace=1h"), 75)


def test_a_node_that_is_unfit_from_the_start_is_not_awaited_for_long(work, on_etcd):
    work.script("pass")
    first = on_etcd.node("--nnodes=2", conf="rejoin_timeout=1")
    first.until(lambda: work.events("launch"), "the first node")
    on_etcd.node("--nnodes=2", "--health-check=false").expect(1)
    assert "left: health-check exited" in first.expect(1)


def test_the_policy_can_have_the_node_of_a_failed_worker_leave(work, on_etcd):
    """No built-in case does so, so one is added to the policy as a contributor would."""
    work.write(
        "site/sitecustomize.py",
        """
        import sys
        if "launch" in sys.orig_argv:
            from resil.launch._policy import outcome, recovery
            outcome.decide = lambda *_: recovery.LeaveNode("the disk of that node is full")
    """,
    )
    work.script("sys.exit(0 if attempt() else 28 if rank() else idle())")
    options = ["--nnodes=1:2", "--max-restarts=1"]
    stays, leaves = on_etcd.nodes(2, *options, env={"PYTHONPATH": str(work / "site")})
    assert "the disk of that node is full" in leaves.expect(28)
    assert "attempt 1 runs on 1 node" in stays.expect(0)
