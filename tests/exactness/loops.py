"""Stacks that write their own loop, and save it with a Checkpointer."""

import sys
from contextlib import ExitStack

import rig
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from resil.checkpoint import Checkpointer, Epochs
from resil.signals import DistributedSignalHandler


def train(with_resil, model, optimizer, loader, backward=torch.Tensor.backward, **more):
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    after_step = more.pop("after_step", lambda step: None)
    scaler = more.get("scaler")
    with ExitStack() as stack:
        epochs, step = range(rig.EPOCHS), 0
        if with_resil:
            epochs = Epochs(loader, rig.EPOCHS)
            state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, **more}
            signals = stack.enter_context(DistributedSignalHandler())
            checkpoints = stack.enter_context(Checkpointer("ckpt", {**state, "data": epochs}))
            step = checkpoints.restore()
        for epoch in epochs:
            for each in (getattr(loader, "sampler", None), loader.dataset):
                getattr(each, "set_epoch", int)(epoch)
            for index, batch in enumerate(loader):
                batch = batch["x"] if isinstance(batch, dict) else batch
                rig.record(step * rig.ACCUMULATED + index % rig.ACCUMULATED, batch, optimizer)
                loss = model(batch).square().mean()
                backward(scaler.scale(loss) if scaler else loss)
                if (index + 1) % rig.ACCUMULATED:
                    continue
                scaler.step(optimizer) if scaler else optimizer.step()
                scaler and scaler.update()
                optimizer.zero_grad()
                scheduler.step()
                after_step(step := step + 1)
                if step * rig.ACCUMULATED % rig.BATCHES == 0:
                    validate(model, epoch)
                if with_resil:
                    checkpoints.snapshot(step)
                    if (stop := signals.should_stop()) or step % 2:
                        checkpoints.save(step)
                        checkpoints.wait()
                    if stop:
                        sys.exit(75)
    rig.finish(model, *(each for each in more.values() if isinstance(each, torch.nn.Module)))


def validate(model, epoch):
    modes = {each: each.training for each in model.modules()}
    model.eval()
    rig.reach(f"validation-{epoch}")
    with torch.no_grad():
        model(torch.randn(2, 4))
    for each, mode in modes.items():
        each.training = mode


def plain(with_resil, kind):
    model = rig.network()
    if rig.WORLD > 1:
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
    loader = rig.loader(kind, sampler=rig.WORLD > 1)
    train(with_resil, model, torch.optim.AdamW(model.parameters(), 0.01), loader)


def fine_tuning(with_resil):
    """It has an average, a scaler and tied weights, and changes what it trains on the way."""
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4), *rig.network())
    model[1].weight = model[0].weight
    backbone = model[2].requires_grad_(False)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5))
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 0.01)

    def after_step(step):
        average.update_parameters(model)
        if step == 2:
            optimizer.add_param_group({"params": backbone.requires_grad_().parameters(), "lr": 0.1})
        if step == 3:
            backbone[1].eval()
            model[0].bias.requires_grad_(False)

    more = {"average": average, "scaler": torch.amp.GradScaler("cpu", growth_interval=2)}
    train(with_resil, model, optimizer, rig.loader("plain"), after_step=after_step, **more)


def shuffle_buffer(with_resil, kind):
    import datasets
    from torchdata.stateful_dataloader import StatefulDataLoader

    rows = datasets.Dataset.from_dict({"x": torch.randn(rig.SAMPLES, 4).tolist()})
    stream = rows.to_iterable_dataset(num_shards=2).shuffle(1, buffer_size=5).with_format("torch")
    loader = {"plain": torch.utils.data.DataLoader, "torchdata": StatefulDataLoader}[kind]
    model = rig.network()
    train(with_resil, model, torch.optim.SGD(model.parameters(), 0.01), loader(stream, rig.SIZE))


def accelerated(with_resil, kind):
    from accelerate import Accelerator, DataLoaderConfiguration

    is_stateful = kind == "stateful"
    config = DataLoaderConfiguration(use_stateful_dataloader=is_stateful)
    accelerator, model = Accelerator(cpu=True, dataloader_config=config), rig.network()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    prepared = accelerator.prepare(model, optimizer, rig.loader("plain" if is_stateful else kind))
    train(with_resil, *prepared, accelerator.backward)


def fabric(with_resil):
    from lightning import Fabric

    fabric, model = Fabric(accelerator="cpu"), rig.network()
    model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), 0.01))
    loader = fabric.setup_dataloaders(rig.loader("workers"))
    train(with_resil, model, optimizer, loader, fabric.backward)
