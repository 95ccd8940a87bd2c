"""Under a Trainer, what the script keeps in its own objects comes back too."""

import os
import re
import shutil
import tempfile

import pytest

from harness import BIN

pytestmark = pytest.mark.thorough

HEAD = """
import copy, random, torch
def strike(place):
    for fault in Path("faults").read_text().split():
        kind, at = fault.split("@")
        if at == place and rank() == 0 and not os.path.exists(fault):
            mark(fault)
            os.kill(os.getpid(), signal.SIGKILL if kind == "kill" else signal.SIGTERM)
def report(*things):
    print(f"RESULT {rank()} {things}\\n", end="")
"""
LIGHTNING = """
import lightning, torchmetrics
from lightning.pytorch.callbacks import Callback, ModelCheckpoint
calls = []
class Data(lightning.LightningDataModule):
    def setup(self, stage):
        self.rows, self.noise = torch.randn(24, 2), 1.0
    def train_dataloader(self):
        return torch.utils.data.DataLoader(self.rows, 4, shuffle=True)
    def val_dataloader(self):
        return torch.utils.data.DataLoader(self.rows[:12], 2)
class Counting(Callback):
    epochs = 0
    def __init__(self):
        self.mean = torchmetrics.MeanMetric(sync_on_compute=False)
    def on_train_start(self, trainer, module):
        self.average = copy.deepcopy(module.line)
    def on_train_epoch_start(self, trainer, module):
        self.epochs += 1
        trainer.datamodule.noise *= 0.9
        trainer.gradient_clip_val = 1 / self.epochs
    def on_train_batch_end(self, trainer, module, *_):
        self.average.weight.data.lerp_(module.line.weight.data, 0.1)
        self.mean.update(module.beta)
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.line, self.beta, self.outputs, self.scores = torch.nn.Linear(2, 1), 1.0, [], []
        self.dice = random.Random(rank())
    def on_train_epoch_start(self):
        self.beta += 1
    def training_step(self, rows):
        strike(str(self.global_step))
        calls.append(self.dice.random())
        target = self.beta * calls[-1] * self.trainer.datamodule.noise
        return (self.line(rows) - target).square().mean()
    def on_train_batch_end(self, *_):
        self.beta *= 0.9
    def validation_step(self, rows, index):
        self.outputs.append(self.line(rows).sum())
        strike(f"{self.global_step}v{index}")
    def on_validation_epoch_end(self):
        self.scores.append(sum(self.outputs).item())
        self.outputs.clear()
    def on_train_end(self):
        self.beta = -self.beta
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)
lightning.seed_everything(0, verbose=False)
model, counting = Model(), Counting()
lightning.Trainer(
    max_epochs=3, logger=False, enable_progress_bar=False, enable_model_summary=False,
    devices=int(os.environ["WORLD_SIZE"]),
    callbacks=[counting, ModelCheckpoint(every_n_train_steps=2)],
).fit(model, Data())
strike("after")
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(8):
    optimizer.zero_grad()
    model.line(torch.randn(2)).sum().backward()
    optimizer.step()
    strike(f"plain{step}")
report(model.line.weight.tolist(), model.beta, model.scores, sum(calls), counting.epochs)
report(counting.average.weight.tolist(), counting.mean.compute().item())
"""
REPLAY_BUFFER = """
import collections, lightning
class Buffer:
    def __init__(self):
        self.rows = collections.deque(torch.randn(12, 2), maxlen=12)
class Stream(torch.utils.data.IterableDataset):
    def __init__(self, buffer):
        self.buffer = buffer
    def __iter__(self):
        yield from random.sample(list(self.buffer.rows), 12)
class Agent(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.line, self.buffer = torch.nn.Linear(2, 2), Buffer()
    def train_dataloader(self):
        return torch.utils.data.DataLoader(Stream(self.buffer), 2)
    def training_step(self, rows):
        strike(str(self.global_step))
        self.buffer.rows.append(self.line(rows[0]).detach())
        return self.line(rows).square().mean()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)
lightning.seed_everything(0, verbose=False)
agent = Agent()
lightning.Trainer(
    max_epochs=4, logger=False, enable_progress_bar=False, enable_checkpointing=False,
    devices=int(os.environ["WORLD_SIZE"]),
).fit(agent)
report(agent.line.weight.tolist())
"""
TRANSFORMERS = """
import transformers
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.line, self.beta = torch.nn.Linear(2, 1), 1.0
    def forward(self, x, labels):
        return {"loss": (self.line(x)[:, 0] - labels * self.beta).square().mean()}
class Annealing(transformers.TrainerCallback):
    epochs = predictions = 0
    def on_epoch_begin(self, args, state, control, model, **_):
        self.epochs += 1
        model.beta += 1
    def on_step_end(self, args, state, control, model, **_):
        model.beta *= 0.9
        strike(str(state.global_step))
    def on_epoch_end(self, args, state, control, model, **_):
        model.beta /= 2
        args.max_grad_norm /= 3
    def on_prediction_step(self, args, state, control, **_):
        self.predictions += 1
        strike(f"{state.global_step}v{self.predictions % 3}")
class Reusing(transformers.Trainer):
    buffered, uses = None, 0
    def compute_loss(self, model, inputs, *args, **kwargs):
        if model.training:
            self.buffered = inputs if self.uses % 4 == 0 else self.buffered
            inputs, self.uses = self.buffered, self.uses + 1
        return super().compute_loss(model, inputs, *args, **kwargs)
transformers.set_seed(0)
rows = [{"x": torch.randn(2), "labels": torch.rand(())} for _ in range(24)]
model, annealing = Model(), Annealing()
arguments = transformers.TrainingArguments(
    "out", per_device_train_batch_size=4, per_device_eval_batch_size=8, num_train_epochs=3,
    learning_rate=0.1, eval_strategy="epoch", save_steps=5, use_cpu=True, disable_tqdm=True,
)
Reusing(model, arguments, train_dataset=rows, eval_dataset=rows, callbacks=[annealing]).train()
strike("after")
report(model.line.weight.tolist(), model.beta, annealing.epochs, annealing.predictions)
"""
A_NEW_FOLDER = TRANSFORMERS.replace('"out"', 'f"out/{os.getpid()}"')
# The Trainer cannot tell the epoch from the step, with no length or with epochs that are cut short.
STREAM = """class Stream(torch.utils.data.IterableDataset):
    def set_epoch(self, epoch):
        self.epoch = epoch
    def __iter__(self):
        return iter(random.Random(self.epoch).sample(rows, 24))
sets = dict(train_dataset=Stream(), eval_dataset=rows)
trainer = Reusing(model, arguments, callbacks=[annealing], **sets)
trainer.train()
logs = trainer.state.log_history
history = [(log.get("grad_norm"), log.get("learning_rate")) for log in logs], trainer.state.epoch"""
NO_LENGTH = re.sub(r"Reusing\(model.*", STREAM, TRANSFORMERS + "report(history)").replace(
    "num_train_epochs=3", "max_steps=26, logging_strategy='epoch'"
)
SHORT_LAST_STEP = NO_LENGTH.replace("max_steps=26", "max_steps=10, gradient_accumulation_steps=4")
SHORT_EPOCHS = TRANSFORMERS.replace(
    "model.beta *= 0.9", "control.should_epoch_stop = state.global_step % 4 == 0"
).replace("num_train_epochs=3", "num_train_epochs=5")
# These hooks run again in a resume, and these checkpoints lack weights that have changed.
REPEATED_HOOKS = """
import lightning
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.strict_loading = False
        self.register_buffer("places", torch.arange(2).expand(2, 2))
        self.norm, self.line = torch.nn.BatchNorm1d(2).requires_grad_(False), torch.nn.Linear(2, 1)
        self.target, self.first = (torch.nn.Linear(2, 1).requires_grad_(False) for _ in range(2))
    def on_fit_start(self):
        self.line.bias.data.zero_()
        self.anchor, self.size = self.line.weight.detach().clone(), self.line.weight.norm().item()
    def on_train_start(self):
        self.first.load_state_dict(self.line.state_dict())
    def on_train_epoch_start(self):
        self.target.load_state_dict(self.line.state_dict())
        self.optimizers().param_groups[0]["lr"] *= 0.9
        for state in self.optimizers().state.values():
            state["exp_avg"].zero_()
    def on_save_checkpoint(self, checkpoint):
        del checkpoint["state_dict"]["places"]
        weights = checkpoint["state_dict"].items()
        checkpoint["state_dict"] = {name: one.half() for name, one in weights if "norm" not in name}
    def training_step(self, rows):
        strike(str(self.global_step))
        rows = self.norm(rows * (1 + rank())) + self.norm.running_mean + self.anchor * self.size
        return (self.line(rows) - self.target(rows) - self.first(rows)).square().mean()
    def configure_optimizers(self):
        return torch.optim.Adam(self.line.parameters(), 0.1)
class Halving(lightning.Callback):
    def on_train_start(self, trainer, module):
        trainer.optimizers[0].param_groups[0]["lr"] /= 2
lightning.seed_everything(0, verbose=False)
model = Model()
lightning.Trainer(
    max_epochs=3, logger=False, enable_progress_bar=False, enable_checkpointing=False,
    devices=int(os.environ["WORLD_SIZE"]), callbacks=[Halving()],
    strategy=lightning.pytorch.strategies.DDPStrategy(broadcast_buffers=False),
).fit(model, torch.utils.data.DataLoader(torch.randn(24, 2), 4))
report(model.line.weight.tolist())
"""
NEW_OPTIMIZER = REPEATED_HOOKS.replace(
    'self.optimizers().param_groups[0]["lr"] *= 0.9',
    "self.current_epoch == 1 and self.trainer.strategy.setup_optimizers(self.trainer)",
)
NEW_GROUP = REPEATED_HOOKS.replace(
    'self.optimizers().param_groups[0]["lr"] *= 0.9',
    """if self.current_epoch == 1:
            self.optimizers().optimizer.add_param_group({"params": self.norm.parameters()})""",
)
# It validates on its training loader, and every other time while gradients are being accumulated.
ACCUMULATING = """
import lightning
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.line = torch.nn.Linear(2, 1)
    def training_step(self, rows):
        strike(str(self.global_step))
        return self.line(rows).square().mean()
    def validation_step(self, rows):
        pass
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)
lightning.seed_everything(0, verbose=False)
model, rows = Model(), torch.utils.data.DataLoader(torch.randn(24, 2), 1, shuffle=True)
saver = lightning.pytorch.callbacks.ModelCheckpoint(save_top_k=-1, save_on_train_epoch_end=False)
lightning.Trainer(
    max_epochs=1, logger=False, enable_progress_bar=False, callbacks=[saver], limit_val_batches=1,
    accumulate_grad_batches=2, val_check_interval=3,
).fit(model, rows, rows)
report(model.line.weight.tolist())
"""
TUNED = ACCUMULATING.replace(
    "callbacks=[saver]", "callbacks=[Finder(num_training_steps=2)]"
).replace(
    "class Model(lightning.LightningModule):",
    "from lightning.pytorch.callbacks import LearningRateFinder as Finder\n"
    "class Model(lightning.LightningModule):\n    lr = 0.1",
)
WARMED_UP = ACCUMULATING.replace(
    "        return torch.optim.Adam(self.parameters(), 0.1)",
    """        class WarmUp(torch.optim.lr_scheduler.ExponentialLR):
            def step(self):
                super().step() if self.last_epoch < 2 else self.after.step()
        optimizer = torch.optim.Adam(self.parameters(), 0.1)
        warm_up = WarmUp(optimizer, 1.1)
        warm_up.after = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)
        return [optimizer], [{"scheduler": warm_up, "interval": "step"}]""",
)
WITH_PICKLES = WARMED_UP.replace(
    ".fit(model, rows, rows)", ".fit(model, rows, rows, weights_only=False)"
)
# Lightning takes a batch ahead from this loader, which cannot go back to it.
STATEFUL_STREAM = (
    ACCUMULATING.replace("pass\n", "strike(f'v{self.global_step}')\n")
    .replace("accumulate_grad_batches=2, ", "")
    .replace("limit_val_batches=1", "limit_val_batches=3")
    .replace(".fit(model, rows, rows)", ".fit(model, StatefulDataLoader(Stream()), rows)")
    .replace(
        "class Model(",
        """from torchdata.stateful_dataloader import StatefulDataLoader
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(torch.arange(24.0).view(12, 2))
class Model(""",
    )
)
SPARSE = ACCUMULATING.replace(
    "super().__init__()",
    'super().__init__(), self.register_buffer("edges", torch.eye(2).to_sparse())',
)
OWN_SAVE = """
import safetensors.torch, shutil, transformers
shutil.rmtree("out", ignore_errors=True)
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)
    def forward(self, x, labels):
        return {"loss": (self.head(self.encoder(x))[:, 0] - labels).square().mean()}
class Starting(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, model, optimizer, **_):
        model.head.bias.data.zero_()
        optimizer.param_groups[0]["eps"] *= 1e6
        self.size = model.head.weight.norm().item()
    def on_optimizer_step(self, args, state, control, model, **_):
        model.head.bias.data += self.size / 100
    def on_step_end(self, args, state, control, **_):
        strike(str(state.global_step))
class EncoderOnly(transformers.Trainer):
    def _save(self, output_dir, state_dict=None):
        os.makedirs(output_dir, exist_ok=True)
        weights = self.model.encoder.state_dict() | self.model.head.state_dict(prefix="head.")
        safetensors.torch.save_file(weights, f"{output_dir}/model.safetensors")
transformers.set_seed(0)
rows, model = [{"x": torch.randn(2), "labels": torch.rand(())} for _ in range(24)], Model()
arguments = transformers.TrainingArguments(
    "out", per_device_train_batch_size=4, num_train_epochs=3, learning_rate=0.1, save_steps=5,
    use_cpu=True, disable_tqdm=True,
)
EncoderOnly(model, arguments, train_dataset=rows, callbacks=[Starting()]).train()
report(model.encoder.weight.tolist())
"""
# It refuses a folder with files but no checkpoint. The Trainer misreads its copy of the adapter.
ADAPTER = """
import peft, transformers
assert not any(Path("out").glob("*")) or any(Path("out").glob("checkpoint-*"))
class Copying(transformers.TrainerCallback):
    def on_save(self, args, state, control, model, **_):
        model.save_pretrained(f"out/checkpoint-{state.global_step}/adapter_model")
    def on_step_end(self, args, state, control, **_):
        strike(str(state.global_step))
class Distilling(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        outputs = model(**inputs, output_hidden_states=True)  # This adds hooks at its first call.
        return outputs.loss + outputs.hidden_states[1].square().mean()
transformers.set_seed(0)
sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=6, **sizes))
model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(6, (24, 4))]
arguments = transformers.TrainingArguments(
    "out", per_device_train_batch_size=4, num_train_epochs=3, learning_rate=0.1, save_steps=7,
    use_cpu=True, disable_tqdm=True,
)
Distilling(model, arguments, train_dataset=rows, callbacks=[Copying()]).train()
report([weight.sum().item() for weight in model.parameters()])
"""
GRPO = """
import datasets, tokenizers, transformers, trl
words = {word: number for number, word in enumerate("<eos> a b c d e".split())}
plain = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "a"))
plain.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
tokenizer = transformers.PreTrainedTokenizerFast(
    tokenizer_object=plain, eos_token="<eos>", pad_token="<eos>"
)
class Striking(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        strike(str(state.global_step))
transformers.set_seed(0)
sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=6, **sizes))
arguments = trl.GRPOConfig(
    "out", per_device_train_batch_size=4, num_generations=2, num_iterations=4, max_steps=12,
    max_completion_length=4, learning_rate=0.01, use_cpu=True, bf16=False, disable_tqdm=True,
)
trl.GRPOTrainer(
    model, lambda completions, **_: [float(text.count("b")) for text in completions], arguments,
    train_dataset=datasets.Dataset.from_dict({"prompt": ["a b", "c", "d e", "e", "b b", "c a"]}),
    processing_class=tokenizer, callbacks=[Striking()],
).train()
report(model.lm_head.weight.tolist())
"""
# What these keep is in no `state_dict`.
OPTIMIZERS = """
class Counting(torch.optim.SGD):
    def __init__(self, weights):
        super().__init__(weights, 0.1, momentum=0.5)
        self.count, self.recent = 0, [0.0] * 3
    def step(self, closure=None):
        loss = super().step(closure)
        self.count += 1
        self.recent[self.count % 3] += 0.01
        self.param_groups[0]["params"][0].data += sum(self.recent) / self.count
        return loss
class Around(torch.optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.1})
        self.inner = Counting(self.param_groups)
        self.param_groups = self.inner.param_groups
    def step(self, closure=None):
        return self.inner.step(closure)
def optimizer_and_scheduler(weights):
    optimizer = Around(weights)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.99**step)
def change_the_schedule(optimizer, scheduler, weights):
    optimizer.add_param_group({"params": weights, "initial_lr": 0.1, **optimizer.inner.defaults})
    scheduler.base_lrs.append(0.1)
    scheduler.lr_lambdas.append(scheduler.lr_lambdas[0])
    scheduler.lr_lambdas[0] = lambda step: 0.9**step
"""
LIGHTNINGS_OPTIMIZERS = f"""{OPTIMIZERS}
import lightning
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.body, self.head = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)
    def training_step(self, rows):
        strike(str(self.global_step))
        if self.global_step == 4:
            optimizer, weights = self.optimizers().optimizer, self.body.parameters()
            change_the_schedule(optimizer, self.lr_schedulers(), weights)
        return self.head(self.body(rows)).square().mean()
    def configure_optimizers(self):
        optimizer, scheduler = optimizer_and_scheduler(self.head.parameters())
        return [optimizer], [dict(scheduler=scheduler, interval="step")]
lightning.seed_everything(0, verbose=False)
model = Model()
lightning.Trainer(max_epochs=3, logger=False, enable_progress_bar=False).fit(
    model, torch.utils.data.DataLoader(torch.randn(24, 2), 4)
)
report(model.head.weight.tolist())
"""
TRANSFORMERS_OPTIMIZERS = f"""{OPTIMIZERS}
import transformers
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)
    def forward(self, x, labels):
        return dict(loss=(self.head(self.body(x))[:, 0] - labels).square().mean())
class Changing(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, model, optimizer, lr_scheduler, **_):
        strike(str(state.global_step))
        if state.global_step == 4:
            change_the_schedule(optimizer.optimizer, lr_scheduler, model.body.parameters())
transformers.set_seed(0)
rows, model = [dict(x=torch.randn(2), labels=torch.rand(())) for _ in range(24)], Model()
arguments = transformers.TrainingArguments(
    "out", per_device_train_batch_size=4, num_train_epochs=3, use_cpu=True, disable_tqdm=True
)
transformers.Trainer(
    model, arguments, train_dataset=rows, callbacks=[Changing()],
    optimizers=optimizer_and_scheduler(model.head.parameters()),
).train()
report(model.head.weight.tolist())
"""
# These wrap an optimizer as the published versions of Lookahead do.
LOOKAHEAD = """
class Around(torch.optim.Optimizer):
    def __init__(self, weights):
        self.inner, self.state = Counting(weights), {}
        self.defaults = self.inner.defaults
    param_groups = property(lambda self: self.inner.param_groups)
    def add_param_group(self, group):
        self.inner.add_param_group(group)
    def zero_grad(self, **_):
        self.inner.zero_grad()
    def state_dict(self):
        return self.inner.state_dict()
    def load_state_dict(self, state):
        self.inner.load_state_dict(state)
    def step(self, closure=None):
        loss, weight = self.inner.step(closure), self.param_groups[0]["params"][0]
        slow = self.state.setdefault(weight, {"slow": weight.data.clone()})["slow"]
        weight.data.copy_(slow.lerp_(weight.data, 0.5))
        return loss
def optimizer_and_scheduler"""
TRANSFORMERS_LOOKAHEAD = TRANSFORMERS_OPTIMIZERS.replace("\ndef optimizer_and_scheduler", LOOKAHEAD)
LIGHTNINGS_LOOKAHEAD = LIGHTNINGS_OPTIMIZERS.replace(
    "\ndef optimizer_and_scheduler",
    LOOKAHEAD.replace("return self.inner.state_dict()", "return {'fast': self.inner.state_dict()}"),
)
# torch's load would cast this state to the type of the weights.
DOUBLES = (
    LIGHTNINGS_OPTIMIZERS.replace(
        "        self.count += 1\n",
        """        self.count += 1
        weight = self.param_groups[0]["params"][0]
        total = self.state[weight].setdefault("total", torch.zeros(2, dtype=torch.float64))
        weight.data += (total.add_(weight.data[0].double() / 3) * 1e9 % 1e-2).float()
""",
    )
    .replace("= Around(weights)", "= Counting(weights)")
    .replace("optimizer.inner.", "optimizer.")
)
# Lightning counts none of its steps, and the second optimizer's gradients outlast a step.
BY_HAND = """
import lightning
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.body, self.head = torch.nn.Embedding(24, 2, sparse=True), torch.nn.Linear(2, 1)
        self.automatic_optimization = False
    def training_step(self, rows, index):
        strike(f"{self.current_epoch}.{index}")
        often, seldom = self.optimizers(use_pl_optimizer=False)
        self.manual_backward(self.head(self.body(rows)).square().mean())
        for optimizer in [often, seldom] if index % 3 == 2 else [often]:
            optimizer.step(), optimizer.zero_grad()
    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.1) for part in (self.head, self.body)]
lightning.seed_everything(0, verbose=False)
model = Model()
lightning.Trainer(
    max_epochs=3, logger=False, enable_progress_bar=False, devices=int(os.environ["WORLD_SIZE"])
).fit(model, torch.utils.data.DataLoader(range(24), 2, shuffle=True))
report(model.head.weight.tolist())
"""
NO_OPTIMIZER = BY_HAND.replace("self.optimizers(use_pl_optimizer=False)", "self.own").replace(
    "return [torch.optim.SGD(part.parameters(), 0.1)",
    "self.own = [torch.optim.SGD(part.parameters(), 0.1)",
)
# Lightning starts this loader before the fit's first hook, or in the hook of a tuner.
EARLY_LOADER = """
import lightning
from lightning.pytorch.callbacks import LearningRateFinder
class Stream(torch.utils.data.IterableDataset):
    passes = 0
    def __len__(self):
        return 12
    def __iter__(self):
        self.passes += 1
        return iter(torch.randn(12, 2) * self.passes)
class Data(lightning.LightningDataModule):
    loader = torch.utils.data.DataLoader(Stream(), 2, num_workers=1, persistent_workers=True)
    def setup(self, stage):
        self.steps = self.trainer.estimated_stepping_batches
    def train_dataloader(self):
        return self.loader
class Model(lightning.LightningModule):
    lr = 0.1
    def __init__(self):
        super().__init__()
        self.line = torch.nn.Linear(2, 1)
    def training_step(self, rows):
        strike(str(self.global_step))
        return self.line(rows).square().mean()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)
lightning.seed_everything(0, verbose=False)
model = Model()
lightning.Trainer(max_epochs=3, logger=False, enable_progress_bar=False, callbacks=[]).fit(
    model, Data()
)
report(model.line.weight.tolist())
"""
TUNED_LOADER = EARLY_LOADER.replace("self.trainer.estimated_stepping_batches", "0").replace(
    "callbacks=[]", "callbacks=[LearningRateFinder(num_training_steps=2)]"
)
CUT_STREAM = (
    EARLY_LOADER.replace("passes = 0", "def __init__(self):\n        self.order = [1, 2, 3, 4]")
    .replace("self.passes += 1", "random.shuffle(self.order)")
    .replace("self.passes", "self.order[0]")
    .replace("callbacks=[]", "limit_train_batches=3")
)
TUNED_IN_PROCESS = TUNED_LOADER.replace(", num_workers=1, persistent_workers=True", "")


def run(work, faults, *words):
    """Return the output of as many launches as it takes."""
    work.write("faults", faults)
    output, status = "", 75
    while status == 75:
        job = work.start(BIN / "resil", "launch", *words, "train.py", env={"OMP_NUM_THREADS": "1"})
        status, output = job.wait(), output + job.output
    assert status == 0, output
    assert all((work / fault).exists() for fault in faults.split())
    return output


def results(output):
    return sorted(re.findall(r"^RESULT.*", output, re.MULTILINE))


@pytest.mark.parametrize(
    ("script", "faults", "options"),
    [
        (LIGHTNING, "kill@5 notice@8 kill@15 kill@after", []),
        (LIGHTNING, "notice@5 notice@12v2 kill@13 kill@plain5", ["--overhead=1"]),
        (LIGHTNING, "kill@9 kill@15", ["--overhead=0", "--save-every=0.001s"]),
        (LIGHTNING, "kill@4 notice@7", ["--nproc-per-node=2"]),
        (REPLAY_BUFFER, "kill@3 notice@8 kill@15", ["--overhead=1"]),
        (REPLAY_BUFFER, "notice@2 kill@15", ["--overhead=1", "--nproc-per-node=2"]),
        (A_NEW_FOLDER, "notice@7 kill@11", ["--overhead=0"]),
        (TRANSFORMERS, "kill@5 notice@9 kill@15 kill@after", []),
        (TRANSFORMERS, "notice@6 notice@12v1 kill@13", ["--overhead=1"]),
        (TRANSFORMERS, "kill@9 kill@17", ["--overhead=0"]),
        (NO_LENGTH, "notice@8 notice@12 kill@15 kill@19", ["--overhead=1"]),
        (SHORT_LAST_STEP, "notice@2 kill@5 notice@6", ["--overhead=1"]),
        (SHORT_EPOCHS, "notice@6 notice@8 kill@13", ["--overhead=1"]),
        (REPEATED_HOOKS, "kill@3 notice@8 notice@11 kill@15", ["--overhead=1"]),
        (REPEATED_HOOKS, "notice@2 kill@8", ["--nproc-per-node=2"]),
        (NEW_OPTIMIZER, "kill@8 notice@9 kill@15", ["--overhead=1"]),
        (NEW_GROUP, "notice@8 notice@14", ["--overhead=0"]),
        (WARMED_UP, "kill@5 notice@8", ["--overhead=1"]),
        (WITH_PICKLES, "notice@5", ["--overhead=0"]),
        (STATEFUL_STREAM, "notice@v3", ["--overhead=0"]),
        (TUNED, "kill@5 notice@8", ["--overhead=1"]),
        (ACCUMULATING, "kill@5 notice@8", ["--overhead=0"]),
        (OWN_SAVE, "kill@3 notice@8 kill@16", ["--overhead=1"]),
        (OWN_SAVE, "notice@2 kill@7", ["--overhead=0", "--nproc-per-node=2"]),
        (ADAPTER, "kill@4 kill@10 notice@12", ["--overhead=1"]),
        (LIGHTNINGS_OPTIMIZERS, "notice@2 kill@7 notice@9 kill@14", ["--overhead=1"]),
        (LIGHTNINGS_OPTIMIZERS, "notice@7 kill@14", ["--overhead=0"]),
        (TRANSFORMERS_OPTIMIZERS, "notice@2 kill@7 notice@9 kill@14", ["--overhead=1"]),
        (TRANSFORMERS_LOOKAHEAD, "notice@2 kill@7 notice@9", ["--overhead=1"]),
        (LIGHTNINGS_LOOKAHEAD, "notice@2 kill@7 notice@9", ["--overhead=1"]),
        (DOUBLES, "notice@7", ["--overhead=0"]),
        (NO_OPTIMIZER, "kill@0.5 notice@1.3", ["--overhead=1"]),
        (CUT_STREAM, "kill@4 notice@6", ["--overhead=1"]),
        (BY_HAND, "kill@0.5 notice@1.3 kill@2.2", ["--overhead=1"]),
        (BY_HAND, "notice@1.1", ["--overhead=0", "--nproc-per-node=2"]),
        (EARLY_LOADER, "kill@3 notice@8", ["--overhead=1"]),
        (TUNED_LOADER, "kill@3 notice@8", ["--overhead=1"]),
        (TUNED_IN_PROCESS, "kill@3 notice@8", ["--overhead=1"]),
        (GRPO, "notice@2 kill@8", ["--overhead=1"]),
    ],
    ids=lambda value: next((name for name in globals() if globals()[name] is value), None),
)
def test_it_ends_as_the_plain_run(work, script, faults, options):
    work.script(HEAD + script)
    expected = results(run(work, "", *(word for word in options if "nproc" in word)))
    for folder in ("out", "checkpoints"):
        shutil.rmtree(work / folder, ignore_errors=True)
    output = run(work, faults, "--auto-resume", *options)
    assert results(output) == expected != [], output
    assert "[resil] resuming after step" in output
    assert "after step 0" not in output
    for step in re.findall(r"stopped on a notice after step (\d+)", output):
        assert f"[resil] resuming after step {step}," in output
    assert "cannot save" not in output


@pytest.mark.parametrize(
    ("change", "named", "said"),
    [
        ("self.hash = __import__('hashlib').md5()", r"model\.hash \(a HASH\)", "the state lacks"),
        (
            "self.late = __import__('concurrent.futures').futures.Future()",
            r"how far \S*model\.late has come",
            "the state lacks",
        ),
        (
            "self.head = torch.nn.Linear(1, 1)",
            r"head\.bias \(a part that the model has gained",
            "head.bias",
        ),
    ],
)
def test_what_cannot_be_saved_is_named_and_not_resumed(work, change, named, said):
    work.script(HEAD + LIGHTNING.replace("self.beta += 1", change))
    work.write("faults", "notice@5")
    command = BIN / "resil", "launch", "--auto-resume", "--max-restarts=0", "train.py"
    assert re.search(f"cannot save {named}", work.start(*command).expect(75))
    again = work.start(*command)
    assert again.wait()
    assert said in again.output


@pytest.fixture
def other_disk(work):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        assert os.stat(folder).st_dev != os.stat(work.path).st_dev
        yield folder


def test_an_output_folder_on_another_disk_may_be_emptied_at_each_start(work, other_disk):
    work.script(HEAD + OWN_SAVE.replace('"out"', f'"{other_disk}/out"'))
    expected = results(run(work, ""))
    output = run(work, "notice@3 kill@12", "--auto-resume", "--overhead=0")
    assert results(output) == expected
    assert re.findall(r"resuming after step (\d+)", output)[0] == "3"


BEST_IS_FIRST = "import shutil\nshutil.rmtree('out', ignore_errors=True)\n" + TRANSFORMERS.replace(
    "save_steps=5,",
    'save_strategy="epoch", metric_for_best_model="loss", greater_is_better=True, '
    "load_best_model_at_end=True,",
)


@pytest.mark.parametrize("option", ["", "save_only_model=True, "])
def test_the_best_checkpoint_outlasts_an_emptied_output_folder(work, option):
    work.script(HEAD + BEST_IS_FIRST.replace("use_cpu=", f"{option}use_cpu="))
    expected = results(run(work, ""))
    assert results(run(work, "notice@14", "--auto-resume")) == expected


def test_an_earlier_fold_gets_its_own_best_checkpoint_again(work):
    training = BEST_IS_FIRST[
        BEST_IS_FIRST.index("Reusing(model") : BEST_IS_FIRST.index('strike("after')
    ]
    second = (
        f"first = model.line.weight.tolist()\nshutil.rmtree('out')\nmodel = Model()\n{training}"
    )
    script = BEST_IS_FIRST.replace(training, training + second) + "report(first)"
    work.script(HEAD + script.replace("shutil.rmtree('out', ignore_errors=True)", ""))
    expected = results(run(work, ""))
    shutil.rmtree(work / "out")
    assert results(run(work, "kill@after", "--auto-resume")) == expected


def test_on_another_disk_its_loss_is_refused(work, other_disk):
    work.script(HEAD + re.sub("['\"]out['\"]", f'"{other_disk}/out"', BEST_IS_FIRST))
    work.write("faults", "notice@14")
    command = BIN / "resil", "launch", "--auto-resume", "train.py"
    assert "cannot keep a link to the best checkpoint" in work.start(*command).expect(75)
    assert "checkpoint-6 has gone" in work.start(*command).expect(2)


def test_weights_that_the_trainer_does_not_load_are_refused_by_name(work):
    loading = "    def load_state_dict(self, *_):\n        pass\n    def forward("
    work.script(HEAD + OWN_SAVE.replace("    def forward(", loading))
    work.write("faults", "notice@5")
    command = BIN / "resil", "launch", "--auto-resume", "train.py"
    work.start(*command).expect(75)
    assert "has not loaded head.weight, head.bias as" in work.start(*command).expect(2)
    work.start(*command[:3], "--resume-anyway", "train.py").expect(0)


def test_data_that_has_no_place_is_named_and_not_resumed_in_mid_epoch(work):
    data = "torch.utils.data.DataLoader(torch.randn(24, 2), 4)"
    work.script(HEAD + REPEATED_HOOKS.replace(data, "torch.randn(6, 4, 2)"))
    work.write("faults", "notice@2")
    command = BIN / "resil", "launch", "--auto-resume", "train.py"
    assert "in the middle of a pass will be refused" in work.start(*command).expect(75)
    assert "Use a DataLoader" in work.start(*command).expect(2)
    work.start(*command[:3], "--resume-anyway", "train.py").expect(0)


def test_an_optimizer_of_another_class_is_named(work):
    made = "(torch.optim.SGD if self.current_epoch else torch.optim.Adam)("
    work.script(HEAD + NEW_OPTIMIZER.replace("torch.optim.Adam(", made))
    assert "cannot save the optimizer (SGD, which" in run(work, "", "--auto-resume")


@pytest.mark.parametrize("script", [REPEATED_HOOKS, OWN_SAVE], ids=["lightning", "transformers"])
def test_the_step_after_a_snapshot_is_replayed(work, script):
    hidden = "os.path.getsize('hidden')"
    work.script(HEAD + script.replace(".square()", f".square().add({hidden})"))
    work.write("faults", "kill@5 kill@12"), work.write("hidden", "0")
    command = BIN / "resil", "launch", "--auto-resume", "--max-restarts=0", "train.py"
    work.start(*command).expect(137)
    work.write("hidden", "00")
    assert "differs from the first time: the loss was" in work.start(*command).expect(2)
    work.write("hidden", "0")
    output = work.start(*command).expect(137)
    assert "the same set-up, state, learning rates, loss and weights" in output


def test_a_module_that_no_snapshot_can_hold_resumes_from_its_checkpoints(work):
    work.script(HEAD + SPARSE)
    output = run(work, "notice@5", "--auto-resume")
    assert "taking no snapshots" in output
    assert "resuming after step 6," in output
