"""Run tests/checkpoint/trainee.py, and judge it against a run that had no fault."""

import random
import shutil
import tempfile
from functools import cache
from pathlib import Path

from harness import Workspace
from resil.checkpoint import list_checkpoints

SCRIPT = Path(__file__).parent / "checkpoint" / "trainee.py"
TWO = "--nproc-per-node=2"
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def install(work):
    shutil.copy(SCRIPT, work / "train.py")


def results(work):
    return [file.read_text() for file in sorted(work.path.glob("result-*"))]


@cache
def unbroken(*arguments, ranks=2):
    with tempfile.TemporaryDirectory() as folder:
        install(work := Workspace(Path(folder)))
        work.launch(f"--nproc-per-node={ranks}", "train.py", *arguments, env=ONE_THREAD).expect(0)
        assert not work.close()
        assert len(results(work)) == ranks
        return results(work)


def steps_redone(work, rank=0):
    steps = (work / f"steps-{rank}").read_text().split()
    return len(steps) - len(set(steps))


def saved_steps(work, folder="ckpt"):
    return [each.step for each in list_checkpoints(work / folder)]


def restores(work):
    return [(event["source"], event["step"]) for event in work.events("restore")]


def pair_of_faults(seed):
    """Return the launcher's options, the script's arguments, and the two faults."""
    dice = random.Random(seed)
    kinds = ["kill", "kill", "raise", "hang", "notice", "slurm", "ctrl-c", "keeper", "store"]
    in_a_step = ["forward", "update", "after", "snapshot", "save"]
    first = dice.choice(kinds), dice.choice([*in_a_step, *in_a_step, "start"])
    # These moments come only in the recovery from the first fault.
    later = ["start", *["restore"] * (first[1] != "start")] * (first[0] != "store")
    later += ["stop"] * 3 * (first[0] in ("notice", "slurm", "ctrl-c") and first[1] != "start")
    second = dice.choice(kinds), dice.choice([*in_a_step, *later, *later])
    step = dice.randint(2, 5)
    steps = step, step + dice.randint(0, 4)
    faults = [
        # A save or a restore that raises has failed, which the script would have to handle.
        f"{'kill' if when in ('save', 'restore') and kind == 'raise' else kind}:{when}"
        f":{step}:{dice.randrange(2)}"
        for (kind, when), step in zip((first, second), steps, strict=True)
    ]
    options = [TWO, f"--max-restarts={dice.choice([0, 3, 3])}", "--grace=20s"]
    arguments = ["--steps=16", *["--paced"] * dice.randrange(2)]
    if any(fault.startswith("hang") for fault in faults):
        options += ["--hang-timeout=4s", "--startup-timeout=40s"]
        # A save and a restore have a limit of their own, and a stop must be able to outwait it.
        options, arguments = [*options, "--grace=60s"], [*arguments, "--timeout=20s"]
    return options, arguments, faults


def suffer_pair(work, seed):
    """Run the same command until it exits 0. Return how many faults struck."""
    install(work)
    options, arguments, faults = pair_of_faults(seed)
    outputs = [f"seed {seed}: {options} {arguments} {faults}"]
    for _ in range(3):
        job = work.launch(*options, "train.py", *faults, *arguments)
        status = job.wait()
        outputs += [job.output, f"exit status {status}"]
        work.await_no_process()
        if status == 0:
            break
    story = "\n".join(outputs)
    struck = len(list(work.path.glob("struck-*")))
    assert status == 0, story
    assert results(work) == unbroken("--steps=16"), story
    if "--paced" not in arguments:
        assert max(steps_redone(work, rank) for rank in (0, 1)) <= 2 * struck, story
    assert saved_steps(work)[-1] == 16, story
    return struck
