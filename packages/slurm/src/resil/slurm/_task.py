"""One task of a job: it becomes `resil launch`, or else runs the script as one of Slurm's ranks."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from resil.core import ExitStatus, ResilError
from resil.core.records.event_files import EventWriter
from resil.core.records.events import Failure
from resil.core.system import proc
from resil.core.system.environment import EXPERIMENT_VARIABLE, RUN_DIR_VARIABLE, slurm_step
from resil.core.system.files import take_lock
from resil.core.system.processes import NOTICE_SIGNALS, die_with, shell_status
from resil.slurm._execution.allocations import allocations_of_latest_job
from resil.slurm._execution.provenance import record_provenance
from resil.slurm._execution.run import RUN_LOCK
from resil.slurm._execution.wrapper import leave_proof, run_wrapped
from resil.slurm._state.batch import RESTART_IF_RESUMABLE, Batch, BatchPlan, Task

LOCAL_VARIABLE = "RESIL_LOCAL_JOB"  # This holds a local job's index, and its runner's pid.
_SIGNALLING_S = 0.25  # Slurm has reached all of a task's processes within this time.


def main(batch: Batch, handed_over: str | None = None) -> NoReturn:
    """A task that runs inside `--wrap` is handed the variables of the one outside."""
    env = os.environ
    env.update(json.loads(handed_over or "{}"))
    index, _, runner = env.pop(LOCAL_VARIABLE, env.get("SLURM_ARRAY_TASK_ID", "0")).partition(" ")
    if runner:
        die_with(int(runner), signal.SIGTERM)
    plan = batch.plan()
    task = plan.tasks[int(index)]
    try:
        os.chdir(task.cwd)
    except OSError as error:
        problem = f"cannot enter {task.cwd} ({error.strerror})"
        sys.exit(f"resil: {problem}; the nodes must see that folder")
    with suppress(OSError):
        lock = os.open(Path(task.folder, RUN_LOCK), os.O_RDWR | os.O_CREAT, 0o666)
        os.set_inheritable(lock, True)
        take_lock(lock, shared=True)
    if plan.wrap and handed_over is None:
        sys.exit(run_wrapped(batch, plan, index, {LOCAL_VARIABLE: index}))
    if plan.wrap:
        leave_proof(batch, index)
    if env.get("SLURM_PROCID", "0") == "0":
        record_provenance(plan, task)
    env.update(plan.env | task.env | {RUN_DIR_VARIABLE: task.folder, EXPERIMENT_VARIABLE: task.sig})
    if plan.python_path or task.python_path:
        folders = filter(None, [*plan.python_path, *task.python_path, env.get("PYTHONPATH")])
        env["PYTHONPATH"] = os.pathsep.join(folders)
    if plan.launch_options is None:
        requeues = int(env.get("SLURM_RESTART_COUNT", 0))
        sys.exit(_run_as_rank(task, batch.stop_mark(int(index), requeues)))
    # The plan holds all of the job's options. The [launch] table is for launches by hand.
    launch = [sys.executable, "-m", "resil.cli", "launch", "--no-settings"]
    launch += [f"--run-dir={task.folder}", f"--rdzv-id={task.run_id}", *_launch_options(plan, task)]
    os.execv(sys.executable, [*launch, *task.command])


def _launch_options(plan: BatchPlan, task: Task) -> list[str]:
    """A script that has resumed in an earlier allocation need not show again that it can."""
    options = [*(plan.launch_options or ()), *task.launch_options]
    if RESTART_IF_RESUMABLE in options and "SLURM_RESTART_COUNT" in os.environ:
        allocations = allocations_of_latest_job(Path(task.folder))
        if any(allocation.keeps_state for allocation in allocations):
            options.remove(RESTART_IF_RESUMABLE)
    return options


def _run_as_rank(task: Task, stop_mark: Path) -> int:
    """Run the script with no launcher. After a stop this leaves a mark and returns 0, because
    srun's --kill-on-bad-exit would otherwise kill the ranks that are still saving."""
    env, step, noticed = os.environ, slurm_step(), list[int]()
    assert step
    rank = env["SLURM_PROCID"]
    env.update(
        RANK=rank,
        LOCAL_RANK=env["SLURM_LOCALID"],
        WORLD_SIZE=str(step.tasks),
        LOCAL_WORLD_SIZE=str(step.tasks // step.nodes),
        GROUP_RANK=str(step.node_rank),
        MASTER_ADDR=step.first_host,
        MASTER_PORT=str(step.port),
        TORCHELASTIC_RUN_ID=task.run_id,
    )
    for signum in NOTICE_SIGNALS:
        signal.signal(signum, lambda number, _: noticed.append(number))
    words = [word.replace("{run_dir}", task.folder) for word in task.command]
    words = [word.replace("{run_id}", task.run_id) for word in words]
    if words[0] == "--no-python":
        command = words[1:]
    else:
        command = ["bash", *words] if words[0].endswith(".sh") else [sys.executable, "-u", *words]
    try:
        script = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    except OSError as error:
        sys.exit(f"resil: cannot run {command[0]} ({error.strerror})")
    tee = subprocess.Popen(
        ["tee", "-a", f"{task.folder}/rank-{rank}.log"],
        stdin=script.stdout,
        preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, NOTICE_SIGNALS),
    )
    heard = 0
    while script.poll() is None:
        new, heard = noticed[heard:], len(noticed)
        with suppress(subprocess.TimeoutExpired):
            script.wait(_SIGNALLING_S)
        for number in new:
            # Slurm signals a task's children too, unless it tracks them by cgroup. `tee` has the
            # notices blocked, and so shows which it was.
            if not proc.has_pending(tee.pid, number):
                script.send_signal(number)
    status = shell_status(script.returncode)
    with suppress(subprocess.TimeoutExpired):
        tee.wait(2)  # A child of the script may keep the pipe open, so this wait is short.
    tee.kill()
    if status == ExitStatus.STOPPED or (noticed and status in (0, *(128 + n for n in noticed))):
        stop_mark.touch()
        return 0
    if status and not noticed:
        cause = f"rank {rank} exited with status {status}"
        failure = Failure(cause, f"rank-{rank}", status, attempt=0)
        EventWriter(Path(task.folder), "worker").write(failure)
    return status


if __name__ == "__main__":
    try:
        main(Batch(Path(sys.argv[1])), *sys.argv[2:])
    except ResilError as error:
        sys.exit(f"resil: {error}")
