"""A run ends when its loop does, an edit is noticed and holds, and a lapse is loud."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from harness import BIN
from resume.running import (
    CORPUS,
    HERE,
    SCRIPT,
    results,
    resumable,
    start,
    steps_made,
    stopped,
)

pytestmark = pytest.mark.thorough

SET_UP = """
import logging, torch, toy
toy.seed()
model = toy.network()
optimizer = torch.optim.Adam(model.parameters(), 0.01)
def update():
    toy.update(model, optimizer, torch.randn(2, 4), 1)
"""


def script(work, text):
    work.script(SET_UP + work.write("train.py", text).read_text())


def edit(work, old, new):
    work.write("train.py", (work / "train.py").read_text().replace(old, new))


@pytest.mark.parametrize(
    ("loop", "status"),
    [
        (
            """
            try:
                for step in range(12):
                    update()
            except RuntimeError:
                logging.exception("it failed")
            """,
            75,
        ),
        (
            """
            for step in range(12):
                try:
                    update()
                except RuntimeError:
                    break
            """,
            75,
        ),
        (
            """
            def train_epoch():
                for _ in range(3):
                    update()
            for epoch in range(4):
                try:
                    ok = train_epoch() or True
                except Exception:
                    ok = False
                if not ok:
                    break
            """,
            75,
        ),
        (
            """
            for step in range(12):
                if step == 6 and not os.path.exists("paused"):
                    sys.exit(mark("paused"))
                update()
            """,
            0,
        ),
    ],
    ids=["logged", "broken off", "flagged", "exit 0"],
)
def test_a_loop_that_is_cut_short_is_not_finished(work, loop, status):
    script(work, loop)
    output = resumable(work, "train.py", faults="raise:7" * bool(status)).expect(status)
    assert "the run is not finished" in output
    assert "resuming after step" in resumable(work, "train.py").expect(0)
    assert 12 <= steps_made(work) <= 14


def test_an_exception_that_is_only_control_flow_ends_a_loop_well(work):
    script(
        work,
        """
        queue = list(range(5))
        while True:
            for name in ("old.pt", "older.pt"):
                try:
                    os.remove(name)
                except Exception:
                    break
            try:
                toy.plot()
            except Exception:
                pass
            try:
                queue.pop()
            except IndexError:
                break
            update()
        """,
    )
    assert "not finished" not in resumable(work, "train.py").expect(0)


def test_an_ended_loop_takes_its_limit_from_anywhere_and_never_starts_again_in_silence(work):
    script(work, "n = int(Path('n.txt').read_text())\nfor _ in range(n):\n    update()\n1 / 0")
    for limit, steps in (6, 6), (9, 4):
        work.write("n.txt", str(limit))
        resumable(work, "--max-restarts=0", "train.py").expect(1)
        assert steps_made(work) == steps
    work.start(BIN / "resil", "clean", "--state=failed", "--remove=checkpoints").expect(0)
    earlier, _ = sorted(work.path.rglob("step-0*"))
    shutil.rmtree(earlier)
    edit(work, "1 / 0", "")
    assert "no earlier state of it is left" in resumable(work, "train.py").expect(0)
    assert steps_made(work) == 0


@pytest.mark.parametrize(
    "loop",
    [
        "for epoch in range(LIMIT):\n    for _ in range(3):\n        update()",
        "n = 0\nwhile True:\n    update()\n    n += 1\n    if n >= 3 * LIMIT:\n        break",
    ],
    ids=["for", "break"],
)
def test_a_loop_that_had_ended_trains_on_when_its_limit_is_raised(work, loop):
    script(work, f"LIMIT = 2\n{loop}\ntoy.report(modle)")
    resumable(work, "--max-restarts=1", "train.py").expect(1)
    assert steps_made(work) == 6  # The restart has made none.
    edit(work, "modle", "model")
    edit(work, "LIMIT = 2", "LIMIT = 4")
    output = resumable(work, "train.py").expect(0)
    assert 6 <= steps_made(work) <= 7
    assert results(output) == results(start(work, "train.py").expect(0))


def test_a_first_phase_cannot_be_made_longer_once_the_second_has_state(work):
    script(work, "for a in range(4):\n    update()\nfor b in range(9):\n    update()")
    resumable(work, "train.py", faults="notice:8").expect(75)
    edit(work, "range(4)", "range(6)")
    assert "a later loop" in resumable(work, "train.py").expect(2)
    edit(work, "range(6)", "range(2 + 2)")
    assert "resuming after step 4" in resumable(work, "train.py").expect(0)


def test_a_variable_that_the_script_reads_is_a_setting(work):
    reads = """
toy.seed(int(os.getenv("SEED")))
def settings():
    copy = dict(os.environ)
    print([os.environ[name][:0] for name in sorted(os.environ)])
    return copy.get("KD_TEMP"), copy["SLURM_JOB_ID"]
settings()"""
    first = {"SEED": "1", "SLURM_JOB_ID": "1", "OTHER": "1"}
    stopped(work, SCRIPT.replace("toy.seed()", reads), env=first)
    later = {"SLURM_JOB_ID": "2", "OTHER": "2"}
    for name in ("SEED", "KD_TEMP"):
        output = resumable(work, "train.py", env=later | {"SEED": "1", name: "2"}).expect(2)
        assert f"the environment variable {name} has changed" in output
    assert "; verified" in resumable(work, "train.py", env=later | {"SEED": "1"}).expect(0)


@pytest.mark.parametrize(
    "schedule",
    ["StepLR(optimizer, 2, 0.5)", "OneCycleLR(optimizer, max_lr=0.01 * 2, total_steps=13)"],
)
def test_an_edited_rate_that_is_let_through_trains(work, schedule):
    def rates(output):
        return [float(rate) for rate in re.findall(r"^rate (.*)", output, re.MULTILINE)]

    script(
        work,
        f"""
        scheduler = torch.optim.lr_scheduler.{schedule}
        for step in range(12):
            print("rate", optimizer.param_groups[0]["lr"])
            update()
            scheduler.step()
        """,
    )
    faults = "notice:5 kill:4"
    resumable(work, "train.py", faults=faults).expect(75)
    edit(work, "0.01", "0.04")
    resumed = rates(resumable(work, "--resume-anyway", "train.py", faults=faults).expect(0))
    plain = rates(start(work, "train.py").expect(0))
    assert [*resumed[:4], *resumed[-3:]] == pytest.approx(plain[5:])


def test_an_edited_rate_holds_where_the_script_decays_it_by_hand(work):
    work.script("""
        import types, torch, toy
        lr, args, noise = 0.5, types.SimpleNamespace(lr=0.5), 0.25
        model = toy.network()
        optimizer = torch.optim.SGD(model.parameters(), lr)
        for step in range(6):
            lr, args.lr, noise = lr / 2, args.lr / 2, noise / 2
            optimizer.param_groups[0]["lr"] = lr
            toy.update(model, optimizer, *toy.points())
        print("at last", lr * 64, args.lr * 64, noise * 64)
    """)
    resumable(work, "train.py", faults="notice:3").expect(75)
    edit(work, "0.5", "0.25")
    assert "at last 0.25 0.25 0.25" in resumable(work, "--resume-anyway", "train.py").expect(0)


def test_a_damaged_record_of_a_step_is_named(work):
    stopped(work)
    (trace,) = work.path.glob(".resil/resume/*/loop-*/steps-0")
    trace.write_bytes(trace.read_bytes().replace(b'"step"', b'"stdp"', 1))
    assert "steps-0 is damaged" in resumable(work, "train.py").expect(0)


@pytest.mark.parametrize(
    ("options", "bad", "named"),
    [([], 6, range(6, 13)), ([], 12, [12]), (["--nonfinite=stop"], 6, [6])],
)
def test_weights_that_turn_nan_stop_the_job(work, options, bad, named):
    """By default most steps have no check, so it may be a later one that finds them."""
    script(
        work,
        f"""
        for step in range(1, 13):
            toy.update(model, optimizer, torch.randn(2, 4), 1 if step < {bad} else torch.nan)
        mark("saved")
        """,
    )
    output = resumable(work, *options, "train.py").expect(1)
    assert int(re.search(r"is not finite after step (\d+)", output)[1]) in named
    assert not (work / "saved").exists()


FULL_DISK = """
    import errno, resil.resume
    resil.resume.ignore(sys.modules[__name__])
    def fail(event, details):
        if event == "os.mkdir" and "{name}" in str(details[0]) and os.path.exists("full"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    sys.addaudithook(fail)
"""


@pytest.mark.parametrize(("name", "full_from"), [(".step-", 5), ("/loop-", 0)])
def test_a_save_that_fails_is_tried_again(work, name, full_from):
    work.write("full_disk.py", "    import os, sys" + FULL_DISK.format(name=name))
    script(
        work,
        f"""
        for step in range(200):
            mark("full") if step == {full_from} else step == 25 and os.remove("full")
            update()
        """,
    )
    words = "--preload=full_disk", "--save-every=0.001", "--run-dir=run", "train.py"
    assert "No space left" in resumable(work, *words, faults="notice:150").expect(75)
    assert work.events("save")[-1]["step"] == 150
    assert "No space left" in work.events("unprotected")[0]["problem"]


def test_an_error_of_resils_own_is_loud(work):
    script(
        work,
        """
        from resil.resume._checks.trace import Trace
        for step in range(9):
            if step == 4:
                Trace.begin = None
            update()
        """,
    )
    output = resumable(work, "--run-dir=run", "train.py").expect(0)
    assert "auto-resume is off for this loop: TypeError" in output
    assert "Traceback" in (work / "run/pod.log").read_text()
    assert "auto-resume is off" in work.start(BIN / "resil", "report", "run").expect(0)
    report = json.loads(work.start(BIN / "resil", "report", "--json", "run").expect(0))
    assert "TypeError" in report["unprotected"][0]


def test_globals_are_restored_from_inside_a_comprehension(work):
    """From Python 3.12 on, such a comprehension has no frame of its own."""
    work.script("""
        import torch, toy
        toy.seed()
        steps = 0
        def train(width):
            global steps
            model = toy.network(width)
            optimizer = torch.optim.Adam(model.parameters())
            for _ in range(6):
                steps += 1
                toy.update(model, optimizer, torch.randn(2, width), steps)
            return model
        toy.report(*[train(width) for width in (2, 3)], steps)
    """)
    output = resumable(work, "train.py", faults="kill:9").expect(0)
    assert "; verified" in output
    assert results(output) == results(start(work, "train.py").expect(0))


@pytest.mark.cold
def test_resil_may_be_installed_into_any_folder(work):
    """It is laid out as `pip install --target` leaves it, beside another package."""
    for source in Path(__file__).parents[2].glob("packages/*/src/resil"):
        shutil.copytree(source, work / "target/resil", dirs_exist_ok=True)
    work.write("target/meter/__init__.py", "counts = []")
    for name in ("resil", "meter"):
        work.write(f"target/{name}-0.2.0.dist-info/RECORD", f"{name}/__init__.py,,\n")
    script(work, "import meter\nfor step in range(9):\n    meter.counts += [update()]")
    paths = ":".join(map(str, [work / "target", HERE, CORPUS]))
    command = sys.executable, "-m", "resil.cli", "launch", "--auto-resume", "train.py"
    work.start(*command, env={"PYTHONPATH": paths}).expect(0)
    exported = work.start(BIN / "resil", "checkpoints", "--export=model.pt").expect(0)
    assert "wrote step 9" in exported
    listing = work.start(BIN / "resil", "checkpoints").expect(0)
    assert not re.search(r"^(meter|resil)\.", listing, re.MULTILINE)


def test_ranks_that_lose_each_other_and_train_on_say_so(work):
    work.script("""
        import torch, toy
        torch.distributed.init_process_group("gloo")
        model = toy.network()
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(60 if rank() else 6):
            toy.update(model, optimizer, *toy.points())
            if step == 4 and not rank():
                raise SystemExit
    """)
    output = resumable(work, "--nproc-per-node=2", "train.py").expect(0)
    assert "auto-resume is off for this loop: lost the connection" in output


def test_a_trainer_has_the_same_end_and_the_same_variables(work):
    source = (CORPUS / "with_lightning.py").read_text()
    source = source.replace("toy.seed()", "toy.seed(int(os.environ['SEED']))")
    catch = "import contextlib\nwith contextlib.suppress(RuntimeError):\n    trainer.fit("
    work.script(source.replace("trainer.fit(", catch))
    output = resumable(work, "train.py", faults="raise:9", env={"SEED": "1"}).expect(75)
    assert "the run is not finished" in output
    assert "SEED has changed" in resumable(work, "train.py", env={"SEED": "2"}).expect(2)
