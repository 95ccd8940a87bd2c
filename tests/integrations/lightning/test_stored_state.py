"""What the Lightning callback stores, under damage, full disks and other runs."""

import collections
import errno
import itertools
import os
import pickle
import signal
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from resil.core import ResilError, read_events

pytestmark = pytest.mark.filterwarnings("ignore")


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("code-has-run",)


class Settings:
    """A class of the script's own."""


@pytest.fixture
def fit(tmp_path, monkeypatch):
    """Each call is a new start of a command, and returns the rate of each step that it made."""
    import lightning

    from resil.integrations.lightning import _callback as ours

    class Model(lightning.LightningModule):
        def __init__(self, notice_at, extra, gamma):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(99))
            self.notice_at, self.extra, self.gamma, self.rates = notice_at, extra, gamma, {}

        def training_step(self, batch):
            self.rates[self.global_step] = self.optimizers().param_groups[0]["lr"]
            if self.global_step == self.notice_at:
                signal.raise_signal(signal.SIGTERM)
            return self.weight.sum()

        def on_save_checkpoint(self, checkpoint):
            checkpoint.update(self.extra)

        def on_load_checkpoint(self, checkpoint):
            self.extra.update({key: checkpoint[key] for key in self.extra if key in checkpoint})

        def configure_optimizers(self):
            optimizer, kinds = torch.optim.SGD(self.parameters(), 1), torch.optim.lr_scheduler
            scheduler = kinds.ChainedScheduler([kinds.StepLR(optimizer, 4, self.gamma)])
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def start(name="a", notice_at=None, extra=None, gamma=0.5, saver=None, **options):
        monkeypatch.setattr(ours, "_SIGNATURE", name)
        monkeypatch.setattr(ours, "_fits", itertools.count())
        savers = [lightning.pytorch.callbacks.ModelCheckpoint(**saver)] if saver else []
        trainer = lightning.Trainer(
            callbacks=[ours.PreemptionCallback(**{"dirpath": "state", **options}), *savers],
            max_steps=6,
            accelerator="cpu",
            logger=False,
            enable_checkpointing=bool(saver),
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        model = Model(notice_at, extra or {}, gamma)
        with suppress(SystemExit):
            trainer.fit(model, torch.utils.data.DataLoader(range(9)))
        return model.rates

    monkeypatch.chdir(tmp_path)
    return start


def flip_a_bit(file, near):
    data = bytearray(file.read_bytes())
    data[data.index(near) + len(near)] ^= 1
    file.write_bytes(data)


def test_another_run_that_writes_the_same_name_costs_nothing(fit):
    saver = {"dirpath": "out", "filename": "same", "enable_version_counter": False}
    for name in "ab":
        assert len(fit(name, saver=saver | {"every_n_train_steps": 2})) == 6
    assert fit("a", saver=saver) == {}
    assert len(list(Path("state/a").rglob("*.ckpt"))) == 1


@pytest.mark.parametrize("dirpath", ["state", "memory://lightning/code"])
def test_loading_runs_no_code(fit, dirpath):
    fit(notice_at=2, extra={"mine": RunsCode()}, dirpath=dirpath)
    with pytest.raises(ResilError, match=r"would run posix\.mkdir; .*add_safe_globals"):
        fit(dirpath=dirpath)
    assert not os.path.exists("code-has-run")


def test_data_and_what_the_script_allows_come_back_whatever_the_hyperparameters_are(fit):
    recent, odd = collections.deque([Path("a")], 3), {"model": RunsCode(), "kind": Settings}
    fit(notice_at=2, extra={"recent": recent, "mine": Settings(), "hyper_parameters": odd})
    extra = dict.fromkeys(["recent", "mine"])
    with torch.serialization.safe_globals([Settings]):
        assert list(fit(extra=extra)) == [3, 4, 5]
    assert (extra["recent"], type(extra["mine"])) == (recent, Settings)
    assert not os.path.exists("code-has-run")


def test_a_snapshot_of_the_first_releases_opens_as_data(fit, monkeypatch):
    """Those have a plain pickle where new ones have a file of torch.save."""
    with monkeypatch.context() as patch:
        patch.setattr(
            "resil.integrations.lightning._state.torch", SimpleNamespace(save=pickle.dump)
        )
        fit("a", 2, {"best": torch.ones(2)}, dirpath="memory://lightning/old")
        fit("b", 2, {"best": RunsCode()}, dirpath="memory://lightning/bad")
    extra = {"best": None}
    assert list(fit("a", extra=extra, dirpath="memory://lightning/old")) == [3, 4, 5]
    assert extra["best"].tolist() == [1, 1]
    with pytest.raises(ResilError, match="would run"):
        fit("b", dirpath="memory://lightning/bad")
    assert not os.path.exists("code-has-run")


def test_a_damaged_index_is_named_and_the_way_on_keeps_the_checkpoint(fit):
    fit(notice_at=2)
    flip_a_bit(index := Path("state/a/fit-0/index.json"), b'"path": "step-')
    with pytest.raises(ResilError, match=r"index\.json .*check.*delete that one file"):
        fit()
    index.unlink()
    assert list(fit()) == [3, 4, 5]


def test_a_damaged_checkpoint_is_not_trained_on_or_over(fit):
    fit(notice_at=2)
    (checkpoint,) = Path("state").rglob("*.ckpt")
    flip_a_bit(checkpoint, torch.full([9], -2.0).numpy().tobytes())
    with pytest.raises(ResilError, match=r"ckpt is damaged.*; put a good copy back"):
        fit()
    assert checkpoint.exists()


@pytest.mark.parametrize("fault", ["full", "cut off"])
def test_a_failed_save_is_reported_and_tried_again_and_the_older_one_stays(fit, monkeypatch, fault):
    save, saved_before = torch.save, {}

    def failing(checkpoint, file):
        step = checkpoint["global_step"]
        saved_before[step] = [path.name[:6] for path in Path("state").rglob("*.ckpt")]
        if (step, fault) == (2, "full"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        save(checkpoint, file)
        if step == 2:
            file.truncate(500)

    monkeypatch.setenv("RESIL_RUN_DIR", "run")
    monkeypatch.setattr(torch, "save", failing)
    assert len(fit(save_every=1e-6)) == 6
    assert (saved_before[3], saved_before[4]) == (["step-1"], ["step-3"])
    (event,) = (event for event in read_events("run") if event["event"] == "unprotected")
    assert "cannot save state/a/fit-0/step-2" in event["problem"]
    assert "Traceback" in event["traceback"]


def test_an_edited_scheduler_takes_effect_and_keeps_its_place(fit):
    fit(notice_at=2)
    assert fit(gamma=0.25) == {3: 1, 4: 0.25, 5: 0.25}


def test_the_state_is_private(fit):
    fit(notice_at=2)
    assert not Path("state/a/fit-0").stat().st_mode & 0o077
