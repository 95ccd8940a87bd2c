"""What a job does on a real Slurm."""

import json
import time

import pytest
import torch

from harness import BIN, EXAMPLES, wait_until
from resil.checkpoint import export_checkpoint, list_checkpoints
from resil.core import read_events
from resume.running import CORPUS, results

pytestmark = pytest.mark.system

# It saves on a notice, and returns.
STOPPING = """
    run = os.environ.get("SLURM_RESTART_COUNT", "0")
    signal.signal(signal.SIGTERM, lambda *_: mark(f"told-{run}-{rank()}"))
    mark(f"run-{run}")
    ready()
    while not (os.path.exists("finish") or os.path.exists(f"told-{run}-{rank()}")):
        time.sleep(0.01)
"""


def events(user, name):
    (folder,) = user.work.path.glob(".resil/experiments/*")
    return [event for event in read_events(folder) if event["event"] == name]


def reasons(user):
    return [event["reason"] for event in events(user, "requeue")]


@pytest.mark.slow
def test_the_whole_chain_ends_with_the_weights_of_an_unbroken_run(work, user, slurm):
    work.write(
        "pace.py",
        """
        import os, time
        from torch.optim.optimizer import register_optimizer_step_post_hook
        register_optimizer_step_post_hook(lambda *_: os.path.exists("hurry") or time.sleep(0.5))
        """,
    )
    gpt = [EXAMPLES / "gpt.py", "--steps=150", "--save-every=5", "--out={run_dir}/ckpt"]
    options = ["--nodes=2", "--time=30m", "--preload=pace"]
    user.submit(*options, *gpt, env={"PYTHONPATH": str(work.path), "OMP_NUM_THREADS": "1"})
    job = user.only()["job"]

    def training_after(fault):
        began = time.time()
        fault()
        wait_until(
            lambda: sum(e["time"] > began for e in events(user, "first_step")) >= 2,
            "a step",
            user.log,
        )

    def kill_rank_1():
        workers = (p for p in work.processes() if p.environ().get("RANK") == "1")
        (worker,) = (p for p in workers if p.name().startswith("python"))
        worker.kill()

    def run_out_of_time():
        slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=2")
        wait_until(lambda: len(reasons(user)) == 2, "the warning", user.log)
        wait_until(lambda: slurm.state(job) == "PENDING", "the requeue")
        slurm.run("scontrol", "update", f"JobId={job}", "TimeLimit=30")

    def cut_the_power():
        nodes = slurm.run("squeue", "--noheader", "--format=%N", f"--jobs={job}")
        slurm.signal_daemon(slurm.run("scontrol", "show", "hostnames", nodes).split()[-1])

    for fault in (lambda: None, slurm.preempt, run_out_of_time, kill_rank_1, cut_the_power):
        training_after(fault)
    work.write("hurry", "")
    user.submit("--wait", *gpt)

    row = user.only()
    assert (row["job"], row["requeues"], row["restarts"], row["step"]) == (job, 3, 1, 150)
    assert (row["note"], reasons(user)[:2]) == ("", ["preemption", "time limit"])
    saves, restores = ([e["step"] for e in events(user, name)] for name in ("save", "restore"))
    stops = [e for e in events(user, "exit") if e["container"] == "rank-0"]
    assert restores[1:3] == [stops[0]["steps"], stops[0]["steps"] + stops[1]["steps"]], saves
    work.launch("--nproc-per-node=2", *gpt).expect(0)
    weights = []
    for folder in (row["folder"], work / "run"):
        export_checkpoint(list_checkpoints(f"{folder}/ckpt")[-1], work / "weights.pt")
        weights.append(torch.load(work / "weights.pt")["model"])
    assert all(torch.equal(weights[0][name], weights[1][name]) for name in weights[0])


@pytest.mark.slow
def test_a_plain_script_is_preempted_and_ends_with_the_same_bits(work, user, slurm):
    script = work.script("""
        import torch, toy
        torch.distributed.init_process_group("gloo")
        toy.seed(rank())
        model = torch.nn.parallel.DistributedDataParallel(toy.network())
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(30):
            toy.update(model, optimizer, torch.randn(4, 4), 1)
            if step == 8 and not os.path.exists("preempted"):
                ready()
                await_mark("preempted")
        toy.report(model)
        torch.distributed.destroy_process_group()
    """)
    env = {"PYTHONPATH": str(CORPUS), "OMP_NUM_THREADS": "1"}
    user.submit("--nodes=2", "--auto-resume", script, env=env)
    user.await_mark("ready-0-0")
    slurm.preempt()
    wait_until(lambda: len(events(user, "notice")) == 2, "the notices", user.log)
    work.write("preempted", "")
    user.submit("--wait", script)

    assert reasons(user) == ["preemption"]
    assert "; verified by replaying step" in user.log()
    unbroken = work.launch("--nproc-per-node=2", script, env=env).expect(0)
    assert results(user.log()) == results(unbroken) != []


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [[], ["--signal=USR1"]],
    ids=["default", "USR1"],
)
def test_same_signal(work, user, slurm, options):
    work.script("""
        import lightning, torch
        from resil.signals.lightning import PreemptionCallback

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.ones(1))
            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())
            def training_step(self, batch):
                if "SLURM_RESTART_COUNT" in os.environ:
                    mark("resumed", self.global_step)
                    self.trainer.should_stop = True
                ready()
                time.sleep(0.05)
                return self.weight.sum()
            def on_save_checkpoint(self, checkpoint):
                open("saves", "a").write(f"{self.global_step} ")

        off = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
        callback = PreemptionCallback(overhead=0)  # A snapshot calls that hook too.
        trainer = lightning.Trainer(callbacks=[callback], max_epochs=1, **off)
        trainer.fit(Model(), torch.utils.data.DataLoader(range(10**6)))
    """)
    user.submit(*options, "train.py")
    (script,) = work.path.glob(".resil/batches/*/job.sbatch")
    asked_for = script.read_text().partition("--signal=")[2].partition("@")[0]
    user.await_mark("ready-0-0")
    slurm.run("scancel", f"--signal={asked_for}", user.only()["job"])
    user.submit("--wait", "train.py")
    assert (work / "saves").read_text().split()[:-1] == [(work / "resumed").read_text()]
    assert (user.only()["requeues"], user.only()["note"]) == (1, "")


def test_preemptions_are_free_and_time_limits_are_counted(work, user, slurm):
    work.script(STOPPING)
    user.submit("--max-num-timeout=1", "train.py")
    job = user.only()["job"]
    user.await_mark("run-0")
    slurm.preempt()
    for run in (1, 2):
        user.await_mark(f"run-{run}")
        slurm.run("scancel", "--signal=USR2", job)
    assert "--max-num-timeout is 1" in user.submit("--wait", "train.py", status=75)
    assert (slurm.state(job), reasons(user)) == ("FAILED", ["preemption", "notice"])


def test_a_cancelled_job_stays_cancelled(work, user, slurm):
    work.script(STOPPING)
    user.submit("train.py")
    user.await_mark("run-0")
    slurm.cancel_all()
    assert (work / "told-0-0").exists()
    assert (user.only()["state"], reasons(user)) == ("CANCELLED", [])
    assert "already there: CANCELLED; --retry" in user.submit("train.py")


def test_a_failure_is_failed_in_slurm_and_explained(work, user, slurm):
    work.script("raise ValueError('bad batch')")
    assert "ValueError: bad batch" in user.submit(
        "--max-restarts=3", "--follow", "train.py", status=1
    )
    row = user.only()
    assert (slurm.state(row["job"]), row["restarts"], row["requeues"]) == ("FAILED", 2, 0)
    assert "rank 0 raised ValueError at" in user.resil("status").expect(0)
    for name in (row["signature"][:4], row["job"]):
        assert "bad batch" in user.resil("logs", name, "--rank=0").expect(0)


def test_job_from_a_job_and_gpus_from_the_partition(work, user):
    work.script('import json\nmark(f"env-{rank()}", json.dumps(dict(os.environ)))')
    outer = {
        "SLURM_JOB_ID": "999",
        "SLURM_CPU_BIND": "quiet,mask_cpu:0xF00000",
        "SLURM_CPUS_PER_TASK": "77",
        "SRUN_CPUS_PER_TASK": "77",
        "SLURM_NTASKS": "64",
        "SLURM_MEM_PER_CPU": "1",
        "SLURM_ARRAY_JOB_ID": "999",
        "SLURM_ARRAY_TASK_ID": "5",
        "SLURM_RESTART_COUNT": "3",
        "SBATCH_JOB_NAME": "outer",
    }
    user.submit("--gpus=16", "--mem-per-gpu=1G", "--wait", "train.py", env=outer)
    env = json.loads((work / "env-15").read_text())
    assert not [name for name, value in outer.items() if env.get(name) == value]
    assert (env["LOCAL_WORLD_SIZE"], env["GROUP_RANK"], env["SLURM_MEM_PER_NODE"]) == (
        "8",
        "1",
        "8192",
    )
    assert "divide evenly among nodes of 8" in user.submit("--gpus=12", "train.py", "b", status=2)
    assert "choose from low, high" in user.submit("--partition=hihg", "train.py", "b", status=2)


def test_a_task_for_each_gpu(work, user, slurm):
    work.script(f"""{STOPPING}
    print("rank", rank(), "of", os.environ["WORLD_SIZE"])
    time.sleep(2 * rank())
    mark(f"saved-{{run}}-{{rank()}}")
    """)
    options = ["--gpus=2", "--nodes=2", "--no-one-task-per-node"]
    user.submit(*options, "train.py")
    user.await_mark("ready-0-0"), user.await_mark("ready-1-0")
    slurm.preempt()
    user.await_mark("run-1")
    work.write("finish", "")
    user.submit("--wait", "train.py")
    assert len(list(work.path.glob("saved-*"))) == 4
    assert "rank 1 of 2" in user.resil("logs", user.only()["job"], "--rank=1").expect(0)

    work.script("sys.exit(3) if rank() else idle()")
    failing = user.resil("submit", *options, "--wait", "train.py", "b")
    assert failing.wait()
    assert "rank 1 exited with status 3" in failing.output


def test_a_requeued_job_that_begins_again_is_flagged_and_so_is_a_changed_file(work, user, slurm):
    work.write("results.json", "[]")
    work.script("    import torch\n    torch.optim.Adam([torch.zeros(1)]).step()" + STOPPING)
    user.submit("train.py", "--out", "results.json")
    user.await_mark("run-0")
    work.write("results.json", "[0.5]")
    slurm.run("scancel", "--signal=USR2", user.only()["job"])
    user.await_mark("run-1")
    assert (
        user.only()["note"] == "requeued, with no sign of having resumed; results.json has changed"
    )
    assert "warning: results.json has changed" in user.log()


def test_srun_resil_launch_needs_no_flags(work, user):
    work.script('mark(f"world-{rank()}", os.environ["WORLD_SIZE"])')
    srun = ["srun", "--nodes=2", "--gres=gpu:2"]
    work.start(*srun, BIN / "resil", "launch", "train.py", env=user.env).expect(0)
    assert (work / "world-3").read_text() == "4"
    assert len(list(work.path.glob(".resil/runs/slurm-*"))) == 1
