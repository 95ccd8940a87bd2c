"""`resil doctor`, on machines that are sound and on some that are not."""

import pytest

from harness import BIN, ISOLATED


def examine(work, *words, status=0, env=None):
    no_slurm = {"PATH": str(BIN)}
    job = work.start(BIN / "resil", "doctor", *words, env=no_slurm | (env or {}))
    return " ".join(job.expect(status).split())


@pytest.mark.thorough
def test_a_sound_machine_survives_three_faults_and_is_left_as_it_was(work):
    (work / "tmp").mkdir()
    output = examine(work, env={"TMPDIR": str(work / "tmp"), "HF_TOKEN": "hf_secret"})
    for said in ("its locks work", "to a kill; result: identical", "to a hang", "to a notice"):
        assert said in output
    assert "hf_secret" not in output
    assert not [*work.path.glob("tmp/resil*"), *work.path.glob(".resil*")]


def test_each_problem_comes_with_what_to_do(work):
    env = {"NCCL_SOCKET_IFNAME": "ib9"}
    output = examine(work, "--quick", "--checkpoint-dir=/proc", status=1, env=env)
    assert "cannot write /proc" in output
    assert "NCCL_SOCKET_IFNAME names no interface here. Unset it, or choose from lo" in output
    assert "Problems: 2." in output


def test_a_torch_that_cannot_be_imported_is_a_problem(work):
    work.write("site/torch.py", "raise ImportError('libcudart is missing')")
    env = {"PYTHONPATH": str(work / "site"), "TMPDIR": str(work.path)}
    assert "a tiny job failed: ImportError: libcudart" in examine(work, status=1, env=env)


@pytest.mark.system
def test_a_short_notice_of_preemption_is_pointed_out(work, user):
    output = " ".join(user.resil("doctor", "--quick").expect(0).split())
    assert "warning Slurm low preempts by REQUEUE, with a notice of 15 s" in output


def test_a_folder_that_is_still_to_be_made_is_judged_by_its_parent(work):
    assert "its locks work" in examine(work, "--quick", "--checkpoint-dir=not/yet")
    assert not (work / "not").exists()


@pytest.mark.system
def test_the_other_nodes_of_a_job_are_tried(work, user):
    srun = "srun", "--nodes=2", "--ntasks=2"
    output = work.start(*srun, BIN / "resil", "doctor", "--quick", env=user.env).expect(0)
    assert output.count("Problems: 0.") == 1
    assert "all 2 see the folder, are kept out by its locks" in " ".join(output.split())

    (work / "own").mkdir()
    own_disk = f"mount -t tmpfs none own && {BIN / 'resil'} doctor --quick --checkpoint-dir=own"
    command = *srun, "unshare", "--mount", "sh", "-c", own_disk
    assert "cannot see it. All nodes must" in work.start(*command, env=user.env).expect(1)


@pytest.mark.usefixtures("namespaces")
def test_a_containers_small_shared_memory_is_pointed_out(work):
    line = f"mount -t tmpfs -o size=64m none /dev/shm && {BIN / 'resil'} doctor --quick"
    output = work.start(*ISOLATED, "unshare", "--mount", "sh", "-c", line).expect(0)
    assert "/dev/shm has only 67.1 MB" in output
