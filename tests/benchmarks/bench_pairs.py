"""300 seeded pairs of faults, each run with the same command until it exits 0."""

import os
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from harness import QUIET_TORCH, Workspace
from trainees import suffer_pair, unbroken
from warm.client import servers

SEEDS = range(*map(int, os.environ.get("SEEDS", "0 300").split()))


def outcome(seed):
    with tempfile.TemporaryDirectory(prefix="pair-") as folder:
        work = Workspace(Path(folder))
        try:
            result = f"passed, and {suffer_pair(work, seed)} of its faults struck"
        except AssertionError as error:
            result = "FAILED"
            print(error, file=sys.stderr)
        result += ", and left a process" if work.close() else ""
    print(f"seed {seed}: {result}", file=sys.stderr)
    return result


def rows():
    yield "Result", "Seeds"
    with servers(QUIET_TORCH), ThreadPoolExecutor(2 * len(os.sched_getaffinity(0))) as pool:
        unbroken("--steps=16")
        for result, count in sorted(Counter(pool.map(outcome, SEEDS)).items()):
            yield result, str(count)
