"""The transformers callback, with a real Trainer and a tiny model."""

import os
import shutil
from importlib.metadata import version

import pytest
from safetensors.torch import load_file

from resil.core.metrics import read_metrics
from resil.integrations.transformers._checkpoints import last_checkpoint

TRAIN = """
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer
    from transformers import TrainerCallback, TrainingArguments
    from resil.signals.transformers import PreemptionCallback, last_checkpoint
    class Notice(TrainerCallback):
        def __init__(self, hook, step):
            def send(args, state, control, **kwargs):
                if state.global_step == step and rank() == args.world_size - 1:
                    signal.raise_signal(signal.SIGTERM)
            setattr(self, hook, send)
    def train(folder, *callbacks):
        torch.manual_seed(0)
        sizes = dict(n_layer=1, n_head=1, n_embd=8, vocab_size=16, n_positions=4)
        model = GPT2LMHeadModel(GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))
        data = [{"input_ids": row, "labels": row} for row in torch.randint(16, (40, 4))]
        args = TrainingArguments(
            folder, max_steps=9, per_device_train_batch_size=2, gradient_accumulation_steps=2,
            save_steps=100, eval_strategy="steps", eval_steps=3, use_cpu=True, disable_tqdm=True,
            report_to=[], save_only_model=not os.path.exists("out"), learning_rate=0.01,
        )
        callbacks = [PreemptionCallback(), *callbacks]
        trainer = Trainer(model, args, train_dataset=data, eval_dataset=data, callbacks=callbacks)
        trainer.train(resume_from_checkpoint=last_checkpoint(folder))
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    if not os.path.exists("out"):
        train("unbroken")
        train("out", Notice("on_substep_end", 2))
    elif len(sys.argv) > 1:
        train("out", Notice("on_prediction_step", 6))
    else:
        train("out", Notice("on_prediction_step", 9))  # the last evaluation runs to its end
"""


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.thorough
def test_stops_in_a_step_and_in_an_evaluation_and_ends_with_the_same_weights(work, ranks):
    if ranks > 1 and version("transformers").startswith("5.0."):
        pytest.skip("this Trainer cannot load its own optimizer on several ranks with no GPU")
    work.script(TRAIN)

    def start(*args):
        alone = ranks == 1
        env = {"RESIL_RUN_DIR": "run"}
        return work.python(*args, env=env) if alone else work.launch("--nproc-per-node=2", *args)

    start("train.py").expect(75)
    assert last_checkpoint(work / "out").endswith(("checkpoint-3", "checkpoint-4"))
    start("train.py", "again").expect(75)
    assert last_checkpoint(work / "out").endswith("checkpoint-6")
    start("train.py").expect(0)
    assert [point.step for point in read_metrics([work / "run"])["eval_loss"]] == [3, 6, 9]
    assert work.events("trainer_saved")[-1]["path"] == str(work / "out/checkpoint-9")
    unbroken, resumed = (
        load_file(work / run / "checkpoint-9/model.safetensors") for run in ("unbroken", "out")
    )
    assert all(weight.equal(resumed[name]) for name, weight in unbroken.items())

    newest, whole = work / "out/checkpoint-10", work / "out/checkpoint-9"
    needed = [file.name for file in whole.iterdir() if file.suffix in (".safetensors", ".pth")]
    for name in [*needed, "optimizer.pt", "trainer_state.json"]:
        for damage in (os.unlink, lambda file: os.truncate(file, file.stat().st_size // 2)):
            shutil.copytree(whole, newest, dirs_exist_ok=True)
            assert last_checkpoint(work / "out") == str(newest)
            damage(newest / name)
            assert last_checkpoint(work / "out") == str(whole), name


def test_no_checkpoint(tmp_path):
    (tmp_path / "checkpoint-5").mkdir()
    assert last_checkpoint(tmp_path) is None
    assert last_checkpoint(tmp_path / "missing") is None
