"""What the transformers callback does to the Trainer's output folder. All in one process."""

import errno
import os
import shutil
import signal
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from packaging.version import Version

from resil.core import ResilError, UsageError, read_events

pytestmark = pytest.mark.filterwarnings("ignore")
needs_snapshots = pytest.mark.skipif(
    Version(version("transformers")) < Version("5.25"), reason="it has only its own checkpoints"
)

SAMPLE = Path(__file__).parents[2] / "samples" / "transformers-manifest-v1"
HOLD_THE_FOLDER = """
    from resil.core.storage.claims import Claim
    os.mkdir("out")
    assert Claim(Path("out/_resil.lock")).take()
    mark("training")
    await_mark("done")
"""


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Each call is a new start. With a `name`, it is set up as --auto-resume does it."""
    import transformers as hf

    from resil.integrations.transformers._checkpoints import TrainRun
    from resil.signals.transformers import PreemptionCallback, last_checkpoint

    def start(name=None, notice_at=None, callback=None, **options):
        steps, callback = [], callback or PreemptionCallback()

        class Steps(hf.TrainerCallback):
            def on_step_begin(self, args, state, control, **kwargs):
                steps.append(state.global_step)
                if state.global_step == notice_at:
                    signal.raise_signal(signal.SIGTERM)

        model = hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=1, n_head=1, n_embd=4, vocab_size=8))
        data = [{"input_ids": row, "labels": row} for row in torch.randint(8, (64, 4))]
        options = {"max_steps": 6, "save_steps": 2, "save_total_limit": 1, **options}
        args = hf.TrainingArguments("out", use_cpu=True, report_to=[], **options)
        trainer = hf.Trainer(model, args, train_dataset=data, callbacks=[callback, Steps()])
        callback._run = name and TrainRun(name, tmp_path / name, outlives_output=False)
        try:
            with suppress(SystemExit):
                trainer.train((callback._run.last_checkpoint if name else last_checkpoint)("out"))
        finally:
            callback._handler.release()
        return steps

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RESIL_RUN_DIR", "run")
    return start


def test_unfinished_runs_keep_their_checkpoints_of_the_same_step(train):
    for name in "ab":
        assert train(name, notice_at=3) == [0, 1, 2, 3]
    assert train("c") == [0, 1, 2, 3, 4, 5]
    assert train("b") == train("a") == [4, 5]
    train("d")  # A run that has finished keeps its last checkpoint too.
    assert Path("out/checkpoint-6/resil-run.txt").read_text() == "a"


def test_a_scripts_second_train_has_the_folder_as_it_would_without_resil(train):
    for call in range(2):
        train(f"train-{call} of a")
    assert Path("out/checkpoint-6/resil-run.txt").read_text() == "train-1 of a"


def test_a_live_run_keeps_the_folder_before_it_has_saved(work, train):
    other = work.python(work.script(HOLD_THE_FOLDER))
    other.await_mark("training")
    train("a")
    with pytest.raises(UsageError, match="another run is training in out"):
        train()
    assert not list(Path("out").glob("checkpoint-*"))
    work.write("done", "")
    other.expect(0)


def test_a_trainer_that_lacks_the_newer_methods_resumes_from_its_checkpoints(train, monkeypatch):
    monkeypatch.setattr(
        "resil.integrations.transformers._epochs._WRAPPED", ["_came_in_a_later_one"]
    )
    train("a", notice_at=2)
    with pytest.raises(ResilError, match=r"lr was 5e-05 and is 0\.2 now"):
        train("a", learning_rate=0.2)
    assert train("a") == [3, 4, 5]


def test_a_stored_manifest_of_version_1_shows_damage(tmp_path):
    from resil.integrations.transformers._damage import damage_in, read_manifest

    shutil.copytree(SAMPLE, checkpoint := tmp_path / "checkpoint-1")
    assert (damage_in(checkpoint), read_manifest(checkpoint)["settings"]["ranks"]) == (None, 1)
    weights = checkpoint / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"\1")
    assert damage_in(checkpoint) == "model.safetensors fails its checksum"


def test_an_older_checkpoint_stays_if_the_newer_is_cut_off(train, monkeypatch):
    save = torch.save

    def cutting(state, file, **options):
        save(state, file, **options)
        if str(file).endswith("checkpoint-4/optimizer.pt"):
            os.truncate(file, 100)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", cutting)
        train("a", notice_at=3)
    assert train("a") == [2, 3, 4, 5]
    (event,) = (event for event in read_events("run") if event["event"] == "unprotected")
    assert "optimizer.pt is cut off" in event["problem"]


@needs_snapshots
def test_damage_to_the_place_is_named_and_the_way_on_keeps_the_checkpoint(train):
    train("a", notice_at=2)
    place = Path("out/checkpoint-3/resil_place_0.pt")
    data = bytearray(place.read_bytes())
    data[data.index(b"generators")] ^= 2
    place.write_bytes(data)
    with pytest.raises(ResilError, match=r"resil_place_0\.pt is damaged; delete that one file"):
        train("a")
    place.unlink()
    assert train("a") == [3, 4, 5]


@needs_snapshots
def test_an_edited_rate_is_refused(train):
    train("a", notice_at=2, learning_rate=0.1)
    with pytest.raises(ResilError, match=r"lr was 0\.1 and is 0\.2 now"):
        train("a", learning_rate=0.2)


@needs_snapshots
def test_a_failed_save_is_reported_and_the_next_is_made(train, monkeypatch):
    from resil.checkpoint._disk.on_disk import DiskDirectory

    new_draft, steps = DiskDirectory.new_draft, []

    def full_at_step_2(directory, step):
        steps.append(step)
        if step == 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return new_draft(directory, step)

    monkeypatch.setattr(DiskDirectory, "new_draft", full_at_step_2)
    Path("out/resil-snapshots").mkdir(parents=True)
    Path("out/resil-snapshots/notes.txt").touch()
    assert len(train(save_only_model=True)) == 6
    assert steps == [2, 4]
    assert [event["event"] for event in read_events("run")].count("unprotected") == 1
    assert sorted(os.listdir("out/resil-snapshots")) == [".lock", "notes.txt"]
