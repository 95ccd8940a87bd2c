"""Under a Trainer, what the script keeps in its own objects comes back too."""

import os
import re
import shutil
import tempfile

import pytest

from harness import BIN
from resume import trainer_scripts as scripts

pytestmark = pytest.mark.thorough


def run(work, faults, *words):
    """Return the output of as many launches as it takes."""
    work.write("faults", faults)
    output, status = "", 75
    while status == 75:
        job = work.start(BIN / "resil", "launch", *words, "train.py", env={"OMP_NUM_THREADS": "1"})
        status, output = job.wait(), output + job.output
    assert status == 0, output
    assert all((work / fault).exists() for fault in faults.split())
    return output


def results(output):
    return sorted(re.findall(r"^RESULT.*", output, re.MULTILINE))


@pytest.mark.parametrize(
    ("script", "faults", "options"),
    [
        (scripts.LIGHTNING, "kill@5 notice@8 kill@15 kill@after", []),
        (scripts.LIGHTNING, "notice@5 notice@12v2 kill@13 kill@plain5", ["--overhead=1"]),
        (scripts.LIGHTNING, "kill@9 kill@15", ["--overhead=0", "--save-every=0.001s"]),
        (scripts.LIGHTNING, "kill@4 notice@7", ["--nproc-per-node=2"]),
        (scripts.REPLAY_BUFFER, "kill@3 notice@8 kill@15", ["--overhead=1"]),
        (scripts.REPLAY_BUFFER, "notice@2 kill@15", ["--overhead=1", "--nproc-per-node=2"]),
        (scripts.A_NEW_FOLDER, "notice@7 kill@11", ["--overhead=0"]),
        (scripts.TRANSFORMERS, "kill@5 notice@9 kill@15 kill@after", []),
        (scripts.TRANSFORMERS, "notice@6 notice@12v1 kill@13", ["--overhead=1"]),
        (scripts.TRANSFORMERS, "kill@9 kill@17", ["--overhead=0"]),
        (scripts.NO_LENGTH, "notice@8 notice@12 kill@15 kill@19", ["--overhead=1"]),
        (scripts.SHORT_LAST_STEP, "notice@2 kill@5 notice@6", ["--overhead=1"]),
        (scripts.SHORT_EPOCHS, "notice@6 notice@8 kill@13", ["--overhead=1"]),
        (scripts.REPEATED_HOOKS, "kill@3 notice@8 notice@11 kill@15", ["--overhead=1"]),
        (scripts.REPEATED_HOOKS, "notice@2 kill@8", ["--nproc-per-node=2"]),
        (scripts.NEW_OPTIMIZER, "kill@8 notice@9 kill@15", ["--overhead=1"]),
        (scripts.NEW_GROUP, "notice@8 notice@14", ["--overhead=0"]),
        (scripts.WARMED_UP, "kill@5 notice@8", ["--overhead=1"]),
        (scripts.WITH_PICKLES, "notice@5", ["--overhead=0"]),
        (scripts.STATEFUL_STREAM, "notice@v3", ["--overhead=0"]),
        (scripts.TUNED, "kill@5 notice@8", ["--overhead=1"]),
        (scripts.ACCUMULATING, "kill@5 notice@8", ["--overhead=0"]),
        (scripts.OWN_SAVE, "kill@3 notice@8 kill@16", ["--overhead=1"]),
        (scripts.OWN_SAVE, "notice@2 kill@7", ["--overhead=0", "--nproc-per-node=2"]),
        (scripts.ADAPTER, "kill@4 kill@10 notice@12", ["--overhead=1"]),
        (scripts.LIGHTNINGS_OPTIMIZERS, "notice@2 kill@7 notice@9 kill@14", ["--overhead=1"]),
        (scripts.LIGHTNINGS_OPTIMIZERS, "notice@7 kill@14", ["--overhead=0"]),
        (scripts.TRANSFORMERS_OPTIMIZERS, "notice@2 kill@7 notice@9 kill@14", ["--overhead=1"]),
        (scripts.TRANSFORMERS_LOOKAHEAD, "notice@2 kill@7 notice@9", ["--overhead=1"]),
        (scripts.LIGHTNINGS_LOOKAHEAD, "notice@2 kill@7 notice@9", ["--overhead=1"]),
        (scripts.DOUBLES, "notice@7", ["--overhead=0"]),
        (scripts.NO_OPTIMIZER, "kill@0.5 notice@1.3", ["--overhead=1"]),
        (scripts.CUT_STREAM, "kill@4 notice@6", ["--overhead=1"]),
        (scripts.BY_HAND, "kill@0.5 notice@1.3 kill@2.2", ["--overhead=1"]),
        (scripts.BY_HAND, "notice@1.1", ["--overhead=0", "--nproc-per-node=2"]),
        (scripts.EARLY_LOADER, "kill@3 notice@8", ["--overhead=1"]),
        (scripts.TUNED_LOADER, "kill@3 notice@8", ["--overhead=1"]),
        (scripts.TUNED_IN_PROCESS, "kill@3 notice@8", ["--overhead=1"]),
        (scripts.GRPO, "notice@2 kill@8", ["--overhead=1"]),
    ],
    ids=lambda value: next((name for name, one in vars(scripts).items() if one is value), None),
)
def test_it_ends_as_the_plain_run(work, script, faults, options):
    work.script(scripts.HEAD + script)
    expected = results(run(work, "", *(word for word in options if "nproc" in word)))
    for folder in ("out", "checkpoints"):
        shutil.rmtree(work / folder, ignore_errors=True)
    output = run(work, faults, "--auto-resume", *options)
    assert results(output) == expected != [], output
    assert "[resil] resuming after step" in output
    assert "after step 0" not in output
    for step in re.findall(r"stopped on a notice after step (\d+)", output):
        assert f"[resil] resuming after step {step}," in output
    assert "cannot save" not in output


@pytest.mark.parametrize(
    ("change", "named", "said"),
    [
        ("self.hash = __import__('hashlib').md5()", r"model\.hash \(a HASH\)", "the state lacks"),
        (
            "self.late = __import__('concurrent.futures').futures.Future()",
            r"how far \S*model\.late has come",
            "the state lacks",
        ),
        (
            "self.head = torch.nn.Linear(1, 1)",
            r"head\.bias \(a part that the model has gained",
            "head.bias",
        ),
    ],
)
def test_what_cannot_be_saved_is_named_and_not_resumed(work, change, named, said):
    work.script(scripts.HEAD + scripts.LIGHTNING.replace("self.beta += 1", change))
    work.write("faults", "notice@5")
    command = BIN / "resil", "launch", "--auto-resume", "--max-restarts=0", "train.py"
    assert re.search(f"cannot save {named}", work.start(*command).expect(75))
    again = work.start(*command)
    assert again.wait()
    assert said in again.output


@pytest.fixture
def other_disk(work):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        assert os.stat(folder).st_dev != os.stat(work.path).st_dev
        yield folder


def test_an_output_folder_on_another_disk_may_be_emptied_at_each_start(work, other_disk):
    work.script(scripts.HEAD + scripts.OWN_SAVE.replace('"out"', f'"{other_disk}/out"'))
    expected = results(run(work, ""))
    output = run(work, "notice@3 kill@12", "--auto-resume", "--overhead=0")
    assert results(output) == expected
    assert re.findall(r"resuming after step (\d+)", output)[0] == "3"


@pytest.mark.parametrize("option", ["", "save_only_model=True, "])
def test_the_best_checkpoint_outlasts_an_emptied_output_folder(work, option):
    work.script(scripts.HEAD + scripts.BEST_IS_FIRST.replace("use_cpu=", f"{option}use_cpu="))
    expected = results(run(work, ""))
    assert results(run(work, "notice@14", "--auto-resume")) == expected


def test_an_earlier_fold_gets_its_own_best_checkpoint_again(work):
    training = scripts.BEST_IS_FIRST[
        scripts.BEST_IS_FIRST.index("Reusing(model") : scripts.BEST_IS_FIRST.index('strike("after')
    ]
    second = (
        f"first = model.line.weight.tolist()\nshutil.rmtree('out')\nmodel = Model()\n{training}"
    )
    script = scripts.BEST_IS_FIRST.replace(training, training + second) + "report(first)"
    work.script(scripts.HEAD + script.replace("shutil.rmtree('out', ignore_errors=True)", ""))
    expected = results(run(work, ""))
    shutil.rmtree(work / "out")
    assert results(run(work, "kill@after", "--auto-resume")) == expected


def test_on_another_disk_its_loss_is_refused(work, other_disk):
    work.script(
        scripts.HEAD + re.sub("['\"]out['\"]", f'"{other_disk}/out"', scripts.BEST_IS_FIRST)
    )
    work.write("faults", "notice@14")
    command = BIN / "resil", "launch", "--auto-resume", "train.py"
    assert "cannot keep a link to the best checkpoint" in work.start(*command).expect(75)
    assert "checkpoint-6 has gone" in work.start(*command).expect(2)


def test_weights_that_the_trainer_does_not_load_are_refused_by_name(work):
    loading = "    def load_state_dict(self, *_):\n        pass\n    def forward("
    work.script(scripts.HEAD + scripts.OWN_SAVE.replace("    def forward(", loading))
    work.write("faults", "notice@5")
    command = BIN / "resil", "launch", "--auto-resume", "train.py"
    work.start(*command).expect(75)
    assert "has not loaded head.weight, head.bias as" in work.start(*command).expect(2)
    work.start(*command[:3], "--resume-anyway", "train.py").expect(0)


def test_data_that_has_no_place_is_named_and_not_resumed_in_mid_epoch(work):
    data = "torch.utils.data.DataLoader(torch.randn(24, 2), 4)"
    work.script(scripts.HEAD + scripts.REPEATED_HOOKS.replace(data, "torch.randn(6, 4, 2)"))
    work.write("faults", "notice@2")
    command = BIN / "resil", "launch", "--auto-resume", "train.py"
    assert "in the middle of a pass will be refused" in work.start(*command).expect(75)
    assert "Use a DataLoader" in work.start(*command).expect(2)
    work.start(*command[:3], "--resume-anyway", "train.py").expect(0)


def test_an_optimizer_of_another_class_is_named(work):
    made = "(torch.optim.SGD if self.current_epoch else torch.optim.Adam)("
    work.script(scripts.HEAD + scripts.NEW_OPTIMIZER.replace("torch.optim.Adam(", made))
    assert "cannot save the optimizer (SGD, which" in run(work, "", "--auto-resume")


@pytest.mark.parametrize(
    "script", [scripts.REPEATED_HOOKS, scripts.OWN_SAVE], ids=["lightning", "transformers"]
)
def test_the_step_after_a_snapshot_is_replayed(work, script):
    hidden = "os.path.getsize('hidden')"
    work.script(scripts.HEAD + script.replace(".square()", f".square().add({hidden})"))
    work.write("faults", "kill@5 kill@12"), work.write("hidden", "0")
    command = BIN / "resil", "launch", "--auto-resume", "--max-restarts=0", "train.py"
    work.start(*command).expect(137)
    work.write("hidden", "00")
    assert "differs from the first time: the loss was" in work.start(*command).expect(2)
    work.write("hidden", "0")
    output = work.start(*command).expect(137)
    assert "the same set-up, state, learning rates, loss and weights" in output


def test_a_module_that_no_snapshot_can_hold_resumes_from_its_checkpoints(work):
    work.script(scripts.HEAD + scripts.SPARSE)
    output = run(work, "notice@5", "--auto-resume")
    assert "taking no snapshots" in output
    assert "resuming after step 6," in output
