"""What the user sees, and what the run folder keeps."""

import json
import os
import signal
import subprocess
import termios

from harness import BIN, OnTerminal

TWO = "--nproc-per-node=2"
BOTH_STREAMS = "print(f'out {rank()} apple')\nprint(f'out {rank()} pear')\n" + (
    "print(f'err {rank()}', file=sys.stderr)"
)


def test_streams_stay_apart_and_logs_are_appended_until_overwritten(work):
    work.script("print('out', attempt())\nprint('err', file=sys.stderr)\nsys.exit(not attempt())")
    job = work.launch("--max-restarts=1", "train.py", stdout=subprocess.PIPE)
    assert "\nerr\n" in job.expect(0)
    assert job.process.stdout.read() == b"out 0\nout 1\n"
    log = work / "run/rank-0.log"
    work.launch("train.py").expect(1)
    assert log.read_text().count("out") == 3
    work.launch("--log-overwrite", "train.py").expect(1)
    assert log.read_text() == "out 0\nerr\n"


def test_a_terminal_stays_a_terminal(work):
    work.script(
        """
        assert sys.stdout.isatty() and sys.stderr.isatty()
        print("columns", os.get_terminal_size().columns)
        print("\\x1b[32m 10%\\r 50%", end="", file=sys.stderr)
        await_mark("go")
        """
    )
    job = work.launch("train.py", kind=OnTerminal)
    job.await_output("columns 111\r\n\x1b[32m 10%\r 50%")  # live, with no newline yet
    work.write("go", "")
    job.expect(0)


def test_workers_may_set_terminal_modes_and_the_terminal_is_restored(work):
    work.script("import readline, tty\ntty.setraw(0)\nready()\nidle()")
    job = work.launch(TWO, "train.py", kind=OnTerminal)
    job.await_ready()
    assert not termios.tcgetattr(job.terminal)[3] & termios.ECHO
    job.signal(signal.SIGTERM)
    job.expect(75)
    assert termios.tcgetattr(job.terminal)[3] & termios.ECHO


def test_debugger(work):
    work.script(
        """
        answer = 6 * 7
        if rank() == 0:
            breakpoint()
        idle()
        """
    )
    job = work.launch(TWO, "--max-restarts=3", "train.py", kind=OnTerminal)
    job.await_output("(Pdb) ")
    job.type("p answer * 1000\n")
    job.await_output("42000")
    job.type("quit\ny\n")  # newer Pythons ask whether to quit
    assert "the debugger was quit" in job.expect(1)


FLOOD = "for _ in range(30_000): print('x' * 999)\nready()\nsys.exit(not attempt())"


def test_a_reader_that_never_reads_blocks_nothing(work):
    work.script(FLOOD)
    pipe = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    work.launch("--max-restarts=1", "--grace=2", "train.py", **pipe).expect(0)
    assert (work / "run/rank-0.log").stat().st_size == 60_000_000


def test_a_reader_that_keeps_reading_gets_everything(work):
    work.script(FLOOD)
    job = work.launch("--max-restarts=1", "train.py", stdout=subprocess.PIPE)
    assert len(job.process.stdout.read()) == 60_000_000
    job.expect(0)


def test_a_closed_reader_does_not_end_training(work):
    work.script("await_mark('go')\nfor _ in range(9999): print('still training')")
    job = work.launch("train.py", stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    job.process.stdout.close()
    work.write("go", "")
    job.expect(0)
    assert (work / "run/rank-0.log").read_text().count("\n") == 9999


def test_streams_that_are_closed_from_the_start(work):
    work.script("print('kept')")
    work.start("sh", "-c", f"{BIN}/resil launch --run-dir run train.py <&- >&- 2>&-").expect(0)
    assert (work / "run/rank-0.log").read_text() == "kept\n"


def test_tee_redirects_and_filters_give_torchruns_output_and_files(work):
    work.script(BOTH_STREAMS)
    options = [
        *("--nproc_per_node=3", "--role=trainer", "--tee=0:3,1:1", "-r", "1:2"),
        *("--local-ranks-filter=0,1", "--duplicate-stdout-filters=apple"),
    ]
    seen = {}
    for name, launcher in {"ours": ["resil", "launch"], "theirs": ["torchrun"]}.items():
        command = [BIN / launcher[0], *launcher[1:], *options, f"--log-dir={name}", "train.py"]
        output = work.start(*command, env={"OMP_NUM_THREADS": "1"}).expect(0)
        (logs,) = (work / name).iterdir()
        files = {
            f.relative_to(logs): sorted(f.read_text().split("\n")) for f in logs.rglob("*.log")
        }
        shown = [line for line in output.splitlines() if "out " in line or "err " in line]
        seen[name] = sorted(shown), files
    assert "[trainer1]:out 1 pear" in seen["ours"][0]
    assert seen["ours"] == seen["theirs"]


def test_line_prefix_template(work):
    work.script("print('hello')")
    env = {"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "${role_name}/${rank}> "}
    assert "default/1> hello" in work.launch(TWO, "-t3", "train.py", env=env).expect(0)
    given = "--log-line-prefix-template=${hostname}:${local_rank} "
    output = work.launch(TWO, "-t3", given, "train.py", env=env).expect(0)
    assert f"{os.uname().nodename}:1 hello" in output


def test_the_default_run_folder_and_latest(work):
    work.script("print(os.environ['RESIL_RUN_DIR'])")
    for _ in range(2):
        output = work.start(BIN / "resil", "launch", "train.py").expect(0)
    latest = (work / ".resil/runs/latest").resolve()
    assert f"\n{latest}\n" in output
    assert len(list(latest.parent.iterdir())) == 3
    assert {"rank-0.log", "pod.log", "env", "events", "run.json"} <= {
        path.name for path in latest.iterdir()
    }


def test_secrets_reach_the_worker_and_no_file(work):
    work.script("sys.exit(os.environ['HF_TOKEN'] + sys.argv[2] != 'hunter2hunter3')")
    env = {"HF_TOKEN": "hunter2", "PIP_INDEX": "https://me:hunter4@example.com/x", "LR": "3e-4"}
    command = [
        "--init=true --password hunter6",
        "train.py",
        "--api-key",
        "hunter3",
        "a.token=hunter5",
    ]
    output = work.launch(*command, env=env).expect(0)
    output += work.launch("--dry-run", *command, env=env).expect(0)
    files = [path for path in (work / "run").rglob("*") if path.is_file()]
    assert "hunter" not in output + "".join(file.read_text() for file in files)
    recorded = json.loads((work / "run/env/rank-0.json").read_text())
    assert (recorded["HF_TOKEN"], recorded["LR"], recorded["RANK"]) == ("***", "3e-4", "0")


def test_training_goes_on_without_a_run_folder(work):
    work.script("print('trained', attempt())\nsys.exit(not attempt())")
    job = work.start(BIN / "resil", "launch", "--run-dir=kit.py/x", "--max-restarts=1", "train.py")
    output = job.expect(0)
    assert output.count("cannot write") == 1
    assert "trained 1" in output


def test_training_goes_on_when_the_disk_is_full(work):
    work.script("print('one')\nprint('two')")
    (work / "run").mkdir()
    for name in ("rank-0.log", "pod.log"):
        (work / "run" / name).symlink_to("/dev/full")
    output = work.launch("train.py").expect(0)
    assert output.count("rank-0.log (No space left on device)") == 1
    assert "two" in output


def test_a_plain_job_shows_no_warning_from_a_dependency(work):
    """The tests' network has no DNS, which makes torch's store warn about its host name."""
    work.script("""
        import torch
        from resil.checkpoint import Epochs
        torch.distributed.init_process_group("gloo")
        print(*Epochs(torch.utils.data.DataLoader([7]), 1).batches())
        torch.distributed.destroy_process_group()
    """)
    output = work.launch("train.py", env={"TORCH_CPP_LOG_LEVEL": "WARNING"}).expect(0)
    assert output.splitlines() == ["[resil] logs are in run", "tensor([7])"]
