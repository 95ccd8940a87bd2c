import json
from pathlib import Path

import pytest

from harness import BIN
from resil.core.metrics import latest_metrics, read_metrics


def values(folder, name):
    return [(point.step, point.value) for point in read_metrics([folder])[name]]


def test_steps_that_are_redone_replace_their_values_and_only_rank_0_counts(work):
    work.script("""
        from resil.core import log_metrics
        attempt() or log_metrics(0, {"rare": 7})
        for step in range(300 if attempt() else 1, 401 if attempt() else 501):
            log_metrics(step, loss=attempt() + 10 * rank(), **{"a \\"b\\"": float("nan")})
        if not attempt():
            ready()
            await_mark("ready-0-0")
            sys.exit(3) if rank() == 0 else idle()
    """)
    work.launch("--nproc-per-node=2", "--max-restarts=1", "train.py").expect(0)
    assert values(work / "run", "loss") == [(step, step >= 300) for step in range(1, 401)]
    assert repr(latest_metrics(work / "run")[1]) == repr(
        {"rare": 7.0, "loss": 1.0, 'a "b"': float("nan")}
    )
    assert latest_metrics(work / "run")[0] == 400
    for file in work.path.glob("run/metrics/*"):
        for line in file.read_text().splitlines():
            json.loads(line, parse_constant=pytest.fail)


def test_with_no_launcher_the_same_command_has_one_folder(work):
    work.script("""
        from resil.core import log_metrics
        log_metrics(int(os.environ["STEP"]), loss=0.25)
        log_metrics(9, loss="low")
    """)
    for step in "12":
        assert "but loss is a str" in work.python("train.py", env={"STEP": step}).expect(1)
    assert values(work / ".resil/runs/latest", "loss") == [(1, 0.25), (2, 0.25)]
    assert "0.25" in work.start(BIN / "resil", "report", "--html=page.html").expect(0)
    assert "<polyline" in (work / "page.html").read_text()


def test_a_folder_that_cannot_be_written_stops_nothing(work):
    work.script("from resil.core import log_metrics\nlog_metrics(1, a=1)\nlog_metrics(2, a=1)")
    output = work.python("train.py", env={"RESIL_RUN_DIR": "train.py/x"}).expect(0)
    assert output.count("no metrics are kept") == 1


def test_stored_metrics_of_format_1():
    sample = Path(__file__).parents[1] / "samples/results-v1"
    assert values(sample, "loss") == [(1, 2.0), (2, 1.5)]
    assert latest_metrics(sample) == (2, {"loss": 1.5, "val/acc": 0.25})
