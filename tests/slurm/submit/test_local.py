"""The commands, on `--cluster local`, which needs no Slurm."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import wait_until
from resil.slurm import Shepherd
from sandbox import User

ODD = ["a b", "it's", '"q"', "$HOME `id`", "100%j", "two\nlines", "", "--gpus", "é"]


def test_a_run_with_odd_arguments_and_its_repeats(work, local):
    work.script(
        'import json\nprint("hello")\nmark("seen", json.dumps([sys.argv[1:], os.environ["X"]]))'
    )
    command = ["--setup=export X=set-up", "train.py", *ODD]
    assert "hello" in local.submit("--follow", *command)
    assert json.loads((work / "seen").read_text()) == [ODD, "set-up"]
    assert "already there: COMPLETED" in local.submit("--retry", *command)
    local.submit("--replace-done", "--wait", *command)
    assert local.resil("logs", local.only()["job"]).expect(0).count("hello") == 2
    local.submit("--fresh", "--wait", *command)
    assert local.resil("logs", local.only()["signature"]).expect(0).count("hello") == 1
    assert local.log().count("hello") == 3


def test_cancel_retry_and_replace(work, local):
    work.script("""
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saved")))
        mark(f"run-{len(list(Path().glob('run-*')))}")
        idle()
    """)
    local.submit("train.py")
    local.await_mark("run-0")
    assert "add --replace" in local.submit("--fresh", "train.py", status=2)
    local.submit("--replace", "train.py")
    local.await_mark("run-1")
    assert local.log().count("saved") == 1
    follower = local.resil("logs", "-f", local.only()["job"])
    local.resil("cancel", local.only()["signature"]).expect(0)
    assert follower.expect(0).count("saved") == 2
    assert "CANCELLED" in local.resil("status", "--watch").expect(0)
    local.submit("--retry", "train.py")
    local.await_mark("run-2")
    local.submit("--fresh", "--replace", "train.py")
    local.await_mark("run-3")
    assert "saved" not in local.resil("logs", local.only()["job"]).expect(0)
    (runner,) = (p for p in work.processes() if "resil.slurm._local" in p.cmdline())
    runner.kill()
    wait_until(lambda: local.only()["state"] == "MISSING", "the runner's death to show")


def test_a_function_a_grid_and_launch_options(work, local):
    work.write(
        "pkg/entry.py", "import os, sys\ndef main():\n    print(sys.argv[1:], os.environ['RANK'])"
    )
    work.write("grid.txt", "# two of them\n--size 'very big'\n\n--size small\n")
    local.submit("--grid=grid.txt", "--nproc_per_node", "2", "--wait", "pkg.entry:main", "-v")
    assert "['-v', '--size', 'very big'] 1" in local.log()
    assert [each["arguments"] for each in local.status()] == ["--size 'very big'", "--size small"]


def test_a_changed_file_is_refused_until_it_is_named_or_ignored(work, local):
    work.script("pass")
    command = ["--wait", "train.py", "--config=a.yaml"]
    for text, options, status in [
        (1, [], 0),
        (2, [], 2),
        (2, ["--name=b"], 0),
        (3, ["--ignore=conf*"], 0),
    ]:
        work.write("a.yaml", f"lr: {text}")
        assert (
            "a.yaml is not what it was" in local.submit(*options, *command, status=status)
        ) == bool(status)
    assert len(local.status()) == 3


def test_git_save(work, local):
    def git(*words):
        subprocess.run(
            ["git", "-c", "user.name=t", "-c", "user.email=t@t", *words], cwd=work.path, check=True
        )

    work.write(".gitignore", "*\n!*.py\n!*.yaml")
    work.write("helper.py", "WORD = 'old'")
    work.write("a.yaml", "old")
    work.write("data.txt", "data")
    work.script(
        "import helper\nprint(helper.WORD, open(sys.argv[1]).read(), open('data.txt').read())"
    )
    git("init", "-q")
    command = ["--git-save", "--sweep=s=1,2", "--setup=until [ -e go ]; do sleep 0.05; done"]
    assert "needs a clean tree" in local.submit(*command, "train.py", "a.yaml", status=2)
    git("add", ".")
    git("commit", "-qm", "first")
    local.submit(*command, "train.py", "a.yaml")
    for name in ("helper.py", "a.yaml", "train.py", "go"):
        work.write(name, "new(")
    wait_until(lambda: local.log().count("ends with status 0") == 2, "both", local.log)
    assert local.log().count("old old data") == 2
    assert len(list(work.path.glob(".resil/code/*"))) == 1


def test_no_slurm(work):
    work.script("pass")
    user = User(work, {"PATH": str(work / "empty")})
    output = user.submit("train.py", status=2)
    assert "--cluster local" in output
    assert len(output.splitlines()) == 1
    assert not (work / ".resil").exists()
    assert "resil.slurm._task" in user.submit("--cluster=auto", "--dry-run", "train.py")


def test_profiles_and_secrets_in_a_dry_run(work):
    work.script("pass")
    work.write(
        "pyproject.toml",
        """
        [tool.resil]
        cluster = "local"
        time = 90
        mem = "1G"
        max-restarts = 7
        sbatch = {mail-type = "END"}
        [tool.resil.profiles.big]
        gpus = 4
        time = "1-12"
        hang_timeout = "auto"
        """,
    )
    user = User(work, {})
    output = user.submit(
        "--profile=big", "--mem-per-gpu=2GB", "--dry-run", "train.py", "--api-key=abc"
    )
    for part in ("--time=2160\n", "--mem=8192M\n", "--mail-type=END\n", "=7 --hang-timeout=auto "):
        assert part in output
    assert "abc" not in output.replace(str(work.path), "").rpartition("train.py")[2]
    assert "--time=90\n" in user.submit("--dry-run", "train.py")
    assert not (work / ".resil").exists()


@pytest.mark.parametrize(
    ("settings", "args", "message"),
    [
        ('partiton = "a"', "", "unknown key 'partiton'; did you mean 'partition'?"),
        ("time = 12h", "", "Text needs quotes"),
        ('gpus = "many"', "", "gpus takes a whole number"),
        ("[profiles.big]", "--profile=bog", "did you mean 'big'?"),
        ("", "--time=soon", "--time: 'soon' is not a duration"),
        ("", "--mem=lots", "with its unit"),
        ("", "--gpus=3 --nodes=2", "do not divide evenly"),
        ("", "--gpu=1", "did you mean --gpus?"),
        ("", "--time=5m --lead-time=5m", "shorter than --time"),
        ("", "--sbatch=output=x", "resil sets it"),
        ("", "--hang-timeout=often", "--hang-timeout: 'often'"),
        ("", "--run-dir=x", "the experiment's folder"),
        ("", "--sweep=a=[1,2", "lacks a closing ]"),
        (
            "",
            " ".join(f"--sweep={key}=0,1,2,3,4,5,6,7,8,9" for key in "abcdefghi"),
            "1,000,000,000",
        ),
        ("", "--grid=none.txt", "No such file"),
        ("", "trian.py", "did you mean train.py?"),
    ],
)
def test_wrong_usage_is_one_line_and_records_nothing(work, settings, args, message):
    work.script("pass")
    work.write("resil.toml", settings)
    output = User(work, {}).submit("--cluster=local", *args.split(), "train.py", status=2)
    assert message in output
    assert len(output.splitlines()) == 1
    assert not (work / ".resil/ledger.json").exists()


def test_a_stored_root_of_format_1_opens_whole(tmp_path):
    root = shutil.copytree(
        Path(__file__).parents[2] / "samples/root-v1", tmp_path / "root", symlinks=True
    )
    command = [sys.executable, "-m", "resil.cli", "status", "--json", f"--root={root}"]
    rows = json.loads(subprocess.check_output(command, timeout=170))["experiments"]
    assert [(row["arguments"], row["state"]) for row in rows] == [
        ("code=0", "COMPLETED"),
        ("code=3", "FAILED"),
    ]
    assert "exited with status 3" in rows[1]["cause"]
    assert len(Shepherd(root).flock()[1].earlier_jobs) == 1


def test_a_short_number_is_never_taken_for_a_signature(work, local):
    work.script("pass")
    shepherd = Shepherd(work / ".resil")
    sigs = {shepherd.get_sheep_from_argv([work / "train.py", n]).sig: n for n in range(50)}
    sig = next(sig for sig in sigs if sig[0].isdecimal())
    local.submit("--wait", "train.py", sigs[sig])
    assert "no experiment or job" in local.resil("cancel", sig[0]).expect(2)


def test_a_job_that_changed_its_own_file_can_be_retried(work, local):
    work.script('open(sys.argv[1], "a").write("x")\nsys.exit(3)')
    work.write("results.csv", "")
    command = ["--max-restarts=0", "--retry", "--wait", "train.py", "results.csv"]
    local.submit(*command, status=3)
    assert "--accept-changes" in local.submit(*command, status=2)
    local.submit("--accept-changes", *command, status=3)
    assert (work / "results.csv").read_text() == "xx"


def test_stored_defaults_do_not_leak_into_other_kinds_of_job(work):
    work.script("pass")
    work.write("resil.toml", 'cluster = "local"\ngpus-per-node = 8\nrenew-restarts = false')
    user = User(work, {})
    for options in ([], ["--gpus=0", "--nodes=1"]):
        output = user.submit(*options, "--dry-run", "train.py")
        assert "gres" not in output
        assert "--no-renew-restarts" in output
    assert "give --nodes" in user.submit("--nnodes=2", "train.py", status=2)
    assert "3 commands are 1 experiment" in user.submit(
        "--ignore=s", "--sweep=s=1,2,3", "--dry-run", "train.py"
    )
