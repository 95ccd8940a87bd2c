"""Run the same small training under each adapter to the Session, on disk or in a store."""

import re
import tempfile
from functools import cache
from pathlib import Path

import fsspec

from harness import Workspace
from resil.core import read_events
from resume.running import results, start, take_steps

SCRIPTS = Path(__file__).parent / "scripts"
STEPS = 24
# Each has its script, and that one's arguments.
ADAPTERS = {
    "loop": ["loop.py"],
    "checkpointer": ["checkpointer.py"],
    "lightning": ["with_lightning.py"],
    "lightning-callback": ["with_lightning.py", "callback"],
    "transformers": ["with_transformers.py"],
    "transformers-callback": ["with_transformers.py", "callback"],
}
_WEIGHTS = re.compile(
    r"(?:step|checkpoint)-0*(\d+)[^/]*(\.ckpt|/__0_\d+\.distcp|/model\.safetensors)$"
)


class Job:
    def __init__(self, work, adapter, bucket=None):
        self.work, self.adapter, self.bucket = work, adapter, bucket
        self.place = f"{bucket.url}/state" if bucket else "state"
        for name in ("common.py", ADAPTERS[adapter][0]):
            work.write(name, (SCRIPTS / name).read_text())
        work.write("config.json", '{"rate": 0.001}')
        work.write("data.txt", "1")

    def run(self, *options, faults="", arguments=(), with_flag=True, env=None):
        for file in self.work.path.glob("fired-*"):
            file.unlink()
        if with_flag and self.adapter != "checkpointer":
            options = "--auto-resume", f"--checkpoint-dir={self.place}", *options
        words = "--max-restarts=3", *options, *ADAPTERS[self.adapter], *arguments
        return start(self.work, *words, faults=faults, env={"PLACE": self.place, **(env or {})})

    def stop_after(self, steps, *options, **keywords):
        return self.run(*options, faults=f"notice:{steps}", **keywords).expect(75)

    def steps_made(self):
        """Return the digests of the weights after each step since this was last asked."""
        return take_steps(self.work).get("steps-0", [])

    def events(self, name):
        """Return those of the latest launch."""
        folder = max((self.work / ".resil/runs").glob("2*"), key=lambda f: f.stat().st_ctime_ns)
        return [event for event in read_events(folder) if event["event"] == name]

    @property
    def files(self):
        return self.bucket.files if self.bucket else fsspec.filesystem("file")

    def weight_files(self):
        """Return the largest file of weights in each checkpoint, the newest last."""
        sizes = self.files.du(self.bucket.name if self.bucket else self.work.path, total=False)
        found = (match for match in map(_WEIGHTS.search, sorted(sizes, key=sizes.get)) if match)
        by_step = {int(match[1]): match.string for match in found}
        return [by_step[step] for step in sorted(by_step)]


@cache
def unbroken(adapter):
    """Return the result and the steps of a run with no fault and no --auto-resume."""
    with tempfile.TemporaryDirectory() as folder:
        job = Job(work := Workspace(Path(folder)), adapter.removesuffix("-callback"))
        output = job.run(with_flag=False).expect(0)
        assert not work.close()
        steps = job.steps_made()
        assert len(steps) == STEPS
        return results(output), steps
