"""Whatever happens to a submitter, an experiment has exactly one job."""

import signal

import pytest

from harness import wait_until
from resil.slurm import Shepherd, SlurmConfig, SubmitRules

pytestmark = pytest.mark.system

HELD = ("--sbatch=hold", "train.py")


@pytest.fixture(autouse=True)
def _script(work):
    work.script("ready()\nawait_mark('finish')")


def test_six_submitters_at_once(user, slurm):
    for rule in ([], ["--retry"]):
        outputs = [c.expect(0) for c in [user.resil("submit", *rule, *HELD) for _ in range(6)]]
        (job,) = slurm.live_jobs()
        assert sum(f"job {job} (submitted)" in output for output in outputs) == 1
        assert sum(f"job {job} (already there: PENDING)" in output for output in outputs) == 5
        slurm.cancel_all()


@pytest.mark.parametrize(
    "sbatch",
    [
        "kill -KILL $PPID",
        '$REAL "$@"; kill -KILL $PPID',
        'kill -KILL $PPID; sleep 2; $REAL "$@"',
        '$REAL "$@"; kill -INT $PPID; exec sleep 100',
    ],
    ids=["before sbatch", "after it", "while it is slow", "Ctrl-C"],
)
def test_a_killed_submitter(user, slurm, sbatch):
    wrapper = user.wrap("sbatch", sbatch)
    assert user.resil("submit", "--sweep=a=1,2", *HELD).wait() != 0
    wrapper.rename(wrapper.with_name("gone"))
    user.submit("--sweep=a=1,2", *HELD)
    (job,) = slurm.live_jobs()
    assert [each["job"] for each in user.status()] == [f"{job}_0", f"{job}_1"]


def test_an_sbatch_that_fails_after_queueing(user, slurm):
    user.wrap("sbatch", '$REAL "$@" >/dev/null; echo "Socket timed out" >&2; exit 1')
    output = user.submit(*HELD)
    assert f"job {slurm.live_jobs()[0]} (submitted)" in output


def test_a_job_that_turns_up_late_never_runs_and_is_cancelled(work, user, slurm):
    wrapper = user.wrap("sbatch", 'echo "${@: -1}" > late; echo "Socket timed out" >&2; exit 1')
    assert "Run this command again" in user.submit("train.py", status=1)
    wrapper.unlink()
    user.submit(*HELD)
    late = (work / "late").read_text().strip()
    ran = slurm.run("sbatch", "--parsable", late)
    wait_until(lambda: slurm.state(ran) == "FAILED", "the late job to refuse")
    slurm.run("sbatch", "--hold", late)
    user.submit(*HELD)
    assert slurm.live_jobs() == [user.only()["job"]]
    assert not (work / "ready-0-0").exists()


def test_a_refused_request_leaves_no_trace_and_cancels_nothing(user, slurm):
    assert "sbatch: " in user.submit("--constraint=nothing", "train.py", status=1)
    user.submit("--sbatch=sockets-per-node=x", "train.py", status=1)
    assert user.status() == []
    user.submit(*HELD)
    user.submit("--replace", "--constraint=nothing", "train.py", status=1)
    assert user.only()["state"] == "PENDING"


def test_another_job_with_our_id_is_not_cancelled(work, user, slurm):
    user.submit(*HELD)
    ours = user.only()["job"]
    slurm.run("scontrol", "update", f"JobId={ours}", "JobName=somebody-elses")
    user.resil("cancel", ours).expect(0)
    assert slurm.live_jobs() == [ours]


def test_a_replacement_waits_for_the_old_job_to_stop_writing(work, user):
    work.script("""
        def write(text):
            with open("writes", "a") as file:
                file.write(text + " ")
        signal.signal(signal.SIGTERM, lambda *_: mark("told"))
        if os.path.exists("ready-0-0"):
            write("new")
        else:
            ready()
            await_mark("told")
            time.sleep(2)
            write("old")
    """)
    user.submit("train.py")
    user.await_mark("ready-0-0")
    user.submit("--replace", "--wait", "train.py")
    assert (work / "writes").read_text() == "old new "


def test_no_accounting(work, user, slurm):
    user.submit("--sweep=a=1,2", *HELD)
    (job,) = slurm.live_jobs()
    slurm.run("scancel", f"{job}_0")
    wait_until(lambda: user.status()[0]["state"] == "MISSING", "Slurm to forget the element")
    user.wrap("sacct", "echo 'Connection refused' >&2; exit 1")
    output = user.resil("status").expect(0)
    assert output.count("accounting does not answer") == 1
    assert [each["state"] for each in user.status()] == ["UNKNOWN", "PENDING"]
    assert "PENDING (JobHeldUser)" in output
    assert "cannot tell" in user.submit("--retry", *HELD, "a=1", status=1)


def test_an_unreachable_slurm_is_unknown_and_gets_no_second_job(user, slurm):
    user.submit(*HELD)
    slurm.signal_daemon("slurmctld", signal.SIGTERM)
    status, retry = user.resil("status"), user.resil("submit", "--retry", *HELD)
    assert "UNKNOWN" in status.expect(0)
    assert "cannot tell" in retry.expect(1)
    slurm.up()
    assert len(slurm.live_jobs()) == 1


def test_the_library(work, slurm, monkeypatch):
    monkeypatch.chdir(work.path)
    monkeypatch.setenv("SLURM_CONF", slurm.env["SLURM_CONF"])
    config, shepherd = (
        SlurmConfig(sbatch={"hold": True}, comment='it\'s "50%" | #1'),
        Shepherd("50% x"),
    )
    flock = [shepherd.get_sheep_from_argv(["train.py", f"--lr={lr}"]) for lr in range(3)]
    shepherd.maybe_submit_lazy(flock[0], config, SubmitRules())
    with shepherd.job_array(config):
        for sheep in flock[1:]:
            shepherd.maybe_submit_lazy(sheep, config, SubmitRules())
    assert (slurm.live_jobs(), flock[0].state(), flock[0].job) == ([], None, None)
    assert len(shepherd.commit()) == 3
    first = flock[0].job
    assert slurm.run("squeue", "-h", "-o%k", "-j", first.job_id) == config.comment

    other = Shepherd("50% x")
    sheep = other.get_sheep_from_job_id(first.job_id)
    assert (sheep.sig, sheep.state(), sheep.is_done()) == (flock[0].sig, "PENDING", False)
    assert other.get_sheep_from_sig("nothing") is other.get_sheep_from_job_id(0) is None
    other.cancel_lazy(sheep.job)
    assert len(slurm.live_jobs()) == 2
    other.maybe_submit_lazy(sheep, SlurmConfig(), SubmitRules(retry=True))
    other.commit()
    assert [(job.job_id, job.state) for job in sheep.earlier_jobs] == [(first.job_id, "CANCELLED")]
    work.write("finish", "")
    wait_until(lambda: other.update() or sheep.is_done(), "the job")
    assert sheep.state() == "COMPLETED"
    assert "ends with status 0" in sheep.log.read_text()
    assert "logs are in" in sheep.job.stdout()


def test_states_outlast_the_queue(work, user, slurm):
    user.submit(*HELD)
    slurm.cancel_all()
    user.wrap("squeue", "exit 0")
    wait_until(lambda: user.only()["state"] == "CANCELLED", "the accounting")


def test_a_sweep_is_split_at_the_limit_and_skips_what_has_a_job(user, slurm):
    user.wrap("scontrol", '$REAL "$@" | sed "s/^MaxArraySize .*/MaxArraySize = 4/"')
    assert "submitted 6 of 6" in user.submit("--sweep=--lr=1,2", "--sweep=seed=1,2,3", *HELD)
    assert len(slurm.live_jobs()) == 2
    assert "submitted 3 of 9" in user.submit("--sweep=--lr=1,2,3", "--sweep=seed=1,2,3", *HELD)
    assert user.status()[-1]["arguments"] == "--lr=3 seed=3"
    user.resil("cancel", max(slurm.live_jobs(), key=int)).expect(0)
    assert [each["state"] for each in user.status()].count("CANCELLED") == 3
