"""Train a tiny model on this machine's GPUs, and drill it with a kill, a hang and a notice."""

import json
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from resil.core.text import counted, format_duration
from resil.doctor._finding import Finding

_SCRIPT = Path(__file__).with_name("_script.py")
_FAULTS = {"kill": "a kill", "hang": "a hang", "preempt": "a notice"}
_LIMIT_S = 300
_STOP_S = 60


def drill() -> Iterator[Finding]:
    home = Path(tempfile.mkdtemp(prefix="resil-doctor-"))
    shutil.copy(_SCRIPT, home / "train.py")  # --auto-resume does not look into a library.
    findings = []
    for finding in _drill_in(home):
        findings.append(finding)
        yield finding
    if all(finding.verdict != "problem" for finding in findings):
        shutil.rmtree(home)


def _drill_in(home: Path) -> Iterator[Finding]:
    report = f"Report it, with the logs in {home}."
    try:
        devices = json.loads(_run(home, "train.py", "--describe"))
        gpus = devices["gpus"]
        yield _describe(**devices)
        ranks, faults = min(len(gpus), 2) or 2, f"--faults={','.join(_FAULTS)}"
        words = ["drill", "--json", "--no-settings", "--auto-resume", f"--nproc-per-node={ranks}"]
        results = json.loads(_run(home, "-m", "resil.cli", *words, "--yes", faults, "train.py"))
    except RuntimeError as error:
        yield Finding("training", str(error), "problem", f"If torch itself works here: {report}")
        return
    place = f"{counted(ranks, 'rank')} on {'NCCL' if gpus else 'gloo'}"
    for result in results["faults"]:
        fault = _FAULTS[result["fault"]]
        if result["passed"] and result["recovered"]:
            lost = format_duration(result["seconds_lost"] or 0)
            yield Finding("training", f"{place} lost {lost} to {fault}; result: {result['result']}")
        else:
            text = f"{place} did not survive {fault}: {result['cause']}"
            yield Finding("training", text, "problem", report)


def _describe(gpus: list[str], cuda: str | None, nccl: str | None) -> Finding:
    if gpus:
        kinds = ", ".join(f"{gpus.count(name)} x {name}" for name in dict.fromkeys(gpus))
        return Finding("GPUs", f"{kinds}, with CUDA {cuda} and NCCL {nccl}")
    if not Path("/dev/nvidiactl").exists():
        return Finding("GPUs", "there is none, so the CPU is tried")
    advice = "Check CUDA_VISIBLE_DEVICES, and that torch is a CUDA build which suits the driver."
    return Finding("GPUs", "there is a driver, but torch sees no GPU", "warning", advice)


def _run(home: Path, *words: str) -> str:
    """Return the JSON that the command prints last, or raise RuntimeError with its last words."""
    with (home / "doctor.log").open("a") as log:
        process = subprocess.Popen(
            [sys.executable, *words], cwd=home, stdout=subprocess.PIPE, stderr=log, text=True
        )
    try:
        output = process.communicate(timeout=_LIMIT_S)[0]
    except subprocess.TimeoutExpired:
        raise RuntimeError(f"waited {format_duration(_LIMIT_S)} for a tiny job") from None
    finally:
        if process.poll() is None:
            process.send_signal(signal.SIGINT)
            process.wait(_STOP_S)
    if not (last := "".join(output.splitlines()[-1:])).startswith("{"):
        lines = (home / "doctor.log").read_text(errors="replace").splitlines()
        raise RuntimeError(f"a tiny job failed: {''.join(lines[-1:])[:300]}")
    return last
