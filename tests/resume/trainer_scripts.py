"""Scripts with a Trainer, each with some state that the Trainer's own checkpoint lacks."""

import re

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
    EARLY_LOADER.replace(
        "passes = 0", "def __init__(self):\n        self.order = [1, 2, 3, 4] * 20_000"
    )
    .replace("self.passes += 1", "random.shuffle(self.order)")
    .replace("self.passes", "self.order[0]")
    .replace("callbacks=[]", "limit_train_batches=3")
)
TUNED_IN_PROCESS = TUNED_LOADER.replace(", num_workers=1, persistent_workers=True", "")
BEST_IS_FIRST = "import shutil\nshutil.rmtree('out', ignore_errors=True)\n" + TRANSFORMERS.replace(
    "save_steps=5,",
    'save_strategy="epoch", metric_for_best_model="loss", greater_is_better=True, '
    "load_best_model_at_end=True,",
)
