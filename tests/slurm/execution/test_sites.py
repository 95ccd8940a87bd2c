"""What other sites' Slurms do, as far as the sandbox can be made to do it."""

import json
import signal

import pytest

import fake_gpus
from harness import BIN, OnTerminal, wait_until
from resil.slurm._commands import history
from slurm.execution.test_jobs import STOPPING, events, reasons

pytestmark = pytest.mark.system


def test_a_job_is_requeued_though_srun_reports_an_out_of_memory_kill(work, user, slurm):
    user.wrap("srun", '"$REAL" "$@"\nexit 1')
    work.script('sys.exit(0 if "SLURM_RESTART_COUNT" in os.environ else 75)')
    user.submit("--nodes=2", "--wait", "train.py")
    assert reasons(user) == ["notice"]


@pytest.mark.parametrize("tracking", ["cgroup", "linuxproc"])
def test_a_script_that_is_a_task_hears_a_notice_once(work, user, slurm, tracking):
    work.script("""
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
        mark("task", os.getppid())
        heard = [signal.sigwait([signal.SIGUSR2]), signal.sigtimedwait([signal.SIGUSR2], 2)]
        mark("heard", len(list(filter(None, heard))))
    """)
    user.submit("--no-one-task-per-node", "--max-num-timeout=0", "train.py")
    user.await_mark("task")
    if tracking == "linuxproc":
        slurm.run("scancel", "--signal=USR2", user.only()["job"])
    else:  # It signals only the task's own process.
        tasks = (p for p in work.processes() if "resil.slurm._task" in p.cmdline()[:3])
        next(tasks).send_signal(signal.SIGUSR2)
    assert user.await_mark("heard") == "1"


@pytest.mark.parametrize("grace_s", [0, 10])
def test_a_preemption_that_cancels_is_followed_by_a_requeue(work, user, slurm, grace_s):
    work.script(STOPPING)
    change = "scontrol", "update", "PartitionName=low"
    slurm.run(*change, "PreemptMode=CANCEL", f"GraceTime={grace_s}")
    try:
        user.submit("train.py")
        user.await_mark("run-0")
        slurm.preempt()
        user.await_mark("run-1")
    finally:
        slurm.run(*change, "PreemptMode=REQUEUE", "GraceTime=10")
    assert reasons(user) == ["preemption"]


def test_a_job_from_an_interactive_shell_has_its_nodes_meet(work, user):
    work.script('mark(f"{sys.argv[1]}-{rank()}", os.environ["WORLD_SIZE"])')
    launch = f"{BIN / 'resil'} launch --nproc-per-node=1 train.py"
    work.write("job.sh", f"#!/bin/sh\n{launch} batch\nsrun {launch} step")
    line = f"[ -t 0 ] || exit 0; {launch} shell && sbatch --wait --nodes=2 --ntasks=2 job.sh"
    work.start(
        "srun", "--pty", "--nodes=2", "sh", "-c", line, env=user.env, kind=OnTerminal
    ).expect(0)
    sizes = [(work / name).read_text() for name in ("shell-0", "batch-0", "step-0", "step-1")]
    assert sizes == ["1", "1", "2", "2"]


def test_each_gpu_gets_its_share_of_the_nodes_cpus_and_memory(work, user):
    work.script('import json\nmark("env", json.dumps(dict(os.environ)))')
    user.submit("--gpus=2", "--wait", "train.py")
    env = json.loads((work / "env").read_text())
    assert (env["SLURM_CPUS_PER_TASK"], env["SLURM_MEM_PER_NODE"]) == ("24", "115200")


def test_a_job_is_requeued_without_the_node_whose_gpu_is_broken(work, user):
    work.script("""
        import gpu
        node = os.environ["SLURMD_NODENAME"]
        mark(f"{os.environ.get('SLURM_RESTART_COUNT', 0)}-{node}")
        if node == "node2":
            await_mark("fail")
            gpu.fail(1, 79)
        "SLURM_RESTART_COUNT" in os.environ or idle()
    """)
    options = ["--nodes=2", "--rdzv-conf=rejoin_timeout=1"]
    user.submit(*options, "train.py", env=fake_gpus.install(work))
    user.await_mark("0-node2")
    wait_until(lambda: fake_gpus.are_watched(events(user, "usage")) >= 2, "the GPUs", user.log)
    work.write("fail", "")
    user.submit("--wait", "train.py")
    later = {each.name for each in work.path.glob("1-*")}
    assert (len(later), "1-node2" in later) == (2, False)
    assert "will keep off node2" in user.log()


def test_the_qos_says_how_a_job_is_preempted(work, user, slurm):
    work.script(STOPPING)
    slurm.run("sacctmgr", "-i", "add", "qos", "cheap", "PreemptMode=cancel", "GraceTime=8")
    slurm.run("sacctmgr", "-i", "add", "qos", "urgent", "Preempt=cheap", "Priority=9")
    slurm.run("sacctmgr", "-i", "add", "qos", "patient", "GraceTime=600")
    with slurm.with_settings("preempt/partition_prio", "preempt/qos"):
        assert "--grace=590" in user.submit("--dry-run", "--qos=patient", "train.py")
        output = " ".join(user.resil("doctor", "--quick").expect(0).split())
        assert "the QOS cheap preempts by CANCEL, with a notice of 13 s" in output
        user.submit("--qos=cheap", "train.py")
        user.await_mark("run-0")
        slurm.preempt("--qos=urgent")
        user.await_mark("run-1")
        assert reasons(user) == ["preemption"]


def test_a_whole_node_is_what_the_system_leaves_of_it(work, user, slurm):
    work.script("pass")
    kept = (
        "NodeName=spare CPUs=64 CoreSpecCount=4 RealMemory=11000 MemSpecLimit=1000 Gres=gpu:h200:4"
    )
    with slurm.with_settings(
        "NodeName=DEFAULT", f"{kept} NodeAddr=127.0.0.1 Port=9\nNodeName=DEFAULT"
    ):
        script = user.submit("--dry-run", "--gpus=h200:4", "train.py")
    assert "--cpus-per-task=60" in script
    assert "--mem=9000M" in script


@pytest.mark.parametrize("variable", ["SBATCH_CLUSTERS", "SLURM_CLUSTERS"])
def test_a_job_goes_to_no_cluster_on_which_it_could_not_be_followed(work, user, slurm, variable):
    work.script("pass")
    output = user.submit("train.py", env={variable: "other"}, status=2)
    assert f"{variable} names other, and resil can follow jobs only on sandbox" in output
    assert not slurm.live_jobs()
    user.submit("--wait", "train.py", env={variable: "sandbox"})


def test_the_history_has_each_element_that_was_cancelled_while_it_waited(slurm, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", slurm.env["SLURM_CONF"])
    job = slurm.run("sbatch", "--parsable", "--hold", "--array=0-2,5,7-11:2%2", "--wrap=true")
    slurm.run("scancel", job)

    def cancelled():
        """For a few seconds, the accounting may have only a stand-in with no name of its own."""
        statuses = (status for name, status in history([job]) if name == "wrap")
        return [status.job_id for status in statuses if status.state == "CANCELLED"]

    wait_until(cancelled, "the accounting")
    assert cancelled() == [f"{job}_{index}" for index in (0, 1, 2, 5, 7, 9, 11)]
