"""Nothing that is submitted destroys results, leaks a secret or believes a damaged record."""

import csv
import io
import json
import os
import re
import shutil
from pathlib import Path

import pytest

from harness import Workspace, wait_until
from resil.core import ResilError
from resil.slurm import Shepherd
from resil.slurm._state.batch import Batch
from resil.slurm._state.ledger import Root
from resil.slurm._state.results import read_result
from sandbox import User

SAMPLES = Path(__file__).parents[2] / "samples"
COUNTS_ITS_RUNS = 'open("runs", "a").write("x")\n'

CALLS = """
    import sys
    from resil.slurm import Executor
    from helper import SCALE

    def unrelated():
        return 1

    def fit(lr):
        open("runs", "a").write("x")
        return lr * SCALE + 0

    if __name__ == "__main__":
        print("result", Executor().submit(fit, 2).result())
"""


def each_bit_flipped(file):
    with file.open("r+b", buffering=0) as stream:
        for index, byte in enumerate(stream.read()):
            for bit in range(8):
                os.pwrite(stream.fileno(), bytes([byte ^ 1 << bit]), index)
                yield
            os.pwrite(stream.fileno(), bytes([byte]), index)


def test_any_flipped_bit_of_any_record_is_named(work, local):
    work.write("calls.py", CALLS)
    work.write("helper.py", "SCALE = 1")
    local.python("calls.py").expect(0)
    work.await_no_process()
    root = Root(work / ".resil")
    (folder,), (batch,) = root.path.glob("experiments/*"), map(Batch, root.path.glob("batches/*"))
    readers = {
        root.path / "ledger.json": root.load,
        batch.path / "plan.json": batch.plan,
        folder / "result.json": lambda: read_result(folder),
    }
    for file, read in readers.items():
        for _ in each_bit_flipped(file):
            with pytest.raises(ResilError, match=f"{file.name} .*damaged"):
                read()
    for _ in each_bit_flipped(batch.path / "0.json"):
        assert "0.json (it is damaged" in batch.record(0).note


def test_a_damaged_ledger_gets_no_second_job_and_has_a_way_on(work, local):
    work.script('print(os.path.exists(os.environ["RESIL_RUN_DIR"] + "/last.pt"))')
    (job,) = local.submitted("--wait", "train.py")
    Path(job["folder"], "last.pt").touch()
    ledger = work / ".resil/ledger.json"
    ledger.write_text(ledger.read_text().replace('"entries"', '"entriec"'))
    assert "move it away" in local.submit("train.py", status=1)
    ledger.unlink()
    assert "True" in local.submit("--follow", "train.py")


def test_an_old_ledger_whose_parts_do_not_fit_is_damaged(tmp_path):
    text = (SAMPLES / "root-v1/ledger.json").read_text()
    (tmp_path / "ledger.json").write_text(text.replace("2b325550df", "2b325550dg", 1))
    with pytest.raises(ResilError, match="damaged"):
        Shepherd(tmp_path)


def test_a_stored_root_of_format_2_opens_whole(tmp_path):
    root = shutil.copytree(SAMPLES / "root-v2", tmp_path / "root")
    (sheep,) = Shepherd(root).flock()
    (batch,) = map(Batch, root.glob("batches/*"))
    assert (sheep.state(), batch.record(0).exit_status) == ("COMPLETED", 0)
    assert (batch.plan().tasks[0].sig, read_result(sheep.folder)) == (sheep.sig, 2)


def test_running_again_deletes_nothing_and_says_what_it_does(work, local):
    work.script('Path(os.environ["RESIL_RUN_DIR"], "last.pt").write_bytes(bytes(3_000_000))')
    local.submit("--wait", "train.py")
    assert "run again in the same folder" in local.submit("--replace-done", "--wait", "train.py")
    said = re.search(r"set aside in (\S+) \(3.* MB\)", local.submit("--fresh", "train.py"))
    assert (work / said[1] / "last.pt").exists()


def test_every_job_of_a_fresh_run_tells_the_launcher_under_one_id(work, local):
    work.script("""
        import json
        from resil.core.system.proc import read
        pid = os.getppid()
        while "--no-settings" not in (words := read(f"{pid}/cmdline").split("\\0")):
            pid = int(read(f"{pid}/stat").rpartition(")")[2].split()[1])
        mark("seen", json.dumps(["--fresh" in words, os.environ["TORCHELASTIC_RUN_ID"]]))
    """)
    command = ["--wait", "--auto-resume", "--checkpoint-dir=state", "train.py"]
    local.submit(*command)
    was_fresh, first_id = json.loads((work / "seen").read_text())
    local.submit("--fresh", "--setup=test -e mended", *command, status=1)
    work.write("mended", "")
    local.submit("--retry", *command)
    is_fresh, second_id = json.loads((work / "seen").read_text())
    assert (was_fresh, is_fresh, first_id == second_id) == (False, True, False)


@pytest.mark.parametrize(
    ("options", "first_line", "runs"),
    [
        ([], "", 1),
        (["--max-restarts=1"], "", 2),
        (["--resume-args=--resume", "--resume-if=runs"], "", 2),
        ([], 'from resil.core.ipc.link import record_event; record_event("restore", step=0)', 2),
    ],
)
def test_a_crash_restarts_only_a_script_that_resumes(work, local, options, first_line, runs):
    work.script(f"{first_line}\n{COUNTS_ITS_RUNS}sys.exit(0 if attempt() else 3)")
    output = local.submit(*options, "--follow", "train.py", status=3 if runs == 1 else 0)
    assert len((work / "runs").read_text()) == runs
    assert ("would overwrite its results" in output) == (runs == 1)


def test_an_edited_function_runs_again_and_its_old_result_is_kept(work, local):
    work.write("helper.py", "SCALE = 1")
    for file, old, new, result, runs in [
        (work.write("calls.py", CALLS), "", "", 2, 1),
        (work / "calls.py", "return 1\n", "return 5  # Nothing calls this.\n", 2, 1),
        (work / "calls.py", "+ 0", "+ 10", 12, 2),
        (work / "helper.py", "1", "100", 210, 3),
    ]:
        file.write_text(file.read_text().replace(old, new))
        assert f"result {result}\n" in local.python("calls.py").expect(0)
        assert len((work / "runs").read_text()) == runs
    assert len(list(work.path.glob(".resil/experiments/*/result.json"))) == 3


@pytest.mark.parametrize("is_accepted", [False, True])
def test_a_queued_job_refuses_a_config_that_has_changed(work, local, is_accepted):
    work.script('await_mark("go") if sys.argv[1] == "first" else mark("trained")')
    work.write("a.yaml", "lr: 1"), work.write("shared.csv", "")
    command = ["--after=first", "train.py", "a.yaml", "shared.csv"]
    local.submit("--name=first", "train.py", "first")
    local.submit(*command)
    work.write("a.yaml", "lr: 2")
    if is_accepted:
        local.submit("--accept-changes", *command)
    work.write("shared.csv", "another job's result"), work.write("go", "")
    work.await_no_process()
    assert (work / "trained").exists() == is_accepted
    assert ("a.yaml has changed since" in local.status()[1]["note"]) != is_accepted


@pytest.mark.parametrize("waiter", ["future", "--wait"])
def test_a_passing_error_in_reading_the_ledger_fails_no_waiter(work, local, waiter):
    work.script("""
        from resil.slurm import Executor
        def fit():
            ready()
            await_mark("go")
        if __name__ == "__main__":
            fit() if sys.argv[1:] else Executor().submit(fit).result()
    """)
    if waiter == "future":
        waiting = local.python("train.py")
    else:
        waiting = local.resil("submit", "--wait", "train.py", "now")
    local.await_mark("ready-0-0")
    ledger = work / ".resil/ledger.json"
    whole = ledger.read_bytes()
    ledger.write_bytes(whole[:50])
    try:
        waiting.await_output("trying again for up to 5 min")
    finally:
        ledger.write_bytes(whole)
        work.write("go", "")
    waiting.expect(0)


def test_a_carriage_return_stays_in_its_cell(work, local):
    work.script('from resil.core import log_metrics\nlog_metrics(1, {"a\\r=cmd()": 1})')
    local.submit("--wait", "train.py", "--tag=x\r=cmd()")
    text = local.resil("status", "--csv").expect(0)
    header, row = csv.reader(io.StringIO(text, newline=""))
    assert dict(zip(header, row, strict=True))["tag"] == "x\r=cmd()"
    assert header[-1] == "a\r=cmd()"


def test_status_shows_an_unprotected_job_until_it_saves_and_shows_no_secret(work, local):
    work.script("""
        from resil.core.ipc.link import record_event
        record_event("unprotected", problem="cannot write https://store/a?sig=hunter2hunter2")
        await_mark("mended")
        record_event("save", step=3, blocked_s=0, write_s=0)
    """)
    local.submit("--name=https://me:hunter2@host", "train.py", "--token", "hunter2")
    try:
        wait_until(lambda: "unprotected: cannot write" in local.only()["note"], "the note")
        for form in ([], ["--json"], ["--csv"]):
            assert "hunter2" not in local.resil("status", *form).expect(0)
    finally:
        work.write("mended", "")
    work.await_no_process()
    assert local.only()["note"] == ""


def test_only_its_owner_can_read_what_a_submission_leaves(work, local):
    work.script("pass")
    local.submit("--wait", "train.py", umask=0o022)
    patterns = ("", "/ledger.json", "/batches/*", "/batches/*/*.json", "/experiments/*")
    for pattern in (*patterns, "/experiments/*/job.log"):
        paths = list(work.path.glob(f".resil{pattern}"))
        assert {path.stat().st_mode & 0o077 for path in paths} == {0}, pattern


@pytest.mark.thorough
def test_fresh_starts_anew_exactly_once_in_a_checkpoint_dir(work, local):
    work.script("""
        import torch
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(8):
            model(torch.ones(1)).sum().backward()
            optimizer.step()
            print("step", step)
            if step == 5 and not os.path.exists("mended"):
                os._exit(3)
    """)
    command = [
        "--follow",
        "--auto-resume",
        "--checkpoint-dir=state",
        "--max-restarts=0",
        "train.py",
    ]
    assert "step 0" in local.submit(*command, status=3)
    assert "step 0" in local.submit("--fresh", *command, status=3)
    work.write("mended", "")
    assert "step 0" not in local.submit("--retry", *command)


def test_experiments_follow_their_project_when_it_moves(work):
    def user_in(name):
        return User(Workspace(work / name), {})

    user = user_in("old")
    user.work.write("resil.toml", 'cluster = "local"')
    user.work.script("print('found', os.listdir(sys.argv[1]))\nsys.exit(3)")
    user.work.write("data/part-1", "")
    user.submit("--wait", "train.py", work / "old/data", status=3)
    (work / "old").rename(work / "new")
    user = user_in("new")
    assert "already there" in user.submit("train.py", work / "new/data")
    user.resil("retry", "--wait", "--state=failed").expect(3)
    assert user.log().count("found ['part-1']") >= 2
    assert len(user.status()) == 1


def test_a_new_experiment_names_an_unfinished_one_of_its_script(work, local):
    work.script("""
        from resil.core.ipc.link import record_event
        record_event("save", step=7, blocked_s=0, write_s=0)
        sys.exit(3)
    """)
    local.submit("--wait", "--max-restarts=0", "train.py", "--workers=2", status=3)
    output = local.submit("--wait", "--max-restarts=0", "train.py", "--workers=4", status=3)
    assert re.search(r"step 0, beside .* step 7: train.py --workers=2", output)
