"""A job is requeued for as long as that gets it somewhere, and never once it has finished."""

import pytest

from harness import wait_until
from resil.core.records import events

COUNTS_ITS_RUNS = 'open("runs", "a").write("x")\n'
STOPS_ONCE = 'sys.exit(0 if "SLURM_RESTART_COUNT" in os.environ else 75)'


@pytest.mark.system
@pytest.mark.parametrize("has_record", [True, False], ids=["recorded", "killed before that"])
def test_a_finished_job_that_slurm_requeues_does_not_run_again(work, user, slurm, has_record):
    work.script(COUNTS_ITS_RUNS)
    (job,) = user.submitted("--wait", "train.py")
    wait_until(lambda: slurm.state(job["job"]) == "COMPLETED", "the end")
    if not has_record:
        next(work.path.glob(".resil/batches/*/0.json")).unlink()
    slurm.run("scontrol", "requeue", job["job"])
    assert not has_record or user.only()["state"] == "COMPLETED"
    wait_until(lambda: not slurm.live_jobs(), "the second end", user.log)
    assert ((work / "runs").read_text(), user.only()["state"]) == ("x", "COMPLETED")


@pytest.mark.system
def test_a_finished_job_counts_as_completed_whatever_slurm_shows(work, user, slurm):
    work.script(f'sys.argv[1:] and sys.exit()\nawait_mark("go")\n{STOPS_ONCE}')
    # Slurm 22.05 never shows a finished job as PREEMPTED, so its batch script is made to fail.
    (first,) = user.submitted('--setup=exec() { "$@"; exit 9; }', "train.py")
    user.submit(f"--after={first['job']}", "--sweep=a=1,2", "train.py")
    work.write("go", "")
    wait_until(lambda: not slurm.live_jobs(), "the followers", user.log)
    assert slurm.state(first["job"]) == "FAILED"
    assert [row["state"] for row in user.status()] == 3 * ["COMPLETED"]


@pytest.mark.system
@pytest.mark.parametrize("refusals", [1, 3])
def test_a_requeue_that_fails_after_the_time_limit_is_tried_again(work, user, slurm, refusals):
    user.wrap(
        "scontrol",
        f"""if [ "$1" = requeue ] && echo >> tries && [ $(wc -l < tries) -le {refusals} ]; then
            echo "Job is not eligible" >&2; exit 1
        fi
        "$REAL" "$@" | sed 's/JobState=RUNNING Reason=None/JobState=COMPLETING Reason=TimeLimit/'
        """,
    )
    work.script(STOPS_ONCE)
    output = user.submit("--wait", "train.py", status=0 if refusals == 1 else 75)
    assert ("could not be requeued: scontrol: Job is not eligible" in output) == (refusals == 3)


@pytest.mark.system
def test_a_job_that_gets_no_further_ends_with_the_cause(work, user):
    work.script("""
        from resil.core.ipc.link import record_event
        record_event("restore", step=5)
        record_event("nonfinite", step=9)
        sys.exit(75)
    """)
    user.submit("--max-num-timeout=4", "--wait", "train.py", status=75)
    row = user.only()
    assert (row["state"], row["requeues"]) == ("FAILED", 3)
    assert "past step 5 in 3 requeues: its weights stop being finite at step 9" in row["note"]


@pytest.mark.system
def test_a_script_that_has_resumed_before_is_restarted_after_an_early_crash(work, user):
    work.script("""
        from resil.core.ipc.link import record_event
        if "SLURM_RESTART_COUNT" not in os.environ:
            record_event("restore", step=0)
            sys.exit(75)
        sys.exit(0 if attempt() else 3)
    """)
    user.submit("--wait", "train.py")


def restored(*steps):
    return [events.Restore(step, attempt=0) for step in steps]


COUNTS_FROM_0 = events.FirstStep(from_step=0, attempt=0)


@pytest.mark.parametrize(
    ("records", "reason", "stalled"),
    [
        (4 * [restored(5)], "time limit", 3),
        (4 * [[COUNTS_FROM_0]], "time limit", 3),
        ([restored(0), *3 * [restored(5)]], "time limit", 2),
        (4 * [restored(5)], "preemption", 0),
        ([restored(5), [], [], restored(5)], "time limit", 1),
        ([restored(100, step) for step in range(4)], "time limit", 0),
        (4 * [[events.FirstStep(had_state=False, attempt=0)]], "time limit", 0),
        (4 * [[events.Attempt(0, "weights.pt"), COUNTS_FROM_0]], "time limit", 0),
    ],
    ids=[
        "the same step",
        "an optimizer that begins again",
        "it got further once",
        "preemptions",
        "allocations that never trained",
        "a second loop advances",
        "an optimizer that does not count",
        "a checkpoint of weights alone",
    ],
)
def test_which_requeues_count_as_stalled(records, reason, stalled):
    from resil.slurm._execution.allocations import Allocation, stalled_requeues

    allocations = [Allocation("7", [*record, events.Requeue(reason)]) for record in records]
    assert stalled_requeues(allocations) == stalled
