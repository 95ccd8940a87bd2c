"""What a framework keeps beside the weights is, after any resume, that of an unbroken run."""

import json

import pytest

from harness import BIN

COMMON = """
    import json, torch
    options = json.loads(os.environ["OPTIONS"])
    ranks = int(os.environ["WORLD_SIZE"])
    def strike(place):
        for fault in os.environ["FAULTS"].split():
            kind, at = fault.split("@")
            if at == place and rank() == ranks - 1 and not os.path.exists(fault):
                mark(fault)
                os.kill(os.getpid(), signal.SIGKILL if kind == "kill" else signal.SIGTERM)
    def record(name, value):
        with open(f"{os.environ['OUT']}-{rank()}.jsonl", "a") as file:
            print(json.dumps([name, value], sort_keys=True), file=file)
"""
LIGHTNING = """
    import lightning, torchmetrics
    from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
    from torchmetrics.classification import BinaryAUROC, BinaryPrecision, BinaryRecall
    def numbers(metrics):
        return {name: float(value) for name, value in metrics.items()}
    def record_metrics(name, trainer):
        kinds = trainer.callback_metrics, trainer.logged_metrics, trainer.progress_bar_metrics
        record(name, list(map(numbers, kinds)))
    class Model(lightning.LightningModule):
        def __init__(self, fold):
            super().__init__()
            self.fold, self.table = fold, torch.nn.Embedding(24 * ranks, 1)
            self.area, self.mean = BinaryAUROC(), torchmetrics.MeanMetric()
            self.kept = torchmetrics.MetricCollection([BinaryPrecision(), BinaryRecall()])
            self.seen, self.best = torchmetrics.SumMetric(), torchmetrics.MaxMetric()
        def on_train_start(self):
            self.best.reset()
        def on_train_epoch_start(self):
            self.kept.reset()
        def training_step(self, rows):
            strike(f"{self.fold}.{self.global_step}")
            record(f"rows {self.fold}.{self.global_step}", rows.tolist())
            guess = self.table(rows)[:, 0].sigmoid()
            loss = (guess - rows % 2).square().mean()
            self.area.update(guess.detach(), rows % 2)
            self.kept.update(guess.detach(), rows % 2)
            self.log("loss", loss, on_epoch=True, prog_bar=options.get("bar", True), sync_dist=True)
            self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx="max")
            self.log("area", self.area, on_step=False, on_epoch=True)
            return loss
        def validation_step(self, rows, index):
            self.mean.update(self.table(rows))
            self.seen.update(len(rows))
            self.log("val", self.mean, prog_bar=True)
            strike(f"{self.fold}.{self.global_step}v{index}")
        def on_validation_epoch_end(self):
            self.best.update(-self.global_step)
            self.log_dict({"best": self.best.compute(), "seen": self.seen.compute()})
        def on_train_epoch_end(self):
            self.log_dict(self.kept.compute())
            record_metrics(f"epoch {self.fold}.{self.current_epoch}", self.trainer)
        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            steps = options.get("steps") or self.trainer.estimated_stepping_batches
            cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps)
            return [optimizer], [{"scheduler": cycle, "interval": "step"}]
    class Planner(lightning.Callback):
        def setup(self, trainer, module, stage):
            if options.get("plans_in_setup"):
                assert trainer.estimated_stepping_batches == 18
    torch.manual_seed(0)
    for fold in range(2):
        saver = ModelCheckpoint(f"{os.environ['OUT']}/{fold}", **options.get("saver", {}))
        stoppers = [EarlyStopping("best", patience=1, mode="max")] * options.get("stops", 0)
        trainer = lightning.Trainer(
            accelerator="cpu", devices=ranks, logger=False, callbacks=[Planner(), *stoppers, saver],
            enable_progress_bar=False, enable_model_summary=False,
            **options.get("trainer", {"max_epochs": 3}),
        )
        model, rows = Model(fold), range(24 * ranks)
        loader = torch.utils.data.DataLoader(rows, 4, shuffle=True, **options.get("loader", {}))
        trainer.fit(model, loader, torch.utils.data.DataLoader(rows, 8))
        record_metrics(f"fold {fold}", trainer)
        record(f"end {fold}", [Path(saver.best_model_path).name, model.table.weight.tolist()])
"""
TRANSFORMERS = """
    from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(24 * ranks, 1)
        def forward(self, rows, labels):
            if self.training:
                self.rows += rows.tolist()
            loss = self.table(rows).square().mean()
            return {"loss": loss if self.training else -loss}  # So it only ever gets worse.
    class Faults(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            model.rows = []
            strike(f"{fold}.{state.global_step}")
        def on_optimizer_step(self, args, state, control, **kwargs):
            record(f"rows {fold}.{state.global_step}", model.rows)
    def without_times(entry):
        return {k: v for k, v in entry.items() if not k.endswith(("runtime", "second"))}
    data = [{"rows": row, "labels": 0} for row in range(24 * ranks)]
    for fold in range(2):
        torch.manual_seed(fold)
        model = Model()
        settings = dict(
            num_train_epochs=3, per_device_train_batch_size=4, logging_steps=4, save_steps=5,
            learning_rate=0.1, use_cpu=True, disable_tqdm=True, report_to=[],
        )
        args = TrainingArguments(os.environ["OUT"], **settings | options)
        stoppers = [EarlyStoppingCallback(3)] if args.load_best_model_at_end else []
        trainer = Trainer(
            model, args, train_dataset=data, eval_dataset=data, callbacks=[Faults(), *stoppers]
        )
        result = trainer.train()
        record(f"result {fold}", [*result[:2], without_times(result.metrics)])
        record(f"history {fold}", list(map(without_times, trainer.state.log_history)))
        record(f"end {fold}", model.table.weight.tolist())
"""


def launch(work, *flags, out, options, ranks=1, faults=""):
    env = {"OPTIONS": json.dumps(options), "FAULTS": faults, "OUT": out, "OMP_NUM_THREADS": "1"}
    command = BIN / "resil", "launch", f"--nproc-per-node={ranks}", *flags, "train.py"
    return work.start(*command, env=env)


def records(work, out):
    """A line that a resume repeats counts once, if it is the same."""
    return {
        file.name.removeprefix(out): sorted(set(file.read_text().splitlines()))
        for file in work.path.glob(f"{out}-*.jsonl")
    }


def check(work, script, faults, *flags, options, ranks=1):
    work.script(COMMON + script)
    launch(work, out="plain", options=options, ranks=ranks).expect(0)
    flags = "--auto-resume", "--max-restarts=9", *flags
    for status in [75] * faults.count("notice") + [0]:
        job = launch(work, *flags, out="broken", options=options, ranks=ranks, faults=faults)
        job.expect(status)
    assert all((work / fault).exists() for fault in faults.split())
    assert records(work, "broken") == records(work, "plain")


SNAPSHOTS, NO_SNAPSHOTS = "--overhead=1", "--overhead=0"
TWO_RANKS = pytest.param(2, marks=pytest.mark.thorough)


@pytest.mark.parametrize("ranks", [1, TWO_RANKS])
def test_lightnings_metrics_after_snapshots_and_notices(work, ranks):
    faults = "kill@0.3 notice@0.8 notice@0.12v0 kill@0.12 kill@1.7"
    check(work, LIGHTNING, faults, SNAPSHOTS, options={}, ranks=ranks)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "options",
    [
        {"saver": {"monitor": "loss_epoch"}},
        {"saver": {"every_n_train_steps": 2}, "trainer": {"max_steps": 16}},
        {"saver": {"monitor": "val"}, "trainer": {"max_steps": 16, "val_check_interval": 2}},
        {"loader": {"num_workers": 1, "persistent_workers": True}},
        {"saver": {"every_n_train_steps": 2}, "plans_in_setup": True},
        {"steps": 18, "trainer": {"max_steps": 16}},
        {"steps": 18, "stops": 1},
    ],
    ids=["at-epochs-end", "in-a-batch", "in-a-validation", "workers", "early", "late", "stops"],
)
def test_lightnings_metrics_after_a_model_checkpoint(work, options):
    check(work, LIGHTNING, "kill@0.9 kill@1.11", NO_SNAPSHOTS, options=options)


@pytest.mark.thorough
def test_a_call_of_log_may_be_edited(work):
    work.script(COMMON + LIGHTNING)
    launch(work, "--auto-resume", out="out", options={}, faults="notice@0.2").expect(75)
    job = launch(work, "--auto-resume", "--resume-anyway", out="out", options={"bar": False})
    assert "loss is logged with other arguments" in job.expect(0)


EARLY_STOP = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2}
EARLY_STOP |= {"load_best_model_at_end": True}


@pytest.mark.parametrize("ranks", [1, TWO_RANKS])
def test_the_trainers_losses_after_snapshots_and_notices(work, ranks):
    faults = "kill@0.3 kill@0.8 notice@0.13 kill@1.7"
    check(work, TRANSFORMERS, faults, SNAPSHOTS, options={}, ranks=ranks)


@pytest.mark.thorough
@pytest.mark.parametrize("flag", [SNAPSHOTS, NO_SNAPSHOTS])
@pytest.mark.parametrize(
    "options",
    [
        EARLY_STOP,
        {"eval_strategy": "epoch", "logging_strategy": "epoch", "save_steps": 3, "max_steps": 16},
        {"eval_strategy": "epoch", "save_strategy": "epoch", "eval_on_start": True},
    ],
    ids=["early-stop", "between-epochs", "at-epochs-end"],
)
def test_the_trainers_callbacks_and_evaluations(work, options, flag):
    check(work, TRANSFORMERS, "kill@0.7 kill@1.5", flag, options=options)


@pytest.mark.thorough
def test_the_trainers_losses_after_a_notice_with_a_store(work, bucket):
    flag = f"--checkpoint-dir={bucket.url}/run"
    check(work, TRANSFORMERS, "notice@0.7 notice@1.5", flag, options={"max_steps": 16})


@pytest.mark.thorough
@pytest.mark.parametrize(("fault", "status"), [("notice@0.7", 75), ("kill@0.8", 137)])
def test_half_the_batch_and_twice_the_accumulation(work, fault, status):
    work.script(COMMON + TRANSFORMERS)
    flags = "--auto-resume", "--max-restarts=0", "--resume-anyway", SNAPSHOTS
    launch(work, *flags, out="out", options={}, faults=fault).expect(status)
    halved = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    assert "resuming after step 8" in launch(work, *flags, out="out", options=halved).expect(0)
    steps = dict(map(json.loads, records(work, "out")["-0.jsonl"]))
    for first in (0, 6, 12):
        rows = [row for step in range(first, first + 6) for row in steps[f"rows 0.{step}"]]
        assert sorted(rows) == list(range(24))


@pytest.mark.thorough
@pytest.mark.parametrize("size", [2, 8])
def test_another_batch_size_goes_on_with_the_samples_that_are_left(work, size):
    work.script(COMMON + TRANSFORMERS)
    flags, options = ("--auto-resume", "--resume-anyway"), {"num_train_epochs": 6}
    launch(work, *flags, out="out", options=options, faults="notice@0.9").expect(75)
    launch(work, *flags, out="out", options=options | {"per_device_train_batch_size": size}).expect(
        0
    )
    steps = dict(map(json.loads, records(work, "out")["-0.jsonl"]))
    rows = [row for step in range(17) for row in steps[f"rows 0.{step}"]]
    assert sorted(rows[24:48]) == list(range(24))
    assert len(set(rows[48:72])) == len(rows[48:72]) > 0


@pytest.mark.thorough
@pytest.mark.parametrize(("before", "after"), [(1, 2), (2, 1)])
def test_so_does_another_number_of_ranks(work, before, after):
    work.script(COMMON + TRANSFORMERS.replace("24 * ranks", "48"))
    flags, options = ("--auto-resume", "--resume-anyway"), {"num_train_epochs": 6}
    stopped = launch(work, *flags, out="out", options=options, ranks=before, faults="notice@0.13")
    stopped.expect(75)
    output = launch(work, *flags, out="out", options=options, ranks=after).expect(0)
    assert "resuming after step 14" in output
    ranks = [dict(map(json.loads, lines)) for lines in records(work, "out").values()]
    rows = [row for step in range(24) for rank in ranks for row in rank.get(f"rows 0.{step}", ())]
    for first in (0, 48):
        assert sorted(rows[first : first + 48]) == list(range(48))
    assert len(set(rows[96:144])) == len(rows[96:144])
