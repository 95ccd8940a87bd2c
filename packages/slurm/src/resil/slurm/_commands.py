"""Run Slurm's commands, and read their answers."""

import os
import re
import shutil
import subprocess
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from resil.core import ResilError

# squeue blocks for 18 s if the controller is stopped, and sacct for 45 s if its database is frozen.
_TIMEOUT_S = 60.0
ACCOUNTING_TIMEOUT_S = 20.0
_IDS_AT_ONCE = 10_000  # Linux allows one argument 128 kB at most.
_NO_ANSWER = re.compile(
    r"timed out|unable to contact|connection (refused|reset|failure)|bytes were transmitted"
    r"|unexpected message",
    re.IGNORECASE,
)
_KEPT_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
# An outer job's variables would make ours ask for its CPUs or look requeued. SQUEUE_* and the
# like would filter the answers.
_DROPPED_PREFIXES = ("SLURM_", "SLURMD_", "SRUN_", "SQUEUE_", "SACCT_", "SCANCEL_", "SINFO_")
_OUTER_JOB = re.compile(
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_.*|ROLE_NAME|POD_NAME"
    r"|RESIL_(LINK|RUN_DIR|STATE_DIR|EXPERIMENT|HYDRA_JOB)|(CUDA|ROCR)_VISIBLE_DEVICES"
    r"|GPU_DEVICE_ORDINAL|PMIX?_.*"
)
_SBATCH_VARIABLES = {"time": "TIMELIMIT", "mem": "MEM_PER_NODE"}


class SlurmError(ResilError):
    """Slurm refused a command, or did not answer."""

    @property
    def is_silence(self) -> bool:
        """Whether Slurm gave no clear answer, so that the command may still have taken effect."""
        return isinstance(self, NoAnswerError)


class NoAnswerError(SlurmError):
    """Slurm gave no clear answer."""


class JobStatus(NamedTuple):
    job_id: str
    state: str
    reason: str = ""


def is_installed() -> bool:
    return bool(shutil.which("sbatch"))


def environment(keep_gpus: bool = False) -> dict[str, str]:
    """Return this process's environment, without the variables of a job that it may be inside."""
    inside = "SLURM_JOB_ID" in os.environ or "RESIL_RUN_DIR" in os.environ
    return {
        name: value
        for name, value in os.environ.items()
        if (name in _KEPT_VARIABLES or not name.startswith(_DROPPED_PREFIXES))
        and not (inside and _OUTER_JOB.fullmatch(name) and not (keep_gpus and "DEVICE" in name))
    }


def run(
    *command: str,
    timeout_s: float = _TIMEOUT_S,
    env: dict[str, str] | None = None,
    inherit: Sequence[int] = (),
) -> str:
    try:
        result = subprocess.run(
            command,
            env=env or environment() | {"SLURM_BITSTR_LEN": "0", "SLURM_TIME_FORMAT": "%s"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=timeout_s,
            pass_fds=inherit,
        )
    except subprocess.TimeoutExpired:
        raise NoAnswerError(f"waited {timeout_s:g} s for {command[0]}") from None
    except OSError as error:
        raise SlurmError(f"cannot run {command[0]} ({error.strerror})") from None
    if result.returncode:
        lines = (re.sub(r"^\w+: error: ", "", line) for line in result.stderr.splitlines())
        said = "; ".join(dict.fromkeys(filter(None, lines)))[:500]
        # Slurm's commands exit 1 for every failure, so only their words tell the two kinds apart.
        kind = NoAnswerError if _NO_ANSWER.search(said) else SlurmError
        raise kind(f"{command[0]}: {said or f'exit status {result.returncode}'}")
    return result.stdout


def submit(script: Path, options: Collection[str], lock_fd: int, *flags: str) -> str:
    """Run sbatch, which inherits the lock, so that it stays held if the submitter is killed."""
    # An SBATCH_* variable would override the script's own line, so those are dropped.
    names = {_SBATCH_VARIABLES.get(name, name.upper().replace("-", "_")) for name in options}
    outranking = {f"SBATCH_{name}" for name in (*names, "ARRAY_INX", "NO_REQUEUE", "ERROR", "WAIT")}
    outranking.add("SBATCH_CLUSTERS")  # `Site` has seen to it that this names our own.
    env = {name: value for name, value in environment().items() if name not in outranking}
    answer = run("sbatch", "--parsable", *flags, str(script), env=env, inherit=[lock_fd])
    ids = re.findall(r"^(\d+)(?:;.*)?$", answer, re.MULTILINE)
    if not ids and not flags:
        raise NoAnswerError(f"sbatch gave no job id, only {answer[:200]!r}")
    return str(ids[-1]) if ids else ""


def queue(uids: Collection[int]) -> list[tuple[str, JobStatus]]:
    """Return the name and status of each job of these users that Slurm's controller remembers."""
    users = ",".join(map(str, sorted(uids)))
    flags = ["--noheader", "--all", "--array", "--states=all", f"--user={users}"]
    answer = run("squeue", *flags, "--format=%i|%T|%r|%j")
    rows = (line.split("|") for line in answer.splitlines())
    whole = (row for row in rows if len(row) >= 4)
    return [(r[-1], JobStatus(r[0], r[1], "" if r[2] == "None" else r[2])) for r in whole]


def history(job_ids: Collection[str]) -> list[tuple[str, JobStatus]]:
    """Return the names and statuses that Slurm's accounting has for these jobs."""
    ids, found = sorted({job_id.partition("_")[0] for job_id in job_ids}), []
    flags = ["--noheader", "--parsable2", "--allocations", "--format=JobID,State,JobName"]
    for start in range(0, len(ids), _IDS_AT_ONCE):
        jobs = ",".join(ids[start : start + _IDS_AT_ONCE])
        answer = run("sacct", *flags, f"--jobs={jobs}", timeout_s=ACCOUNTING_TIMEOUT_S)
        rows = (line.split("|") for line in answer.splitlines())
        # Only the first word is the state, as in "CANCELLED by 123".
        for ids_of_row, state, *_, name in (row for row in rows if len(row) >= 3):
            word = state.partition(" ")[0]
            found += [(name, JobStatus(job_id, word)) for job_id in _elements(ids_of_row)]
    return found


def _elements(job_id: str) -> list[str]:
    """The elements of an array that have never started come as one, as in 7_[2-5,9%4]."""
    if not (group := re.fullmatch(r"(\d+)_\[([\d,:-]+)(?:%\d+)?\]", job_id)):
        return [job_id]
    spans = re.findall(r"(\d+)(?:-(\d+))?(?::(\d+))?", group[2])
    ranges = (
        range(int(first), int(last or first) + 1, int(gap or 1)) for first, last, gap in spans
    )
    return [f"{group[1]}_{index}" for indices in ranges for index in indices]


def cancel(job_ids: Sequence[str]) -> None:
    for start in range(0, len(job_ids), _IDS_AT_ONCE):
        run("scancel", "--quiet", *job_ids[start : start + _IDS_AT_ONCE])


def on_each_node(job_id: str, *command: str) -> str:
    """Run a command beside a running job, and return what it printed, one node after another."""
    job = fields(run("scontrol", "--oneliner", "show", "job", job_id))
    nodes = job["NumNodes"]
    beside = [f"--jobid={job['JobId']}", "--overlap", f"--nodes={nodes}", f"--ntasks={nodes}"]
    lines = run("srun", *beside, "--label", *command).splitlines()
    labelled = sorted((line.partition(": ") for line in lines), key=lambda parts: parts[0])
    return "\n".join(text for _, _, text in labelled)


def fields(text: str) -> dict[str, str]:
    """Parse scontrol's NAME=VALUE pairs. The first wins, as a user's own text comes later."""
    return dict(reversed(re.findall(r"(?:^|\s)([A-Za-z]+)=(\S*)", text)))
