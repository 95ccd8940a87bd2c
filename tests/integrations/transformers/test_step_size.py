"""A `train` that goes on with another batch size, accumulation or number of ranks."""

import json

import pytest

pytestmark = pytest.mark.thorough

SAMPLES = 50
SCRIPT = f"""
    import json, torch
    from transformers import Trainer, TrainerCallback, TrainingArguments
    from resil.signals.transformers import PreemptionCallback, last_checkpoint
    options = json.loads(os.environ["OPTIONS"])
    stop, is_stream = options.pop("stop", None), options.pop("is_stream", False)
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.rows = torch.nn.Embedding({SAMPLES}, 1), []
        def forward(self, input_ids):
            self.rows += input_ids.flatten().tolist()
            return {{"loss": self.table(input_ids).square().mean()}}
    class Recorder(TrainerCallback):
        def on_epoch_begin(self, args, state, control, **kwargs):
            print("begin", file=open("epochs.txt", "a"), flush=True)
        def on_epoch_end(self, args, state, control, **kwargs):
            print("end", file=open("epochs.txt", "a"), flush=True)
        def on_optimizer_step(self, args, state, control, optimizer, **kwargs):
            line = [state.global_step, optimizer.param_groups[0]["lr"], model.rows]
            with open("steps.jsonl", "a") as file:
                file.write(json.dumps(line) + "\\n")
            model.rows = []
            if state.global_step + 1 == stop:
                signal.raise_signal(signal.SIGTERM)
    model, data = Model(), [{{"input_ids": [row]}} for row in range({SAMPLES})]
    if is_stream:
        import datasets
        data = datasets.Dataset.from_list(data).to_iterable_dataset().shuffle(1, buffer_size=8)
    settings = dict(num_train_epochs=3, learning_rate=1.0, use_cpu=True, report_to=[])
    args = TrainingArguments("out", disable_tqdm=True, **settings | options)
    callbacks = [Recorder(), PreemptionCallback()]
    trainer = Trainer(model, args, train_dataset=data, callbacks=callbacks)
    trainer.train(resume_from_checkpoint=last_checkpoint("out"))
"""


def start(work, *flags, size, accumulation=1, ranks=1, **options):
    options |= {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
    env = {"OPTIONS": json.dumps(options)}
    return work.launch(f"--nproc-per-node={ranks}", *flags, "train.py", env=env)


def steps_of(work):
    """Return the rate and all ranks' rows of each step."""
    steps = {}
    for step, rate, rows in map(json.loads, (work / "steps.jsonl").read_text().splitlines()):
        steps.setdefault(step, (rate, []))[1].extend(rows)
    assert sorted(steps) == list(range(len(steps)))
    return [steps[step] for step in sorted(steps)]


def count_whole_epochs(work):
    """Only an epoch's last step may repeat a sample, since accelerate fills that one up."""
    epochs, seen = 0, []
    for _, rows in steps_of(work):
        seen += rows
        if len(set(seen)) == SAMPLES:
            epochs, seen = epochs + 1, []
        assert len(set(seen)) == len(seen)
    return epochs + len(seen) / SAMPLES


@pytest.mark.parametrize(
    "starts",
    [
        # The Trainer alone would take step 20 for the end. The next stop is in the same epoch.
        [{"size": 3, "stop": 20}, {"size": 8, "stop": 22}, {"size": 8}],
        [
            {"size": 7, "stop": 1},
            {"size": 2, "ranks": 2, "accumulation": 2, "stop": 3},
            {"size": 4},
        ],
        [{"size": 4, "stop": 31}, {"size": 4, "accumulation": 3, "stop": 32}, {"size": 9}],
    ],
    ids=["size", "ranks", "accumulation"],
)
def test_each_sample_comes_once_in_each_epoch_and_the_schedule_spans_them(work, starts):
    work.script(SCRIPT)
    for options in starts:
        start(work, **options).expect(75 if "stop" in options else 0)
    assert count_whole_epochs(work) == 3
    rates = [rate for rate, _ in steps_of(work)]
    assert rates[-1] == pytest.approx(rates[-2] / 2)  # The linear decay ends with the last step.
    assert min(rates) > 0
    assert (work / f"out/checkpoint-{len(rates)}").exists()


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_run_of_so_many_steps_makes_them_all(work, is_stream):
    work.script(SCRIPT)
    options = {"max_steps": 16, "is_stream": is_stream}
    start(work, size=11, stop=8, **options).expect(75)
    start(work, size=3, **options).expect(0)
    assert len(steps_of(work)) == 16
    assert count_whole_epochs(work) > 2


def test_a_warm_up_does_not_come_again_even_after_another_crash(work):
    work.script(SCRIPT)
    flags, options = ("--auto-resume", "--resume-anyway"), {"warmup_steps": 20}
    start(work, *flags, size=2, stop=30, **options).expect(75)
    output = start(work, *flags, size=10, stop=33, **options).expect(75)
    output += start(work, "--auto-resume", size=10, stop=33, **options).expect(0)
    assert "cannot save" not in output
    assert count_whole_epochs(work) == 3
    rates = [rate for rate, _ in steps_of(work)]
    assert rates[30:] == pytest.approx([left / 55 for left in range(45, 0, -5)])


def test_a_run_that_skips_no_data_still_comes_to_its_last_epoch(work):
    work.script(SCRIPT)
    start(work, size=2, stop=30, ignore_data_skip=True).expect(75)
    start(work, size=10, ignore_data_skip=True).expect(0)
    assert sum(len(rows) for _, rows in steps_of(work)) == 3 * SAMPLES


def test_a_callback_hears_of_each_epochs_end_once_and_before_the_next_begins(work):
    work.script(SCRIPT)
    start(work, size=10, stop=10).expect(75)
    start(work, size=5).expect(0)
    assert (work / "epochs.txt").read_text().split() == ["begin", "end"] * 3


def test_an_order_that_depends_on_the_batches_is_refused(work):
    work.script(SCRIPT)
    options = {"train_sampling_strategy": "group_by_length"}
    start(work, size=4, stop=3, **options).expect(75)
    output = start(work, size=3, **options).expect(2)
    assert "End this epoch with the batch size" in output
    assert len(steps_of(work)) == 3
    start(work, "--resume-anyway", size=3, **options).expect(0)
