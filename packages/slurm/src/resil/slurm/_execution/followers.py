"""Let the jobs of `--after` start, even if Slurm will not count the finished job as COMPLETED.

From 24.05, Slurm takes an exit in a preemption's grace time for a preemption. Up to 26.05 it can do
the same to a later run of that job (SchedMD's ticket 25682). `afterok` would then never be met.
"""

import os
import re

from resil.slurm import _commands
from resil.slurm._state.survey import JOB_TAG


def release_followers(job_id: str) -> None:
    """Take the job out of the dependencies of its owner's pending jobs. Raises SlurmError."""
    pending = ["--noheader", "--all", "--states=PENDING", f"--user={os.getuid()}"]
    for line in _commands.run("squeue", *pending, "--format=%F|%E|%j").splitlines():
        if not JOB_TAG.search(line):
            continue
        follower, dependency, _ = line.split("|", 2)
        waits = re.sub(r"\(\w+\)", "", dependency).split(",")  # As in afterok:7(unfulfilled).
        if f"afterok:{job_id}" in waits:
            others = ",".join(wait for wait in waits if wait != f"afterok:{job_id}")
            _commands.run("scontrol", "update", f"JobId={follower}", f"Dependency={others}")
