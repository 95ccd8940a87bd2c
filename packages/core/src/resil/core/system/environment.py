"""The environment variables that tell a process which run and Slurm step it is part of."""

import os
import re
import zlib
from pathlib import Path
from typing import NamedTuple

from resil.core.system import proc

SAVE_DIR_VARIABLE = "RESIL_SAVE_DIR"
_PORTS = range(10000, 20000)  # These are below the ports that the kernel hands out.
RUN_DIR_VARIABLE = "RESIL_RUN_DIR"
STATE_DIR_VARIABLE = "RESIL_STATE_DIR"  # It lasts through all launches of one auto-resumed run.
LAUNCH_VARIABLE = "RESIL_LAUNCH_ID"  # All nodes and attempts of one launch have the same.
NOTIFY_VARIABLE = "RESIL_NOTIFY"  # Unlike an option, it does not show in ps.
STRICT_VARIABLE = "RESIL_STRICT"  # For tests: optional work raises its errors.
RESUME_ANYWAY_VARIABLE = "RESIL_RESUME_ANYWAY"  # The launcher sets it for --resume-anyway.
NONFINITE_VARIABLE = "RESIL_NONFINITE"
EXPERIMENT_VARIABLE = "RESIL_EXPERIMENT"  # `resil submit` puts the signature here.


def redirected(folder: Path) -> Path:
    """Move an absolute folder into the trial's own, so that a drill spares real checkpoints."""
    if not (home := os.environ.get(SAVE_DIR_VARIABLE)) or folder.is_relative_to(Path(home).parent):
        return folder
    return Path(home, *folder.parts[1:])


def task_suffix(*, is_one_node: bool) -> str:
    """The tasks of a Slurm array share one command line, as do an Indexed Job's separate pods."""
    index = os.environ.get("JOB_COMPLETION_INDEX", "").lstrip("0") if is_one_node else ""
    task = os.environ.get("SLURM_ARRAY_TASK_ID") or index
    return f"-{task}" if task else ""


class Step(NamedTuple):
    name: str
    nodes: int
    tasks: int
    node_rank: int
    first_host: str

    @property
    def port(self) -> int:
        """A port that all nodes agree on. A requeued job gets another, to avoid old sockets."""
        key = f"{self.name}/{os.environ.get('SLURM_RESTART_COUNT', 0)}"
        return _PORTS[zlib.crc32(key.encode()) % len(_PORTS)]


def slurm_step() -> Step | None:
    """Return the srun step that this process is in. A batch script or `srun --pty` is in none."""
    env = os.environ
    if "SLURM_STEP_NODELIST" not in env or ("SLURM_PTY_PORT" in env and not _is_a_later_step()):
        return None
    first = re.match(r"(?:[^,\[]|\[[^\]]*\])*", env["SLURM_STEP_NODELIST"])
    try:
        name = f"slurm-{env['SLURM_JOB_ID']}.{env['SLURM_STEP_ID']}"
        nodes = int(env["SLURM_STEP_NUM_NODES"])
        tasks = int(env["SLURM_STEP_NUM_TASKS"])
        first_host = re.sub(r"\[(\w+)[^\]]*\]", r"\1", first[0] if first else "")
        return Step(name, nodes, tasks, int(env["SLURM_NODEID"]), first_host)
    except (KeyError, ValueError):
        return None


def _is_a_later_step() -> bool:
    """A job that was submitted from inside `srun --pty` inherits that step's variables.

    Its batch script is no step, and has them all. Its own steps have no terminal.
    """
    pid = os.environ.get("SLURM_TASK_PID", "")
    task = proc.process(int(pid)) if pid.isdecimal() else None
    if not task or task.has_terminal:
        return False
    title = proc.read(f"{task.parent}/cmdline")
    return title.startswith("slurmstepd") and ".batch]" not in title
