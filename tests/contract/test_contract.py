"""Every adapter answers the same faults in the same way, on disk and in a store."""

import os
import re
import shutil

import pytest

from contract.adapters import ADAPTERS, STEPS, Job, unbroken
from harness import BIN
from resil.resume._config_files import _is_no_setting
from resume.running import results

UNDER_THE_FLAG = [name for name in ADAPTERS if name != "checkpointer"]
WITHOUT_CALLBACK = [name for name in ADAPTERS if not name.endswith("callback")]
WITH_CALLBACK = [name for name in ADAPTERS if name.endswith("callback")]
FLAG_ALONE = ["loop", "lightning", "transformers"]


@pytest.fixture(params=["disk", pytest.param("store", marks=pytest.mark.system)])
def job(request, work, adapter):
    return Job(
        work, adapter, request.getfixturevalue("bucket") if request.param == "store" else None
    )


def of(adapters):
    return pytest.mark.parametrize("adapter", adapters)


@of(ADAPTERS)
def test_crashes_change_no_bit_and_cost_under_half_of_what_was_trained(job):
    output = job.run(faults="kill:7 raise:7").expect(0)
    result, steps = unbroken(job.adapter)
    assert results(output) == result
    made = job.steps_made()
    assert set(made) == set(steps)
    assert len(made) <= STEPS + 2 * 4
    assert len(re.findall(r"resuming after step \d+, from a snapshot in memory", output)) == 2
    assert output.count("With a fault an hour, snapshots and recovery would cost") == 1


@of(ADAPTERS)
def test_a_notice_loses_no_step_and_the_resume_is_told_and_recorded(job):
    job.stop_after(11)
    job.steps_made()
    output = job.run().expect(0)
    result, steps = unbroken(job.adapter)
    assert (results(output), job.steps_made()) == (result, steps[11:])
    assert "resuming after step 11, from " in output
    assert [(event["step"], event["source"]) for event in job.events("restore")] == [(11, "disk")]


@of(WITHOUT_CALLBACK)
def test_a_snapshot_can_be_asked_for_at_a_step(job):
    job.run(faults="kill:16", env={"RESIL_SNAPSHOT_AT": "14"}).expect(0)
    assert job.events("restore")[-1]["step"] in (14, 15)


@of(FLAG_ALONE)
def test_an_overhead_of_1_redoes_one_step_at_most(job):
    output = job.run("--overhead=1", faults="kill:7 kill:7 kill:5").expect(0)
    assert results(output) == unbroken(job.adapter)[0]
    assert len(job.steps_made()) == STEPS + 3


@of(WITHOUT_CALLBACK)
def test_a_flipped_bit_is_named_and_never_trained_on(job):
    job.stop_after(5)
    job.stop_after(5)
    *older, newest = job.weight_files()
    data = bytearray(job.files.cat_file(newest))
    data[len(data) // 2] ^= 1
    job.files.pipe_file(newest, bytes(data))
    job.steps_made()
    command = job.run("--max-restarts=0")
    if older:
        assert results(command.expect(0)) == unbroken(job.adapter)[0]
        assert "passing over" in command.output
    else:
        assert command.wait()
        assert not job.steps_made()
    assert os.path.basename(newest) in command.output


@of(ADAPTERS)
def test_a_run_whose_only_checkpoint_is_cut_off_is_refused(job):
    job.stop_after(5)
    (file,) = job.weight_files()
    job.files.pipe_file(file, job.files.cat_file(file)[:-100])
    job.steps_made()
    command = job.run("--max-restarts=0")
    assert command.wait()
    assert "put a good copy back, or to start from zero" in command.output
    assert not job.steps_made()


@of(["lightning", "lightning-callback"])
def test_a_run_whose_listed_checkpoints_have_gone_is_refused(work, adapter):
    job = Job(work, adapter)
    job.stop_after(5)
    os.remove(*job.weight_files())
    assert re.search(r"step-5-\w+.ckpt has gone", job.run().expect(2))


@of(UNDER_THE_FLAG)
def test_an_edited_rate_is_refused_and_holds_with_resume_anyway(job):
    job.stop_after(5)
    job.work.write("config.json", '{"rate": 0.0}')
    before = job.steps_made()
    assert "config.json has changed" in job.run().expect(2)
    assert not job.steps_made()
    job.run("--resume-anyway").expect(0)
    assert set(job.steps_made()) == {before[4]}


@pytest.mark.parametrize(
    ("path", "counts"),
    [
        ("/usr/src/app/config.yaml", True),
        ("/etc/app/train.conf", True),
        ("/etc/train.yaml", True),
        ("/etc/resolv.conf", False),
        ("/usr/share/fonts/fonts.conf", False),
    ],
)
def test_a_config_counts_in_a_system_folder_unless_it_is_the_systems_own(path, counts):
    assert _is_no_setting(path) != counts


@of(UNDER_THE_FLAG)
def test_the_flags_hold_whether_or_not_the_script_has_the_callback(job):
    job.stop_after(11, "--save-every=0.001s")
    saves = job.events("save")
    assert len(saves) > 2
    assert all(job.place in event["path"] for event in saves)
    job.steps_made()
    output = job.run("--fresh").expect(0)
    assert (results(output), job.steps_made()) == unbroken(job.adapter)


@of(UNDER_THE_FLAG)
def test_a_run_folder_in_an_argument_is_the_same_command(job):
    job.stop_after(5, arguments=["--logs={run_dir}/logs"])
    assert "resuming after step 5" in job.run(arguments=["--logs={run_dir}/logs"]).expect(0)


@of(WITH_CALLBACK)
def test_a_run_of_the_callback_goes_on_with_a_run_folder_in_an_argument_or_the_flag(work, adapter):
    job, arguments = Job(work, adapter), ["--logs={run_dir}/logs"]
    job.stop_after(5, with_flag=False, arguments=arguments)
    assert "resuming after step 5" in job.stop_after(5, with_flag=False, arguments=arguments)
    output = job.run(arguments=arguments).expect(0)
    assert "resuming after step 10" in output
    assert results(output) == unbroken(adapter)[0]


def test_a_run_that_fresh_has_replaced_in_the_scripts_own_folder_stays_replaced(work):
    job, own = Job(work, "lightning-callback"), {"with_flag": False, "env": {"OWN_FOLDER": "own"}}
    job.stop_after(15, "--auto-resume", **own)
    job.stop_after(3, "--auto-resume", "--fresh", **own)
    shutil.rmtree(work / ".resil/resume")
    assert "resuming after step 3," in job.stop_after(2, **own)
    assert "resuming after step 5," in job.run(env=own["env"]).expect(0)


def test_a_finished_run_of_the_callback_names_a_data_file_that_has_changed(work):
    job = Job(work, "lightning-callback")
    for _ in range(2):
        assert results(job.run(with_flag=False).expect(0)) == unbroken("lightning")[0]
    work.write("data.txt", "2")
    output = job.run("--max-restarts=0", with_flag=False).expect(1)
    assert "data.txt has changed since this run finished" in output
    assert not results(output)


@of(FLAG_ALONE)
def test_a_save_on_the_timer_that_fails_is_told_and_training_goes_on(work, adapter):
    job = Job(work, adapter)
    work.write(
        "full_disk.py",
        """
        import errno, os, torch
        def fail(*args, **kwargs):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        save = torch.save
        torch.save = lambda value, file: (save if hasattr(file, "getvalue") else fail)(value, file)
        """,
    )
    output = job.run("--preload=full_disk", "--save-every=0.001s", faults="kill:7").expect(0)
    assert "No space left on device" in output
    assert "from a snapshot in memory" in output
    assert results(output) == unbroken(adapter)[0]


@of(UNDER_THE_FLAG)
def test_resil_checkpoints_lists_the_run(job):
    job.stop_after(11)
    listing = job.work.start(BIN / "resil", "checkpoints", job.place).expect(0)
    assert re.search(r"^11 ", listing, re.MULTILINE), listing
