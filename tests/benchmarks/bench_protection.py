"""What the record of each step and the check for bad numbers add to a step of about 100 ms."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

STEPS = 300


def train():
    """Time resil's own calls where they run, as a step's time varies by more than they take."""
    import torch
    import torch.distributed as dist
    from torch import nn
    from torch.utils.data import DataLoader

    from resil.checkpoint import Checkpointer
    from resil.checkpoint._memory.rescue import Rescue
    from resil.checkpoint._state.settings import ModuleSettings
    from resil.core.hooks.finite import FiniteWatch

    spent = {"snapshot": 0.0, "early": 0.0, "update": 0.0, "finite": 0.0}

    def timed(owner, name, label):
        original = getattr(owner, name)

        def call(*args):
            began = time.perf_counter()
            result = original(*args)
            spent[label] += time.perf_counter() - began
            return result

        setattr(owner, name, call)

    timed(Checkpointer, "snapshot", "snapshot")
    timed(Rescue, "_record_early", "early")
    timed(Rescue, "_before_update", "update")
    timed(ModuleSettings, "_note_update", "update")
    timed(FiniteWatch, "after_step", "finite")
    dist.init_process_group("gloo")
    layers = [nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(12)]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    loader = DataLoader(torch.randn(3 * STEPS, 48, 128), 3, shuffle=True)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "data": loader}
    rows = []
    with Checkpointer("ckpt", state, overhead=1e-9) as checkpoints:
        checkpoints.restore()
        for step, batch in enumerate(loader, 1):
            began = time.perf_counter()
            spent.update(dict.fromkeys(spent, 0.0))
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            scheduler.step()
            checkpoints.snapshot(step)
            rows.append({**spent, "step": time.perf_counter() - began})
    if dist.get_rank() == 0:
        Path("times.json").write_text(json.dumps(rows[10:]))
    dist.destroy_process_group()


def measure(nodes, *options):
    resil = Path(sys.executable).with_name("resil")
    places = [["--nproc-per-node=2"]]
    if nodes > 1:
        places = [["--nnodes=2", f"--node-rank={n}", "--master-port=29611"] for n in (0, 1)]
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"stderr": subprocess.DEVNULL, "env": os.environ | {"OMP_NUM_THREADS": "1"}}
        commands = ([resil, "launch", *place, *options, __file__] for place in places)
        for launcher in [subprocess.Popen(each, cwd=folder, **quiet) for each in commands]:
            assert launcher.wait(600) == 0
        rows = json.loads(Path(folder, "times.json").read_text())
    ms = {name: 1000 * median(row[name] for row in rows) for name in rows[0]}
    record = ms["snapshot"] + ms["early"] + ms["update"]
    rest = ms["step"] - record - ms["finite"]
    costs = (f"{each:.2f} ms ({each / rest:.2%})" for each in (record, ms["finite"]))
    return f"{rest:.0f} ms", *costs


def rows():
    yield "Job", "The step itself", "The step's record", "The check for bad numbers"
    yield "One node", *measure(1)
    yield "Two nodes", *measure(2)
    yield "One node, with `--nonfinite rollback`", *measure(1, "--nonfinite=rollback")


if __name__ == "__main__":
    train()
