"""Run a script of the corpus, or one of a test's own, with and without --auto-resume."""

import os
import re
from pathlib import Path

from harness import BIN

HERE = Path(__file__).parent
CORPUS = HERE / "corpus"

SCRIPT = """
import json, torch, toy
from torch.utils.data import DataLoader
config = json.loads(Path("config.json").read_text())
toy.seed()
model = toy.network()
optimizer = torch.optim.Adam(model.parameters(), 0.01)
loader, total = DataLoader(toy.Noisy(), 8, shuffle=True), 0.0
def train():
    global total
    for epoch in range(3):
        for x, y in loader:
            total += toy.update(model, optimizer, x * config["scale"], y)
train()
toy.report(model, total)
"""


def start(work, *words, faults="", env=None):
    path = os.pathsep.join(map(str, [HERE, CORPUS]))
    ours = {"PYTHONPATH": path, "LOG_DIR": str(work.path), "FAULTS": faults, "OMP_NUM_THREADS": "1"}
    return work.start(BIN / "resil", "launch", "--preload=faults", *words, env=ours | (env or {}))


def resumable(work, *words, **options):
    return start(work, "--auto-resume", *words, **options)


def take_steps(work):
    """Return each rank's digests of its weights after each step, and forget them."""
    steps = {file.name: file.read_text().split() for file in work.path.glob("steps-*")}
    for name in steps:
        (work / name).unlink()
    return steps


def results(output):
    return sorted(re.findall(r"result \d+", output))


def stopped(work, script=SCRIPT, **options):
    work.write("config.json", '{"scale": 1}')
    work.script(script)
    output = resumable(work, "train.py", faults="notice:8", **options).expect(75)
    take_steps(work)
    return output


def steps_made(work):
    return len(take_steps(work).get("steps-0", ()))
