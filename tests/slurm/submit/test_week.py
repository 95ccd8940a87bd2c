"""What a researcher does between submitting and reading the results."""

import csv
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness import BIN, Workspace, wait_until
from resil.core import read_events
from resil.slurm import Shepherd, SlurmConfig, no_log
from sandbox import User

SAMPLES = Path(__file__).parents[2] / "samples"
NO_RESTART = "--max-restarts=0"


def git(work, *words):
    command = ["git", "-c", "user.name=t", "-c", "user.email=t@t", *words]
    return subprocess.check_output(command, cwd=work.path, text=True).strip()


def test_status_sorts_filters_and_exports(work, local):
    work.script("""
        from resil.core import log_metrics
        lr = float(sys.argv[1].partition("=")[2])
        log_metrics(1, loss=abs(lr - 2) if lr else float("nan"), **{"=cmd()": -lr})
        sys.exit(not lr)
    """)
    sweep = ["--sweep=--lr=0,5,2", "--array-parallelism=3", NO_RESTART, "--name=scan", "--wait"]
    local.submit(*sweep, "train.py", status=1)
    table = local.resil("status", "--sort", "loss").expect(0).splitlines()
    assert [line.split()[1] for line in table[1:]] == ["--lr=2", "--lr=5", "--lr=0"]
    assert table[0].split()[-3:] == ["loss", "=cmd()", "NOTE"]
    best = local.status("--sort", "-loss", "--state=completed", "sc*")
    assert [(row["parameters"], row["metrics"]["loss"]) for row in best] == [
        ({"lr": "5"}, 3),
        ({"lr": "2"}, 0),
    ]
    rows = list(csv.DictReader(local.resil("status", "--csv").expect(0).splitlines()))
    assert [rows[1][key] for key in ("arguments", "lr", "'=cmd()")] == ["'--lr=5", "5", "-5.0"]
    assert "did you mean 'failed'" in local.resil("status", "--state=faild").expect(2)
    compared = local.resil("report", "scan", "--html=page.html").expect(0)
    assert re.search(r"--lr=0 +failed with status 1 .* nan .* exited with status 1", compared)
    assert (work / "page.html").read_text().count("--lr=5</title></polyline>") == 2


def test_a_chain_waits_through_a_failure_and_its_retry(work, anywhere):
    work.script("""
        if sys.argv[1] == "first":
            await_mark("go")
            sys.exit(3) if not os.path.exists("mended") else mark("weights")
        assert os.path.exists("weights")
    """)
    options = [NO_RESTART, "--time=7m", "--setup=echo set-up"]
    (first,) = anywhere.submitted(*options, "--name=pre", "train.py", "first")
    anywhere.submit("--after=pre", "--sweep=s=1,2", "--array-parallelism=2", "train.py", "then")
    work.write("go", "")
    anywhere.submit("--wait", "--name=pre", "train.py", "first", status=3)
    assert [(row["state"], row["note"]) for row in anywhere.status("train.py")] == 2 * [
        ("PENDING", f"it waits for a retry of {first['signature']}, which is FAILED")
    ]
    assert "keeps the options" in anywhere.submit("--time=9m", "train.py", "then", "s=1")
    assert "first run resil retry" in anywhere.submit("--after=pre", "train.py", "x", status=2)
    work.write("mended", "")
    anywhere.resil("retry", "--state=failed", "--mem=2G").expect(0)
    anywhere.submit("--wait", "--sweep=s=1,2", "train.py", "then")
    script = max(work.path.glob(".resil/batches/*/job.sbatch"), key=os.path.getmtime).read_text()
    assert all(part in script for part in ("--time=7\n", "--mem=2048M\n", "echo set-up"))


def test_a_chain_is_retried_in_any_order(work, local):
    work.script('os.path.exists("go") or idle()')
    local.submit("--name=a", "train.py")
    local.submit("--name=b", "--after=a", "train.py")
    local.resil("cancel", "a", "b").expect(0)
    local.resil("status", "--watch").expect(0)
    work.write("go", "")
    local.resil("retry", "b", "a", "--wait").expect(0)


def test_a_retry_keeps_what_is_not_given_again(work, local):
    work.script("sys.exit(1)")
    work.write("resil.toml", 'cluster = "local"\nqos = "old"\n[profiles.big]\naccount = "big"')
    first = ["--profile=big", "--mem=1G", "--time=1h", "--setup=true", "--sbatch=hold", NO_RESTART]
    local.submit(*first, "--grace=9s", "--wait", "train.py", status=1)
    work.write("resil.toml", 'cluster = "local"\nqos = "new"\n[profiles.big]\naccount = "big"')
    again = ["--dry-run", "--time=2h", "--setup=true", "--max-restarts=5"]
    for output in (
        local.submit("--retry", *again, "train.py"),
        local.resil("retry", "train.py", *again).expect(0),
    ):
        assert all(
            f"--{o}\n" in output for o in ("mem=1024M", "time=120", "qos=new", "account=big")
        )
        assert output.count("{ true") == 1
        assert "--grace=9s --max-restarts=5 " in output
        assert not re.search(f"hold|{NO_RESTART}", output)
    assert "mem=" not in local.submit("--replace", "--dry-run", "train.py")
    assert "say what to" in local.resil("retry").expect(2) + local.resil("cancel").expect(2)


def test_a_retry_of_an_older_release_asks_for_the_options(work, local):
    shutil.copytree(SAMPLES / "root-v1", work / ".resil", symlinks=True)
    assert "give its options again" in local.resil("retry", "--state=failed").expect(2)


def test_a_stored_root_with_choices_and_a_chain(work, local):
    shutil.copytree(SAMPLES / "root-v1-chain", work / ".resil")
    first, then = Shepherd(work / ".resil").flock()
    assert (first.submission.choices.config, then.submission.after) == ({"time": 7}, [first.sig])


def test_cancel_takes_filters(work, local):
    work.script("mark(sys.argv[1])\nidle()")
    local.submit("--sweep=a=1,2,3", "train.py")
    local.await_mark("a=1")
    assert local.resil("cancel", "--state=pending").expect(0).count("is cancelled") == 2
    assert [row["state"] for row in local.status()] == ["RUNNING", "CANCELLED", "CANCELLED"]
    assert local.resil("cancel", "--name=train*").expect(0).count("\n") == 1


def test_clean_spares_what_a_live_job_needs(work, local):
    work.write(".gitignore", "*\n!*.py")
    work.script("""
        import shutil
        if sys.argv[1] == "live":
            mark("running")
            idle()
        for step in (3, 5):
            folder = Path(os.environ["RESIL_RUN_DIR"], f"ckpt/step-{step:06}")
            shutil.copytree(os.environ["SAMPLE"], folder)
            manifest = folder / "resil.json"
            manifest.write_text(manifest.read_text().replace('"step": 3', f'"step": {step}'))
    """)
    local.env["SAMPLE"] = str(SAMPLES / "checkpoint-v2/step-000003")
    git(work, "init", "-q")
    git(work, "add", ".")
    git(work, "commit", "-qm", "first")
    unused, used = local.submitted("--git-save", "--wait", "--sweep=a=1,2", "train.py", "done")[:2]
    git(work, "commit", "--allow-empty", "-qm", "second")
    (work / "best").symlink_to(used["folder"])
    work.write("init.yaml", "weights: best/ckpt")
    local.submit("--git-save", "train.py", "live", "--config=init.yaml")
    local.await_mark("running")

    def left(pattern):
        return sorted(each.name for each in work.path.glob(f".resil/{pattern}"))

    shown = local.resil("clean").expect(0)
    assert len(re.findall(r"--remove \w+ would free .* in 1 folder", shown)) == 3
    assert f"{used['signature']}: an unfinished job uses it" in shown
    assert "nothing to remove" in local.resil("clean", "--older-than=1h", "--remove=runs").expect(0)
    local.resil("clean", "--remove=checkpoints,clones").expect(0)
    assert left(f"*/{unused['signature']}/ckpt/*") == ["step-000005"]
    assert (len(left("*/*/ckpt/*")), left("code/*")) == (3, [git(work, "rev-parse", "HEAD")])
    local.resil("clean", "--remove=runs", "train.py").expect(0)
    rows = local.status()
    assert sorted(row["signature"] for row in rows) == left("experiments/*")
    assert [row["state"] for row in rows] == ["COMPLETED", "RUNNING"]
    local.resil("cancel", "--state=running").expect(0)


def test_clean_leaves_what_can_resume_and_what_is_not_its_own(work, local):
    work.script("sys.exit(int(sys.argv[1]))")
    for status in (0, 75):
        work.start(BIN / "resil", "launch", "train.py", status).expect(status)
    (up,) = local.submitted("--name=up", "train.py", "0")
    local.submit("--after=up", "--wait", NO_RESTART, "train.py", "3", status=3)
    shutil.copytree(up["folder"], f"{up['folder']}.backup")
    for wrong in ("--older-than=30", "--name="):
        local.resil("clean", "--remove=runs", wrong).expect(2)
    assert "nothing to remove" in local.resil("clean", "*").expect(0)
    assert " in 1 folder" in local.resil("clean", "--remove=runs").expect(0)
    assert " in 2 folders" in local.resil("clean", "--remove=runs", "--state=failed").expect(0)
    assert len(list(work.path.glob(".resil/experiments/*"))) == 2


def test_a_job_records_its_commit_packages_and_nodes_and_runs_again_for_its_dependents(
    work, anywhere
):
    work.script("pass")
    git(work, "init", "-q")
    git(work, "add", "train.py")
    git(work, "commit", "-qm", "first")
    work.script('os.path.exists("once") or sys.exit(mark("once") or 3)')
    anywhere.submit("--wait", "--dependents=1", NO_RESTART, "train.py")
    row = anywhere.only()
    assert (row["commit"], row["is_clean"]) == (git(work, "rev-parse", "HEAD"), False)
    assert row["requeues"] == 1
    origin = [e for e in read_events(row["folder"]) if e["event"] == "provenance"][-1]
    assert origin["packages"]["pytest"] == pytest.__version__
    assert f"ran on {row['nodes']}, from commit" in anywhere.resil("report").expect(0)


def test_an_edit_in_the_config_folder_is_noticed_if_the_script_reads_that_file(work, local):
    work.script('# It does not read vit.\nNAME = "main"')
    files = {"main": "defaults:\n- model: resnet", "model/resnet": "", "model/vit": ""}
    for name, text in files.items():
        work.write(f"conf/{name}.yaml", text)
    local.submit("--wait", "train.py")
    work.write("conf/model/vit.yaml", "depth: 2")
    assert "already there" in local.submit("train.py")
    work.write("conf/model/resnet.yaml", "depth: 2")
    assert "resil: conf/model/resnet.yaml is not what it was" in local.submit("train.py", status=2)


def test_a_late_option_goes_to_the_script_with_a_hint(work, local):
    work.script('OPTIONS = ["--time"]')
    output = local.submit("--dry-run", "train.py", "--gpus", "8", "--time=3")
    assert "train.py --gpus 8 --time=3" in output
    assert re.findall(r"resil: (\S+) goes to the script", output) == ["--gpus"]


def test_doras_names(work, monkeypatch):
    monkeypatch.chdir(work.path)
    work.script("pass")
    shepherd = Shepherd(log=no_log)
    sheep = shepherd.get_sheep_from_argv(["train.py", "lr=1"])
    assert (sheep.state(mode="force"), sheep.is_done(mode="cache")) == (None, False)
    assert shepherd.get_sheep_from_argv(sheep.xp.argv).xp.sig == sheep.xp.folder.name
    python = work.write("python", f'#!/bin/sh\ntouch used\nexec {BIN}/python "$@"')
    python.chmod(0o755)
    config = SlurmConfig(cluster="local", python=str(python), nodelist=["a", "b"], srun_args=["-v"])
    shepherd.maybe_submit_lazy(sheep, config)
    assert "--nodelist=a,b\n" in shepherd.submitter.drafts()[0].script()
    shepherd.commit()
    assert sheep.state(mode="cache") == "PENDING"
    wait_until(lambda: sheep.is_done(mode="force"), "the end")
    assert (sheep.state(), (work / "used").exists()) == ("COMPLETED", True)


@pytest.mark.system
def test_a_type_of_gpu_an_option_of_srun_and_a_list_of_nodes(work, user):
    work.script('print("on", os.environ["SLURMD_NODENAME"], os.environ["CUDA_VISIBLE_DEVICES"])')
    assert "choose from a100" in user.submit("--gpus=h100:2", "train.py", status=2)
    options = ["--gpus=a100:2", "--nodelist=node3", "--srun=--label", "--nproc-per-node=1"]
    assert "0: on node3 0,1" in user.submit(*options, "--follow", "train.py")
    assert "gres=gpu:a100:2" in next(work.path.glob(".resil/batches/*/job.sbatch")).read_text()


@pytest.mark.system
def test_a_colleague_sees_the_job_and_makes_no_second(slurm):
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        work = Workspace(Path(folder))
        work.script("pass")
        (work / ".resil").mkdir()
        os.chown(work / ".resil", 0, 65534)
        (work / ".resil").chmod(0o2770)
        # The capability lets it read this checkout, wherever that is. It does not help it to write.
        nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
        nobody += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search", BIN / "resil"]

        def colleague(*args, status=0):
            env = slurm.env | {"PYTHON_EXEC": "/bin/true"}  # The jobs are held, and never run.
            return work.start(*nobody, *args, env=env).expect(status)

        owner, held = User(work, slurm.env), ["--sbatch=hold", "train.py"]
        owner.submit(*held)
        assert "already there: PENDING" in colleague("submit", "--retry", *held)
        assert "belongs to root" in colleague("cancel", "train.py", status=2)
        assert len(slurm.live_jobs()) == 1
        colleague("submit", *held, "theirs")
        assert [row["state"] for row in owner.status()] == ["PENDING", "PENDING"]
        files = [each for each in work.path.glob(".resil/**/*") if not each.is_symlink()]
        assert all(each.stat().st_mode & 0o060 == 0o060 for each in files)
        assert (work / ".resil/ledger.json").stat().st_mode & 0o777 == 0o660
        assert not work.close()
