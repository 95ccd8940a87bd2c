"""Run the scripts of this folder on the GPU, or on the CPU where there is none."""

import os
import sys
from pathlib import Path

import pytest
import torch

from cluster import free_port
from harness import BIN

SCRIPTS = Path(__file__).with_name("scripts")
GPUS = torch.cuda.device_count()


def needs_a_gpu(test):
    return pytest.mark.gpu(pytest.mark.skipif(not GPUS, reason="torch sees no GPU")(test))


def environment(work, faults=""):
    return {
        "PYTHONPATH": os.pathsep.join(map(str, [SCRIPTS, Path(__file__).parent / "stand_ins"])),
        "LOG_DIR": str(work.path),
        "FAULTS": faults,
        "OMP_NUM_THREADS": "1",
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # cuBLAS is deterministic only with this.
    }


def launch(work, *words, faults="", env=None):
    command = [BIN / "resil", "launch", "--run-dir=run", *words]
    return work.start(*command, env=environment(work, faults) | (env or {}))


def without_resil(work, ranks, *words):
    """Return the output of all ranks."""
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
    places = ({"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks))
    env = environment(work) | group
    started = [work.start(sys.executable, *words, env=env | place) for place in places]
    return "".join(command.expect(0) for command in started)
