"""The Lightning callback, with real Trainers."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

from resil.core import signature
from resil.core.metrics import read_metrics
from resil.integrations.lightning._run_index import RunIndex

STOPS = Path(__file__).with_name("lightning_stops.py")
FIT = """
    import lightning, torch
    from lightning.pytorch.callbacks import ModelCheckpoint
    from resil.signals.lightning import PreemptionCallback
    class Model(lightning.LightningModule):
        def __init__(self, each):
            super().__init__()
            self.weight, self.each = torch.nn.Parameter(torch.zeros(())), each
        def training_step(self, batch):
            self.each(self)
            if self.global_rank == 0:
                print(self.global_step, file=open("steps", "a"))
            return self.weight * 1
        def validation_step(self, batch):
            if self.global_step and not os.path.exists("validating"):
                mark("validating")
                self.slow = True
            time.sleep(getattr(self, "slow", 0) / 10)
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1)
    def fit(each=lambda model: None, more=(), ckpt_path=None, dirpath=None, validation=None,
            every=None, overhead=0.05, **options):
        callback = PreemptionCallback(dirpath=dirpath, save_every=every, overhead=overhead)
        model = Model(each)
        options = {"max_steps": 12, "devices": 1, "enable_checkpointing": bool(more), **options}
        trainer = lightning.Trainer(
            callbacks=[callback, *more], accelerator="cpu", enable_progress_bar=False,
            default_root_dir=f"by-the-clock/{time.time()}", enable_model_summary=False, **options,
        )
        trainer.fit(model, torch.utils.data.DataLoader(range(99)), validation, ckpt_path=ckpt_path)
        assert callback.preemption_supported and not callback.interrupted
        if trainer.is_global_zero:
            print("finished with weight", model.weight.item())
    def notice_at(step, on_rank=0):
        def each(model):
            if (model.global_step, model.global_rank) == (step, on_rank):
                signal.raise_signal(signal.SIGTERM)
        return each
"""


def steps(work):
    return [int(step) for step in (work / "steps").read_text().split()]


@pytest.mark.parametrize(
    "cases",
    [
        "plain torchs_loader early_loader",
        pytest.param("accumulating stream", marks=pytest.mark.thorough),
        pytest.param("by_steps no_validation scheduled manual", marks=pytest.mark.thorough),
    ],
)
def test_a_notice_at_any_point_changes_nothing(work, cases):
    assert "all the same" in work.python(STOPS, "notices", 1, *cases.split()).expect(0)


@pytest.mark.thorough
def test_a_crash_resumes_from_what_model_checkpoint_wrote(work):
    assert "all the same" in work.python(STOPS, "crashes", 2, "plain", "by_steps").expect(0)


@pytest.mark.thorough
def test_a_notice_to_either_of_two_ranks_changes_nothing(work):
    job = work.launch("--nproc-per-node=2", STOPS, "notices", 3, "plain", "accumulating", "stream")
    assert job.expect(75).count("all the same") == 2


@pytest.mark.thorough
def test_stopped_is_not_done_and_the_same_command_continues(work):
    work.script(FIT + "    fit(notice_at(4))")
    assert "stopped on a notice after step 5" in work.python("train.py", "--lr", 1).expect(75)
    output = work.python("./train.py", "--lr=1").expect(0)
    assert ".ckpt; to start afresh, delete .resil/lightning/" in output
    assert "repeated" not in output
    assert "finished with weight -12" in output
    assert "finished with weight -12" in work.python("train.py", "--lr=1").expect(0)
    assert steps(work) == list(range(12))
    assert len(list(work.path.glob(".resil/lightning/*/*/*.ckpt"))) == 1


def test_a_model_that_trains_in_eval_mode_after_a_validation_resumes_so(work):
    work.script(
        FIT
        + """
    def each(model):
        if model.global_step == 4:
            model.eval()
        assert model.training == (model.global_step < 4)
        notice_at(5)(model)
    mark("validating")
    fit(each, validation=torch.utils.data.DataLoader(range(1)), val_check_interval=4)
    """
    )
    work.python("train.py").expect(75)
    assert "finished with weight -12" in work.python("train.py").expect(0)


@pytest.mark.thorough
def test_ddp_started_by_lightning_itself(work):
    work.script(
        FIT
        + """
    fit(notice_at(4, on_rank=1), devices=2, strategy="ddp")
    """
    )
    work.python("train.py").expect(75)
    assert not work.processes()
    assert "finished with weight -12" in work.python("train.py").expect(0)
    work.await_no_process()
    assert steps(work) == list(range(12))


@pytest.mark.thorough
def test_a_restart_after_a_crash_passes_over_a_torn_checkpoint(work):
    work.script(
        FIT
        + """
    def each(model):
        if (attempt(), model.global_step, rank()) == (0, 7, 0):
            os.truncate("saves/epoch=0-step=6.ckpt", 900)
            os.kill(os.getpid(), signal.SIGKILL)
    saver = ModelCheckpoint("saves", every_n_train_steps=3, save_top_k=-1)
    fit(each, [saver], devices=2, overhead=0)
    """
    )
    output = work.launch("--nproc-per-node=2", "--max-restarts=1", "train.py").expect(0)
    assert "step=6.ckpt: it is cut off" in output
    assert steps(work) == [*range(7), *range(3, 12)]


@pytest.mark.thorough
def test_saves_on_a_timer_are_staged_beside_their_target(work):
    work.script(
        FIT
        + """
    import tempfile
    def each(model):
        tempfile.tempdir = "/proc/none"
        time.sleep(0.02 * (1 + model.global_rank))
        if (attempt(), model.global_step, model.global_rank) == (0, 8, 1):
            os.kill(os.getpid(), signal.SIGKILL)
    fit(each, every="0.01s", devices=2, strategy="ddp")
    """
    )
    output = work.launch("--nproc-per-node=2", "--max-restarts=1", "train.py").expect(0)
    assert "resuming after step 8, from .resil/lightning/" in output
    assert "finished with weight -12.0" in output
    assert len(list((work / ".resil").rglob("*step-*"))) == 1


@pytest.mark.thorough
def test_a_long_validation_is_interrupted(work):
    work.script(
        FIT
        + """
    size = 2 if os.path.exists("validating") else 10**4
    fit(validation=torch.utils.data.DataLoader(range(size)), val_check_interval=5)
    """
    )
    job = work.launch("train.py")
    job.await_mark("validating")
    job.signal(signal.SIGTERM)
    assert "SIGKILL" not in job.expect(75)
    work.launch("train.py").expect(0)
    assert steps(work) == list(range(12))


@pytest.mark.thorough
def test_experiments_that_share_a_folder_and_an_explicit_checkpoint(work):
    work.script(
        FIT
        + """
    import itertools, shutil, resil.integrations.lightning._callback as module
    def start(experiment, *args, **options):
        module._SIGNATURE, module._fits = experiment, itertools.count()  # as in a new process
        shared = ModelCheckpoint(
            "shared", "same", every_n_train_steps=2, enable_version_counter=False
        )
        Path("steps").write_text("")
        try:
            fit(*args, more=[shared], dirpath="shared", **options)
        except SystemExit:
            pass
        return [int(step) for step in Path("steps").read_text().split()]
    assert start("a", max_steps=4) == [0, 1, 2, 3]
    assert start("b", max_steps=2) == [0, 1]
    shutil.copy("shared/same.ckpt", "pretrained.ckpt")
    assert start("a", max_steps=4) == []  # though the file is b's now
    assert start("c", notice_at(4), ckpt_path="pretrained.ckpt") == [2, 3, 4]
    assert start("c", ckpt_path="pretrained.ckpt", max_steps=7) == [5, 6]
    """
    )
    work.python("train.py").expect(0)


@pytest.mark.thorough
def test_the_best_checkpoint_is_remembered_and_a_finished_run_stays_finished(work):
    work.script(
        FIT
        + """
    import itertools, resil.integrations.lightning._callback as module
    def each(model):
        model.log("score", float(model.global_step))
        notice_at(4)(model)
    for start in range(3):
        module._fits = itertools.count()  # as in a new process
        best = ModelCheckpoint(monitor="score", every_n_train_steps=2, save_weights_only=True)
        try:
            fit(each, [best])
        except SystemExit:
            assert start == 0
        assert best.best_model_score == 1
    """
    )
    work.python("train.py").expect(0)
    assert steps(work) == list(range(12))


@pytest.mark.thorough
def test_array_tasks_are_separate_runs_and_one_run_cannot_be_started_twice(work):
    each = "lambda _: (mark(os.environ['SLURM_ARRAY_TASK_ID']), await_mark('go'))"
    work.script(FIT + f"    fit({each})")
    tasks = [work.python("train.py", env={"SLURM_ARRAY_TASK_ID": task}) for task in "12"]
    tasks[0].await_mark("1"), tasks[1].await_mark("2")
    twin = work.python("train.py", env={"SLURM_ARRAY_TASK_ID": "1"})
    assert "is already running" in twin.expect(1)
    work.write("go", "")
    assert not any("resuming" in task.expect(0) for task in tasks)


@pytest.mark.thorough
def test_a_notice_in_a_later_stage_is_not_swallowed(work):
    work.script(
        """
        from lightning import Trainer
        from lightning.pytorch.demos.boring_classes import BoringModel
        from resil.signals.lightning import PreemptionCallback
        class Model(BoringModel):
            def on_test_start(self):
                signal.raise_signal(signal.SIGTERM)
        Trainer(accelerator="cpu", callbacks=[PreemptionCallback()]).test(Model())
        """
    )
    work.python("train.py").expect(-signal.SIGTERM)


@pytest.mark.thorough
def test_it_wins_over_lightnings_slurm_handlers(work):
    work.script(
        FIT
        + """
    def each(model):
        assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
        notice_at(2)(model)
    fit(each)
    """
    )
    slurm = {"NTASKS": 1, "JOB_ID": 7, "JOB_NAME": "x", "PROCID": 0, "LOCALID": 0, "NODEID": 0}
    env = {f"SLURM_{name}": str(value) for name, value in slurm.items()}
    assert "after step 3" in work.python("train.py", env=env).expect(75)


@pytest.mark.parametrize("name", ["lightning", "transformers"])
@pytest.mark.cold
def test_without_the_framework_the_import_names_the_extra(work, name):
    job = work.python(
        "-c", f"import sys; sys.modules['{name}'] = None; import resil.signals.{name}"
    )
    assert f"with its `{name}` extra" in job.expect(1)


@pytest.mark.parametrize(
    "version",
    [1, pytest.param(2, marks=pytest.mark.thorough), pytest.param(3, marks=pytest.mark.thorough)],
)
def test_a_stored_run_resumes(work, version):
    """Each sample is from `fit(notice_at(4))`. Version 1 lacks the loader's place."""
    sample = Path(__file__).parents[2] / "samples" / f"lightning-v{version}"
    work.script(FIT + "    fit(dirpath='runs')")
    home = work / "runs" / signature(work / "train.py", []) / "fit-0"
    shutil.copytree(sample, home)
    assert json.loads((home / "index.json").read_text())["version"] == version
    assert os.path.dirname(RunIndex(home).newest_whole().path) == str(home)
    output = work.python("train.py").expect(0)
    assert "finished with weight -12" in output
    assert output.count("up to 5 batches are repeated") == (version == 1)
    assert steps(work) == list(range(5, 12))


@pytest.mark.thorough
def test_nemos_last_checkpoint_and_what_lightning_logs(work):
    work.script(
        FIT.replace("PreemptionCallback(dirpath", "PreemptionCallback(save_last=True, dirpath")
        + """
    def each(model):
        model.log("loss", float(model.global_step))
        notice_at(4)(model)
    assert PreemptionCallback(signal.SIGUSR1).sig == signal.SIGUSR1
    fit(each, [ModelCheckpoint("saves")], logger=False, log_every_n_steps=2)
    """
    )
    work.python("train.py", env={"RESIL_RUN_DIR": "run"}).expect(75)
    assert torch.load(work / "saves/last.ckpt")["global_step"] == 5
    work.python("train.py", env={"RESIL_RUN_DIR": "run"}).expect(0)
    points = read_metrics([work / "run"])["loss"]
    assert [(each.step, each.value) for each in points] == [(n, n - 1) for n in range(2, 13, 2)]
