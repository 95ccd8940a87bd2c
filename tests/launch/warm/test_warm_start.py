"""How much of a script is kept warm, and what is said when that is less than all its imports."""

import signal

import psutil
import pytest

pytestmark = pytest.mark.cold

# Slow enough to be worth a template of its own.
SLOW = "import time\nopen('slow-ran', 'a').write('x')\ntime.sleep(0.1)"


def runs_of(work, module):
    return len((work / f"{module}-ran").read_text())


def test_what_real_scripts_have_among_their_imports_stays_warm(work):
    work.write("lib/slow.py", SLOW + "\nimport os\nSEEN = os.environ['MY_RANK']")
    work.write(
        "train.py",
        """
        '''A docstring.'''
        import logging, os, sys
        from pathlib import Path
        from kit import attempt, rank
        ROOT = Path(__file__).resolve().parent
        sys.path.insert(0, str(ROOT / "lib"))
        os.environ["MY_RANK"] = os.environ.get("RANK", "?")
        try:
            import wandb_is_not_installed
        except ImportError:
            print("no wandb")
        import torch
        DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
        log = logging.getLogger(__name__)
        if sys.version_info >= (3, 8):
            import slow

        assert slow.SEEN == str(rank()) and "torch._dynamo" in sys.modules
        torch.distributed.init_process_group("gloo")
        torch.distributed.barrier()
        os._exit(attempt() == 0)
        """,
    )
    output = work.launch("--nproc-per-node=2", "--max-restarts=1", "train.py").expect(0)
    assert work.warm_starts() == [False, False, True, True]
    assert runs_of(work, "slow") == 2  # once for each rank
    assert "restarts repeat" not in output


HAZARDS = {
    "starts a thread (pump)": "import threading\n"
    "threading.Thread(target=threading.Event().wait, name='pump', daemon=True).start()",
    "starts a native thread": "import ctypes\nc = ctypes.CDLL(None)\n"
    "c.pthread_create(ctypes.byref(ctypes.c_ulong()), None, c.pause, None)",
    "starts a process": "import subprocess\nchild = subprocess.Popen(['sleep', '999'])",
    "out.txt open": "file = open('out.txt', 'w')",
    "keeps socket:": "import socket\nends = socket.socketpair()",
    "makes shared memory": "import mmap\nshared = mmap.mmap(-1, 10)",
    "sets an alarm": "import signal\nsignal.alarm(999)",
    "reads TORCHELASTIC_RESTART_COUNT": "import os\nN = os.getenv('TORCHELASTIC_RESTART_COUNT')",
    "lists the folder .": "import glob\nclass C:\n    f = lambda _: glob.glob('*')\nC().f()",
    "which --resume-args changes": "import sys\nsys.argv += ['--more']",
    "uses sys.argv": "import argparse\nARGS = argparse.ArgumentParser().parse_known_args()",
    "calls os.getpid() at risky.py:2": "import os\nPID = os.getpid()",
    "calls time.time()": "import time\ndef f():\n    return time.time()\nclass C:\n    T = f()",
    "calls random.randint()": "import random\nSEED = random.randint(0, 999)",
}


@pytest.mark.parametrize("reason", HAZARDS)
def test_a_hazard_leaves_the_imports_before_it_warm(work, reason):
    work.write("slow.py", SLOW)
    work.write("risky.py", HAZARDS[reason] + "\nopen('risky-ran', 'a').write('x')")
    work.script("import slow\nimport risky\nsys.exit(attempt() == 0)")
    resume = ["--resume-args=--resume", "--resume-if=none"]
    output = work.launch("--max-restarts=1", *resume, "train.py").expect(0)
    (remark,) = [line for line in output.splitlines() if "restarts repeat" in line]
    assert "train.py:3 " in remark
    assert reason in remark
    assert (runs_of(work, "slow"), runs_of(work, "risky")) == (1, 2)


def test_a_hazard_in_the_first_import_means_a_cold_start(work):
    work.write("risky.py", "file = open('out.txt', 'w')")
    work.write("train.py", "import risky\nfrom kit import *\nsys.exit(attempt() == 0)")
    assert "restarts will be cold" in work.launch("--max-restarts=1", "train.py").expect(0)
    assert work.warm_starts() == [False, False]


@pytest.mark.parametrize(
    ("risky", "reason"),
    [
        ("torch.distributed.init_process_group('gloo')", "starts a process group"),
        ("torch.set_num_threads(2); torch.ones(10**7).sum()", "starts a native thread"),
        ("torch.cuda.is_initialized = lambda: True", "starts CUDA"),  # stands in for a GPU
    ],
)
@pytest.mark.thorough
def test_torch_state_that_cannot_be_forked(work, risky, reason):
    work.write("risky.py", f"import torch\n{risky}")
    work.script("import torch\nimport risky\ntorch.ones(10**7).sum()\nos._exit(attempt() == 0)")
    assert f"train.py:3 {reason}" in work.launch("--max-restarts=1", "train.py").expect(0)
    assert work.warm_starts() == [False, True]


@pytest.mark.thorough
def test_lightning_and_transformers_start_warm(work):
    work.script(
        """
        import lightning
        from transformers import Trainer
        from lightning.pytorch.utilities import rank_zero_only
        assert rank_zero_only.rank == rank()
        os._exit(attempt() == 0)
        """
    )
    resume = ["--resume-args=--resume", "--resume-if=none"]
    output = work.launch("--max-restarts=1", *resume, "train.py").expect(0)
    assert "restarts repeat" not in output
    assert work.warm_starts() == [False, True]


def test_imports_below_other_code_are_named_and_preload_keeps_them_warm(work):
    work.write("slow.py", SLOW)
    work.script("ready()\nimport slow\nsys.exit(attempt() == 0)")
    assert "train.py:2 is not an import" in work.launch("--max-restarts=1", "train.py").expect(0)
    assert runs_of(work, "slow") == 2
    work.launch("--max-restarts=1", "--preload=slow", "train.py").expect(0)
    assert runs_of(work, "slow") == 3


@pytest.mark.parametrize("first", ["", "import risky"])
@pytest.mark.thorough
def test_compiler_settings_made_after_the_imports_still_count(work, first):
    work.write("risky.py", "file = open('out.txt', 'w')")
    work.write("util.py", "import os\ndef setup(): os.environ['TORCH_COMPILE_DISABLE'] = '1'")
    work.script(
        f"""
        import torch, util
        {first}
        util.setup()
        torch.optim.SGD([torch.zeros(1)]).step()
        assert torch._dynamo.config.disable
        os._exit(attempt() == 0)
        """
    )
    work.launch("--max-restarts=1", "train.py").expect(0)
    assert work.warm_starts() == [False, True]


def test_cold_mode_repeats_everything(work):
    work.write("slow.py", SLOW)
    work.script("import slow\nsys.exit(attempt() == 0)")
    work.launch("--max-restarts=1", "--restart-mode=cold", "train.py").expect(0)
    assert runs_of(work, "slow") == 2


def test_a_killed_template_is_replaced(work):
    work.script("ready()\nif attempt() < 2: idle()")
    job = work.launch("--max-restarts=2", "train.py")
    psutil.Process(job.await_ready(1)[0]).kill()
    psutil.Process(job.await_ready(1, attempt=1)[0]).parent().send_signal(signal.SIGKILL)
    job.expect(0)
    assert work.warm_starts() == [False, True, False]
