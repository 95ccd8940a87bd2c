"""Watching the machine."""

import json
import signal

import pytest

import fake_gpus
from cluster import Cluster, expect_all, free_port
from harness import BIN
from resil.core.stragglers import Pace, find_straggler


@pytest.mark.cold
def test_use_is_recorded_and_growth_explains_a_kill_and_no_gpu_is_silent(work):
    work.script("""
        await_mark("grow")
        ballast = b"x" * 200_000_000
        began = time.monotonic()
        while time.monotonic() < began + 2.5:  # two samples
            pass
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    job = work.launch("train.py")
    (usage,) = job.until(lambda: work.events("usage"), "a sample")
    work.write("grow", "")
    output = job.expect(128 + signal.SIGKILL)
    assert 1e6 < usage["workers"]["rank-0"]["memory"] < 1e8 < usage["memory_limit"]
    assert "gpus" not in usage
    assert " MB, and 2" in output
    assert "GPU" not in output


def after_an_xid(work, *fault):
    work.script(f'import gpu\nawait_mark("fail")\nattempt() or gpu.fail{fault}')
    job = work.launch("--max-restarts=1", "train.py", env=fake_gpus.install(work))
    job.until(lambda: fake_gpus.are_watched(work.events("usage")), "the GPUs")
    work.write("fail", "")
    return job


def test_gpus_are_recorded_and_their_errors_join_the_root_cause(work):
    output = after_an_xid(work, 1, 31, "CUDA out of memory").expect(0)
    assert "  GPU 1 reported Xid 31.\n  GPU 1 held 79 GB of 80 GB.\n" in output
    gpus = work.events("usage")[-1]["gpus"]
    assert (gpus[0]["use"], gpus[0]["uncorrected_errors"]) == (97, None)


def test_a_broken_gpu_takes_its_node_out(work):
    output = after_an_xid(work, 1, 79).expect(1)
    assert "Root cause: rank 0 has a broken GPU: GPU 1 reported Xid 79." in output
    assert len(work.events("attempt")) == 1


def test_another_jobs_gpu_is_not_our_cause(work):
    assert "GPU" not in after_an_xid(work, 0, 79).expect(0)
    assert [each["error"] for each in work.events("gpu_error")] == ["GPU 0 reported Xid 79."]


SLOW_RANK = """
import torch, torch.distributed as dist
from resil.launch._probes import step_timer
step_timer.GAP_S = 0
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
optimizer = torch.optim.SGD(model.parameters())
while not (flag := torch.tensor(int(os.path.exists("finish"))), dist.all_reduce(flag))[0]:
    time.sleep(0.1 * rank())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
dist.destroy_process_group()
"""


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.thorough
def test_a_slow_rank_is_named_with_its_cost(work, nodes):
    work.script(SLOW_RANK)
    if nodes == 1:
        jobs = [work.launch("--nproc-per-node=2", "train.py")]
    else:
        jobs = Cluster(work, "c10d", free_port()).nodes(2)
    jobs[0].await_output("steadily slower")
    work.write("finish", "")
    assert expect_all(jobs, 0)[0].count("rank 1 is steadily slower than the others") == 1
    report = json.loads(work.start(BIN / "resil", "report", "--json", "run").expect(0))
    assert [each["name"] for each in report["stragglers"]] == ["rank-1"]
    assert ", which costs " in work.start(BIN / "resil", "report", "run").expect(0)


def test_ranks_whose_times_overlap_are_not_told_apart():
    typical = {f"rank-{rank}": Pace(0.8, 1.0, 1.5) for rank in range(3)}
    assert find_straggler(typical | {"rank-3": Pace(1.05, 1.4, 1.5)}) is None
    assert find_straggler(typical | {"rank-3": Pace(1.25, 1.4, 1.5)}) == ("rank-3", 0.25, 1.5)


def test_a_failed_health_check_ends_a_job_on_one_node(work):
    work.script("mark('sick')\nsys.exit(3)")
    output = work.launch("--max-restarts=5", "--health-check=test ! -e sick", "train.py").expect(1)
    assert "health-check exited with status 1" in output
    assert len(work.events("attempt")) == 1


def test_a_health_check_has_a_time_limit(work):
    work.script("pass")
    job = work.launch("--startup-timeout=0.3", "--health-check=sleep 1000", "train.py")
    assert "health-check did not end within 0.3 s" in job.expect(1)


def test_growth_to_the_limit_is_named(work):
    """A lowered limit stands in for a full machine."""
    work.write(
        "site/sitecustomize.py",
        """
        import sys
        if "launch" in sys.orig_argv:
            from resil.core.system import memory as _memory
            _memory.tightest_memory = lambda: _memory.Memory(limit=250_000_000, available=1)
        """,
    )
    work.script("""
        await_mark("grow")
        ballast = b"x" * 200_000_000
        await_mark("die")
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    job = work.launch("train.py", env={"PYTHONPATH": str(work / "site")})
    job.until(lambda: work.events("usage"), "a sample")
    work.write("grow", "")
    job.until(lambda: work.events("usage")[-1]["workers"]["rank-0"]["memory"] > 2e8, "growth")
    work.write("die", "")
    assert "Host memory grew to the limit of 250 MB" in job.expect(128 + signal.SIGKILL)
