"""Numbers that go bad: they displace nothing, and the job warns, stops or rolls back."""

import json

import pytest
import torch

from harness import BIN
from resil.checkpoint import Checkpointer, CheckpointError, list_checkpoints
from resil.core import NonFiniteError, UsageError
from resil.core.hooks.finite import FiniteWatch, finite_watch
from trainees import TWO, install, restores, results, saved_steps, unbroken

NAN, INF = float("nan"), float("inf")


@pytest.fixture(autouse=True)
def _trainee(work):
    install(work)
    finite_watch().has_found = False


@pytest.mark.thorough
def test_bad_saves_push_out_no_finite_one_and_are_passed_over(work):
    arguments = "train.py", "--save-every=2", "--steps=14"
    output = work.launch(TWO, *arguments, "--nan-at=6").expect(0)
    assert output.count("is not finite after step 6. Training goes on") == 1
    assert saved_steps(work) == [2, 4, 5, 14]
    listing = work.start(BIN / "resil", "checkpoints", "ckpt", "--verify").expect(1)
    assert "not finite: model." in listing.splitlines()[-1]
    assert "Training went on although" in work.start(BIN / "resil", "report", "run").expect(0)
    assert "passing over step 14: model." in work.launch(TWO, "train.py").expect(0)
    assert results(work) == unbroken()


@pytest.mark.thorough
def test_a_check_of_the_scripts_own_goes_back_past_the_bad_save(work):
    work.script("""
        import torch
        from resil.checkpoint import Checkpointer
        model = torch.nn.Linear(1, 1)
        with Checkpointer("ckpt", {"model": model}) as checkpoints:
            for step in range(checkpoints.restore() + 1, 51):
                assert model.weight.isfinite().all()
                model.weight.data += float("nan") if (step, attempt()) == (40, 0) else 1
                if step % 10 == 0:
                    checkpoints.save(step)
    """)
    work.launch("--max-restarts=1", "train.py").expect(0)
    assert restores(work) == [("nothing", 0), ("disk", 30)]


def test_stop_ends_any_script_with_that_as_its_root_cause(work):
    work.script("""
        import torch
        model = torch.nn.Sequential(torch.nn.Linear(2, 2))
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(1, 9):
            model(torch.full((2,), float("nan") if step == 4 else 1.0)).sum().backward()
            optimizer.step()
    """)
    output = work.launch("--nonfinite=stop", "--max-restarts=3", "train.py").expect(1)
    assert "Root cause: rank 0 found that 0.weight is not finite after step 4" in output
    assert len(work.events("attempt")) == 1


@pytest.mark.thorough
def test_rollback_tries_again_then_skips_and_the_report_shows_it(work):
    output = work.launch(TWO, "--nonfinite=rollback", "train.py", "--nan-at=7").expect(0)
    assert "to have another try at step 7" in output
    assert "to skip the update of step 7" in output
    assert restores(work) == [("nothing", 0), ("memory", 6), ("memory", 6)]
    work.start(BIN / "resil", "checkpoints", "ckpt", "--export=all.pt").expect(0)
    final = torch.load(work / "all.pt")
    assert all(each.isfinite().all() for each in final["model"].values())  # BatchNorm's too
    assert final["optimizer"]["state"]["0.weight"]["step"] == 11
    report = work.start(BIN / "resil", "report", "run")
    assert "Rolled back 2 times, as the numbers went bad at step 7. Skipped" in report.expect(0)
    as_json = json.loads(work.start(BIN / "resil", "report", "run", "--json").expect(0))
    assert as_json["rollbacks"] == [{"step": 7, "skipped": skip} for skip in (False, True)]


@pytest.mark.thorough
def test_rollback_as_an_argument_gives_up_after_ten_skips(work):
    work.script("""
        import torch
        from resil.checkpoint import Checkpointer
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        state = {"model": model, "optimizer": optimizer}
        with Checkpointer("ckpt", state, nonfinite="rollback") as checkpoints:
            for step in range(checkpoints.restore() + 1, 99):
                def closure():
                    optimizer.zero_grad()
                    model(torch.tensor([float("nan") if step > 2 else 1.0])).backward()
                optimizer.step(closure)
                checkpoints.snapshot(step)
    """)
    assert "the updates of 10 steps have been skipped already" in work.launch("train.py").expect(1)
    assert saved_steps(work) == [12]
    assert work.warm_starts().count(False) == 1


def test_masks_best_values_and_a_scalers_skipped_step_are_healthy(tmp_path):
    model = torch.nn.Linear(2, 2)
    model.register_buffer("mask", torch.full((2,), -INF))
    model.transitions = torch.nn.Parameter(torch.tensor([0, -INF]))
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu")
    state = {"model": model, "optimizer": optimizer, "best": {"loss": torch.tensor(INF)}}
    with Checkpointer(tmp_path / "ckpt", state, nonfinite="stop") as checkpoints:
        for step, value in enumerate([1, INF, 1], 1):
            optimizer.zero_grad()
            scaler.scale(model(torch.full((2,), float(value))).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            checkpoints.save(step)
        assert checkpoints.restore() == 3
        model.transitions.data[0] = NAN
        with pytest.raises(NonFiniteError, match=r"model.transitions is not finite after step 4"):
            checkpoints.save(4)
    assert [each.nonfinite for each in list_checkpoints(tmp_path / "ckpt")] == [None] * 3


def test_a_checkpoint_that_does_not_say_so_is_checked_and_can_be_chosen_by_hand(tmp_path):
    model = torch.nn.Linear(1, 1)
    with Checkpointer(tmp_path / "ckpt", {"model": model}) as checkpoints:
        model.bias.data.fill_(INF)
        checkpoints.save(1)
        checkpoints.wait()
        manifest = tmp_path / "ckpt/step-000001/resil.json"
        fields = json.loads(manifest.read_text())
        assert fields.pop("nonfinite") == "model.bias"
        del fields["check"]
        manifest.write_text(json.dumps(fields))  # as the first release wrote it
        with pytest.raises(CheckpointError, match=r"of step 1: model.bias is not finite"):
            checkpoints.restore()
        assert checkpoints.restore(step=1) == 1
    with pytest.raises(UsageError, match="nonfinite must be"):
        Checkpointer(tmp_path, {"model": model}, nonfinite="skip")


def test_a_gpus_answer_is_not_waited_for(monkeypatch):
    """A stand-in for a GPU: its total is read only once its event says that it has arrived."""

    class Event:
        has_arrived = False

        def query(self):
            return self.has_arrived

    class Total:
        is_cuda = True

        def to(self, device, **options):
            assert device == "cuda" or options["non_blocking"]
            return self if device == "cuda" else NAN

    watch, event = FiniteWatch(), Event()
    watch.act_by("stop")
    watch.mark(40)
    optimizer = torch.optim.SGD([torch.tensor([NAN], requires_grad=True)])
    monkeypatch.setattr("resil.core.hooks.finite.mark_stream", lambda: event)
    with monkeypatch.context() as on_gpu:
        on_gpu.setattr("resil.core.hooks.finite._total", lambda tensors: Total())
        watch.after_step(optimizer)
        watch.after_step(optimizer)
    event.has_arrived = True
    with pytest.raises(NonFiniteError, match="after step 41"):
        watch.after_step(optimizer)
