"""Run a script of the corpus, or one of a test's own, with and without --auto-resume."""

import os
import re
from pathlib import Path

from harness import BIN

HERE = Path(__file__).parent
CORPUS = HERE / "corpus"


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
