"""People type sbatch's words, on the command line, in resil.toml and in their batch scripts."""

import re

import pytest

from sandbox import User

BATCH_SCRIPT = """
    #!/bin/bash
    #SBATCH -J pretrain --output=logs/%j.out
    #SBATCH -N 4 --ntasks-per-node=8  # This is one for each GPU.
    #SBATCH --gpus-per-node=8

    #SBATCH --cpus-per-task 2 --mem=4000 -t 1:00:00 --signal=B:USR1@90 --mail-type=END,FAIL
    ##SBATCH --partition=old
    {command}
    #SBATCH --nodes=1
"""


def asked_for(output):
    """The options of the batch script and of the launcher, as a dry run shows them."""
    launch = output.partition("resil launch ")[2]
    return {*re.findall(r"^#SBATCH --(.*)", output, re.MULTILINE), *re.findall(r"--(\S+)", launch)}


@pytest.mark.parametrize(
    ("settings", "typed", "expected"),
    [
        (
            "",
            "--gres gpu:8 --exclusive --mail-type=END -p high -A lab -c4 -N 1 -t 30:00 -J run",
            "gres=gpu:8 nproc-per-node=8 exclusive mail-type=END partition=high account=lab "
            "cpus-per-task=4 time=30",
        ),
        ("", "--sbatch gres=nvme:1,gpu:a100:2", "gres=nvme:1,gpu:a100:2 nproc-per-node=2"),
        ("", "--sbatch gpus-per-task=8 --mem=600000", "gres=gpu:8 nproc-per-node=8 mem=600000M"),
        ("", "--gpus-per-node a100:4 --time 2:0:0", "gres=gpu:a100:4 nproc-per-node=4 time=120"),
        ("", "--gpus 2 --gres nvme:1", "gres=gpu:2,nvme:1 nproc-per-node=2"),
        ("", "-n 4 --gpus-per-task 1 -c 3", "gres=gpu:4 ntasks-per-node=1 cpus-per-task=12"),
        ("", "--ntasks-per-node 3 --signal USR1@30", "nproc-per-node=3 signal=USR1@30"),
        ('gpus = 4\nmem = "1G"', "--gres gpu:2 --mem-per-cpu 1G", "gres=gpu:2 mem-per-cpu=1G"),
        ('gres = "gpu:4"', "--gpus 2", "gres=gpu:2 nproc-per-node=2"),
        ('sbatch = { mail-type = ["END", "FAIL"] }', "", "mail-type=END,FAIL"),
    ],
)
def test_sbatchs_options(work, settings, typed, expected):
    work.script("pass")
    work.write("resil.toml", f'cluster = "local"\n{settings}')
    options = asked_for(User(work, {}).submit(*typed.split(), "--dry-run", "train.py"))
    assert set(expected.split()) <= options
    assert sum(option.startswith("mem") for option in options) <= 1


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("--array 0-3", "use --sweep or --grid"),
        ("--ntasks 4 --gres gpu:1", "for CPU cores, use --cpus-per-task"),
        ("-o out.log", "see resil logs"),
        ("--gpus 2 --gres gpu:4", "give only one of them"),
        ("--ntasks-per-node 2 --gres gpu:8", "add --nproc-per-node 2"),
    ],
)
def test_what_resil_cannot_do_points_to_its_own_option(work, local, typed, message):
    work.script("pass")
    assert message in local.submit(*typed.split(), "train.py", status=2)


def test_the_confirmation_says_how_numbers_were_read(work, local):
    work.script("sys.exit(1)")
    output = local.submit(
        "--mem=4000", "--time=90", "--time-limit=90", "--wait", "train.py", status=1
    )
    assert "(submitted): 1 node with 1 worker and 4000 GB of memory, for 90 min" in output
    assert "--time-limit 90 is read as seconds" in output
    again = local.resil("retry", "train.py", "--mem-per-cpu", "4000", "-t", "12:00").expect(0)
    assert "1 worker and 3.91 GB of memory for each CPU, for 12 min" in again


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("srun python train.py", "job.sh runs srun"),
        ("torchrun --nproc-per-node 8 train.py", "job.sh runs torchrun"),
        ("#SBATCH --array=0-3", "job.sh:8: --array is sbatch's; use --sweep"),
        ("#SBATCH --time=soon", "job.sh:8: --time: 'soon'"),
    ],
)
def test_a_batch_script_that_resil_cannot_apply_is_refused(work, local, command, message):
    work.write("job.sh", BATCH_SCRIPT.format(command=command))
    assert message in local.submit("job.sh", status=2)


@pytest.mark.system
def test_a_batch_scripts_lines_apply_below_the_command_line(work, user):
    work.write("job.sh", BATCH_SCRIPT.format(command="touch rank-$RANK-of-$WORLD_SIZE"))
    work.write("resil.toml", 'gpus = 1\ntime = "5m"')
    output = user.submit("--dry-run", "job.sh")
    expected = "nodes=4 gres=gpu:8 nproc-per-node=8 cpus-per-task=16 mem=4000M time=60"
    assert {*expected.split(), "signal=USR1@90", "mail-type=END,FAIL"} <= asked_for(output)
    assert "resil sets --job-name and --output itself" in output
    assert "2 nodes, each with 8 workers, 8 GPUs" in user.submit("-N2", "--wait", "job.sh")
    assert len(list(work.path.glob("rank-*-of-16"))) == 16


@pytest.mark.system
def test_gpus_get_their_share_of_cpus_unless_cpus_were_asked_for(work, user):
    work.script("pass")
    for typed in (["--gpus=8", "--sbatch=mem-per-cpu=4G"], ["--gres=gpu:8", "--cpu-freq=high"]):
        options = asked_for(user.submit(*typed, "--dry-run", "train.py"))
        (cpus,) = (int(option[14:]) for option in options if option.startswith("cpus-per-task="))
        assert cpus > 8
    user.submit("--gpus=8", "--sbatch=mem-per-cpu=16G", "--nproc-per-node=1", "--wait", "train.py")
