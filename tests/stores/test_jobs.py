"""Whole jobs whose machines vanish, with a real S3 server behind them."""

import shutil
import signal

import pytest

import trainees
from cluster import Cluster, expect_all, free_port
from harness import BIN
from resume.running import CORPUS, results, resumable, start, take_steps

pytestmark = pytest.mark.system


def test_a_new_machine_carries_on_with_the_same_bits(work, bucket):
    """Each start has its script in another folder, and nothing else of the last one's."""

    def on_a_new_machine(number, *options, faults=""):
        shutil.rmtree(work / ".resil", ignore_errors=True)
        script = work.write(f"home-{number}/ddp.py", (CORPUS / "ddp.py").read_text())
        words = "--nproc-per-node=2", f"--checkpoint-dir={bucket.url}/run-7", *options, script
        return resumable(work, *words, faults=faults)

    plain = start(work, "--nproc-per-node=2", CORPUS / "ddp.py").expect(0)
    unbroken = take_steps(work)
    faults = "kill:4 notice:5 kill:4"
    first = on_a_new_machine(0, faults=faults).expect(75)
    assert "from a snapshot in memory; verified" in first
    second = on_a_new_machine(1, "--max-restarts=0", faults=faults).expect(137)
    assert f"from {bucket.url}/run-7/" in second
    assert "; verified by replaying step" in second
    assert "saved the snapshot of step" in second
    last = on_a_new_machine(2, faults=faults).expect(0)
    assert results(last) == results(plain) != []
    for rank, steps in take_steps(work).items():
        assert set(steps) == set(unbroken[rank])
        assert len(steps) <= len(unbroken[rank]) + 4
    listing = work.start(BIN / "resil", "checkpoints", f"{bucket.url}/run-7").expect(0)
    assert "ddp.py (finished)" in listing
    assert "complete" in listing

    again = on_a_new_machine(3).expect(0)
    assert "has finished before" in again
    assert (results(again), take_steps(work)) == (results(plain), {})


ENDLESS = """
    import torch
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(10**9):
        optimizer.zero_grad()
        model(torch.randn(2)).square().sum().backward()
        optimizer.step()
        mark(os.environ["NAME"], step)
        time.sleep(0.01)
        if os.path.exists("finish"):
            break
"""


def endless(work, bucket, name, *options):
    words = "--auto-resume", f"--checkpoint-dir={bucket.url}", "--save-every=0.3s", *options
    return work.launch(*words, "train.py", env={"NAME": name, "AWS_MAX_ATTEMPTS": "1"})


def test_a_job_that_comes_back_to_life_ends_and_spoils_nothing(work, bucket):
    work.script(ENDLESS)
    old = endless(work, bucket, "old")
    old.until(bucket.steps, "a checkpoint")
    new = endless(work, bucket, "new", "--fresh")
    assert "a later job has taken over" in old.expect(2)
    assert "restart 1" not in old.output
    new.until(lambda: int(new.await_mark("new")) > 5, "a few steps")
    new.signal(signal.SIGTERM)
    assert "resuming" not in new.expect(75)
    (folder,) = {key.partition("/")[0] for key in bucket.objects() if "_2/" in key}
    assert max(bucket.steps(folder)) == int((work / "new").read_text())


def test_training_goes_on_through_an_outage(work, bucket):
    work.script(ENDLESS)
    job = endless(work, bucket, "step", "--grace=0.01s")
    job.await_output("and a notice leaves")
    bucket.proxy.fault = "refuse"
    job.await_output("it is delayed until the store answers")
    later = int(job.await_mark("step")) + 200
    job.until(lambda: int(job.await_mark("step")) > later, "more steps")
    bucket.proxy.fault = None
    job.until(lambda: max(bucket.steps()) > later, "a new checkpoint")
    work.write("finish", "")
    assert "restart" not in job.expect(0)


def test_a_wrong_bucket_stops_the_launch_before_the_script(work, bucket):
    work.script("mark('started')")
    output = work.launch("--auto-resume", f"--checkpoint-dir={bucket.url}x", "train.py").expect(2)
    assert "bucket does not exist" in output
    assert len(output.splitlines()) == 1
    assert not (work / "started").exists()


def test_a_store_that_is_out_of_reach_at_the_start_is_worth_another_try(work, bucket):
    work.script("pass")
    bucket.proxy.fault = "overload"
    assert "cannot list" in endless(work, bucket, "", "--stopped-exit-code=143").expect(143)


def test_state_without_its_record_is_not_deleted(work, bucket):
    work.script("pass")
    endless(work, bucket, "").expect(0)
    (record,) = (f"{bucket.name}/{key}" for key in bucket.objects() if key.endswith("resume.json"))
    bucket.files.rm(record.replace("resume.json", "resume.copy.json"))
    bucket.files.mv(record, record.replace("resume.json", "loop-1/state"))
    assert "resume.json is missing" in endless(work, bucket, "").expect(2)
    assert any(key.endswith("loop-1/state") for key in bucket.objects())


def test_a_crash_in_an_outage_is_shown_at_once_and_its_save_is_finished(work, bucket):
    work.script(f"""
        import torch
        from resil.checkpoint import Checkpointer
        optimizer = torch.optim.SGD([weight := torch.ones(2, requires_grad=True)], 0.1)
        with Checkpointer("{bucket.url}", {{"weight": weight}}) as checkpoints:
            ready()
            await_mark("out")
            optimizer.step()
            checkpoints.save(1)
            raise KeyError
    """)
    job = work.launch("train.py", env={"AWS_MAX_ATTEMPTS": "1"})
    job.await_ready(1)
    bucket.proxy.fault = "forbid"
    work.write("out", "")
    job.await_output("Root cause: rank 0 raised KeyError")
    bucket.proxy.fault = None
    assert "will be made again" not in job.expect(1)
    assert bucket.steps() == [1]


def test_lightning_saves_on_time_with_any_loader_and_uses_the_new_machines_folder(work, bucket):
    work.script(f"""
        import torch, lightning.pytorch as pl
        from resil.signals.lightning import PreemptionCallback
        os.makedirs(os.environ["HOME_OF"], exist_ok=True)
        os.chdir(os.environ["HOME_OF"])

        class Model(pl.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(2, 1)
            def training_step(self, batch):
                time.sleep(0.01)
                return self.layer(batch).sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.01)

        ours = PreemptionCallback(dirpath="{bucket.url}", save_every=0.2)
        theirs = pl.callbacks.ModelCheckpoint(every_n_train_steps=5)
        trainer = pl.Trainer(max_epochs=1, callbacks=[ours, theirs], logger=False)
        trainer.fit(Model(), iter(lambda: torch.ones(2), None))
    """)
    for home in ("old", "new"):
        newest = max(bucket.steps(), default=0)
        # This data cannot tell its place, so a resume in mid-epoch must be allowed.
        job = work.python("train.py", env={"HOME_OF": home, "RESIL_RESUME_ANYWAY": "1"})
        job.until(lambda newest=newest: max(bucket.steps(), default=0) > newest + 10, "a save")
        job.signal(signal.SIGKILL)
        job.wait()
        assert [each.parts[-3] for each in work.path.glob("*/checkpoints/*.ckpt")][:1] == [home]
        shutil.rmtree(work / home)


def test_nodes_meet_in_the_store_to_save_their_shards(work, bucket):
    trainees.install(work)
    script = "train.py", "--sharded", f"--out={bucket.url}/ckpt"
    cluster = Cluster(work, "c10d", free_port())
    nodes = cluster.nodes(2, script=(*script, "kill:forward:8:1"), env=trainees.ONE_THREAD)
    assert "saved the snapshot of step 7" in expect_all(nodes, 137)[0]
    assert bucket.steps()[-1] == 7
    work.launch(trainees.TWO, *script, env=trainees.ONE_THREAD).expect(0)
    assert trainees.results(work) == trainees.unbroken("--sharded")
    assert not any(".meeting" in key for key in bucket.objects())


def test_a_script_that_never_closes_still_gets_its_last_save(work, bucket):
    """By a host's name, as Python closes the executor that looks one up when the script ends."""
    work.script(f"""
        import torch
        from resil.checkpoint import Checkpointer
        Checkpointer("{bucket.url}", {{"value": torch.ones(20 << 20)}}, timeout="60s").save(1)
    """)
    env = {"AWS_ENDPOINT_URL": f"http://localhost:{bucket.proxy.port}", "NO_PROXY": "localhost"}
    assert "cannot" not in work.python("train.py", env=env).expect(0)
    assert bucket.steps() == [1]


@pytest.mark.parametrize("name", ["with_lightning", "with_transformers"])
def test_so_does_a_frameworks_trainer(work, bucket, name):
    plain = start(work, CORPUS / f"{name}.py").expect(0)
    unbroken = take_steps(work)
    words, faults = (f"--checkpoint-dir={bucket.url}", CORPUS / f"{name}.py"), "kill:5 notice:6"
    for status in (75, 0):
        for folder in filter(lambda each: each.is_dir(), work.path.iterdir()):
            shutil.rmtree(folder)
        output = resumable(work, *words, faults=faults).expect(status)
    assert results(output) == results(plain) != []
    assert len(take_steps(work)["steps-0"]) <= len(unbroken["steps-0"]) + 2
