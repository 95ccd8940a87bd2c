"""Run this folder's tests and the benchmark `gpu` with this Python's own torch, and no network.

Arguments go to pytest, and leave the benchmark out.
"""

import importlib.util
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
HOME = ROOT / ".nox" / "gpu"
NEEDED = {
    **{name: name for name in ("torch", "numpy", "fsspec", "msgspec", "tqdm", "typer", "xxhash")},
    **{name: name for name in ("submitit", "hypothesis", "psutil", "pytest")},
    "nvidia-ml-py": "pynvml",
    "prometheus-client": "prometheus_client",
    "pytest-xdist": "xdist",
}
COMMAND = """#!{python}
import sys
from resil.cli import main
sys.exit(main())
"""


def make_environment():
    """It sees this Python's packages and resil's source. pip would need the network to build it."""
    venv.create(HOME, clear=True, symlinks=True)
    python = HOME / "bin" / "python"
    packages = Path(sysconfig.get_path("purelib", vars={"base": HOME}))
    folders = [*ROOT.glob("packages/*/src"), *sys.path[1:]]
    (packages / "resil.pth").write_text("".join(f"{folder}\n" for folder in folders))
    (packages / "resil-0.dist-info").mkdir()
    (packages / "resil-0.dist-info" / "METADATA").write_text("Name: resil\nVersion: 0\n")
    (HOME / "bin" / "resil").write_text(COMMAND.format(python=python))
    (HOME / "bin" / "resil").chmod(0o755)
    return python


def main(arguments):
    if missing := [name for name, module in NEEDED.items() if not importlib.util.find_spec(module)]:
        sys.exit(f"{sys.executable} lacks some packages: pip install {' '.join(missing)}")
    python = make_environment()
    # Each test spends most of its time in starting processes, and needs little of the GPU.
    processes = min(len(os.sched_getaffinity(0)), 12)
    pytest = [python, "-m", "pytest", "--cold", f"-n={processes}", "--dist=worksteal", "-rsfE"]
    status = subprocess.call([*pytest, "-m", "", "tests/gpu", *arguments], cwd=ROOT)
    if status or arguments:
        return status
    return subprocess.call([python, "tests/benchmarks/run.py", "gpu"], cwd=ROOT)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
