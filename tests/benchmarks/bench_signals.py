"""An idle `should_stop()` beside one `all_gather` of a scalar, on gloo."""

import subprocess
import sys
import tempfile
import timeit
from pathlib import Path
from statistics import median


def measure():
    import torch
    import torch.distributed as dist

    from resil.signals import DistributedSignalHandler

    dist.init_process_group("gloo")
    ours, gathered = torch.zeros(1), [torch.zeros(1) for _ in range(dist.get_world_size())]
    idle, gather = [], []
    with DistributedSignalHandler() as signals:
        for _ in range(15):
            idle.append(timeit.timeit(signals.should_stop, number=100_000) / 100_000)
            dist.barrier()
            gather.append(timeit.timeit(lambda: dist.all_gather(gathered, ours), number=100) / 100)
    if dist.get_rank() == 0:
        print(median(idle), median(gather))


def rows():
    yield "Ranks", "Idle should_stop()", "One all_gather", "Times cheaper"
    for ranks in (2, 4):
        with tempfile.TemporaryDirectory() as folder:
            resil = Path(sys.executable).with_name("resil")
            command = [resil, "launch", f"--nproc-per-node={ranks}", __file__]
            result = subprocess.run(
                command, cwd=folder, capture_output=True, check=True, timeout=300
            )
        idle, gather = map(float, result.stdout.split())
        yield str(ranks), f"{idle * 1e6:.2f} µs", f"{gather * 1e6:.0f} µs", f"{gather / idle:.0f}"


if __name__ == "__main__":
    measure()
