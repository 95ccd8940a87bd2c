"""An S3 server on loopback beside a disk and torch.distributed.checkpoint, and cloud notices."""

import os
import random
import signal
import sys
import tempfile
import time
import warnings
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1]))

from harness import BIN, ISOLATED, Workspace
from store import Bucket, s3_server, variables

ROUNDS, TENSORS, KILLS, NOTICES = 5, 32, 50, 21
TRAINING = """
    import zlib, torch
    from resil.checkpoint import Checkpointer
    torch.set_num_threads(1)
    torch.manual_seed(0)
    weights = torch.randn(12 << 20)
    with Checkpointer(sys.argv[1], {"weights": weights}, keep=2) as checkpoints:
        mark("restored", start := checkpoints.restore())
        for step in range(start + 1, int(sys.argv[2]) + 1):
            weights.mul_(0.99).add_(torch.randn(()))
            checkpoints.save(step)
            mark("saving", step)
    mark("bits", zlib.crc32(weights.numpy()))
"""


@contextmanager
def workspace():
    with tempfile.TemporaryDirectory() as folder:
        yield (work := Workspace(Path(folder)))
        work.await_no_process()
        work.close()


def timed(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def speeds(bucket):
    import torch
    from torch.distributed import checkpoint as dcp

    from resil.checkpoint import Checkpointer

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # as a rank has
    state = {f"w{n}": torch.randn(10**9 // 4 // TENSORS) for n in range(TENSORS)}
    seconds, peer = {}, f"{bucket.url}/peer"
    with (
        tempfile.TemporaryDirectory() as folder,
        Checkpointer(folder, state, keep=1) as disk,
        Checkpointer(f"{bucket.url}/ours", state, keep=1) as ours,
    ):
        for step in range(ROUNDS + 1):  # The first round allocates, and is left out.
            actions = {
                "disk blocked": lambda step=step: disk.save(step),
                "disk written": disk.wait,
                "blocked": lambda step=step: ours.save(step),
                "written": ours.wait,
                "peer written": lambda: dcp.save(state, checkpoint_id=peer),
                "restored": ours.restore,
                "peer restored": lambda: dcp.load(state, checkpoint_id=peer),
            }
            for name, action in actions.items():
                seconds.setdefault(name, []).append(timed(action))
    took = {name: median(each[1:]) for name, each in seconds.items()}
    took["written"] += took["blocked"]
    for title, ours, theirs, name in [
        ("Training is blocked by a save of 1 GB", "blocked", "disk blocked", "to disk"),
        ("1 GB is saved", "written", "peer written", "`dcp.save`"),
        ("1 GB is restored", "restored", "peer restored", "`dcp.load`"),
    ]:
        yield title, f"{took[ours]:.3f} s", f"{took[theirs]:.3f} s ({name})"


def kills(bucket):
    dice, url, right, cut_off = random.Random(0), f"{bucket.url}/kills", 0, 0

    def uploads():
        return {key.split("/")[1] for key in bucket.objects("kills") if "upload" in key}

    for _ in range(KILLS):
        newest, before = max(bucket.steps("kills"), default=0), uploads()
        with workspace() as work:
            work.script(TRAINING)
            job = work.launch("train.py", url, 10**6)
            right += int(job.await_mark("restored")) == newest
            job.await_mark("saving")
            time.sleep(dice.uniform(0, 1))  # Uploads follow each other with no pause.
            job.signal(signal.SIGKILL)
        whole = {key.split("/")[1] for key in bucket.objects("kills") if "resil.json" in key}
        cut_off += bool(uploads() - whole - before)
    last, bits = max(bucket.steps("kills")) + 2, []
    for place in (url, "unbroken"):
        with workspace() as work:
            work.script(TRAINING)
            work.launch("train.py", place, last).expect(0)
            bits.append((work / "bits").read_text())
    title = f"Starts from the newest whole checkpoint, after {KILLS} kills"
    yield title, f"{right} of {KILLS}", ""
    yield "Kills that left a part of a checkpoint", str(cut_off), ""
    yield "Parts that are left at the end", str(len(uploads()) - len(bucket.steps("kills"))), ""
    yield f"The same bits after step {last}", "yes" if bits[0] == bits[1] else "NO", ""


def notices():
    dice, delays = random.Random(0), []
    warnings = {
        "aws": '{"action": "stop", "in": 120}',
        "gcp": '{"preempted": "TRUE"}',
        "azure": '{"events": [["Preempt", "our-vm", 30]]}',
    }
    for cloud in [*warnings] * (NOTICES // 3):
        with workspace() as work:
            work.script("""
                signal.signal(signal.SIGTERM, lambda *_: (mark("heard", time.time()), sys.exit(75)))
                ready()
                idle()
            """)
            mock = *ISOLATED, sys.executable, Path(__file__).parents[1] / "fake_cloud.py"
            asking = (
                "--cloud-notices",
                f"--cloud={cloud}",
                "--cloud-notices-url=http://127.0.0.1:1338",
            )
            job = work.start(*mock, BIN / "resil", "launch", *asking, "train.py")
            job.await_ready(1)
            time.sleep(dice.uniform(0, 1))
            work.write("draft", warnings[cloud]).replace(work / "cloud.json")
            warned_at = time.time()
            job.expect(75)
            polled_at, heard_at = (work / "polls").stat().st_mtime, float(job.await_mark("heard"))
            delays.append((heard_at - warned_at, heard_at - polled_at))
    whole, own = zip(*delays, strict=True)
    for title, each in [
        ("From a warning to the worker's signal", whole),
        ("The same, from the poll that sees it", own),
    ]:
        yield title, f"{median(each):.3f} s, at most {max(each):.3f} s", ""


def rows():
    yield "What", "resil", "Peer"
    with s3_server(parent=None) as port, closing(Bucket(port)) as bucket:
        os.environ.update(variables(port))  # The proxy would only measure itself.
        yield from speeds(bucket)
        yield from kills(bucket)
    yield from notices()
