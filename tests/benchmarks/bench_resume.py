"""What --auto-resume costs a loop of pure Python."""

import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from harness import BIN, EXAMPLES, Workspace

AUTO = BIN / "resil", "launch", "--auto-resume", "--max-restarts=99"
FUNCTIONS = """
def only_builtins(text, vocabulary):
    numbers, found = vocabulary.numbers, []
    for word in text.split():
        for start in range(0, len(word), 2):
            found.append(numbers.setdefault(word[start : start + 2], len(numbers)))
def with_calls(text, vocabulary):
    found = []
    for word in text.split():
        for start in range(0, len(word), 2):
            found.append(vocabulary.number(word[start : start + 2]))
"""
# resil does not rewrite what `exec` is given, so both kinds can take turns in one process.
TOKENIZER = f"""
import time, torch
from pydoc_data.topics import topics
class Vocabulary:
    numbers = {{}}
    def number(self, word):
        return self.numbers.setdefault(word, len(self.numbers))
{FUNCTIONS}
exec({FUNCTIONS!r}, plain := {{}})
text = " ".join(topics.values())
def seconds(encode):
    began = time.perf_counter()
    encode(text, Vocabulary())
    return time.perf_counter() - began
functions = only_builtins, plain["only_builtins"], with_calls, plain["with_calls"]
rounds = [[seconds(each) for each in functions] for _ in range(31)]
print("seconds", *(sorted(times)[15] for times in zip(*rounds)))
"""


@contextmanager
def started(launcher, script, *args, ranks=2):
    with tempfile.TemporaryDirectory(prefix="resume-") as folder:
        work = Workspace(Path(folder))
        work.write("train.py", script)
        env = {"PYTHONPATH": str(EXAMPLES), "OMP_NUM_THREADS": "1"}
        try:
            yield (
                work,
                work.start(*launcher, f"--nproc-per-node={ranks}", "train.py", *args, env=env),
            )
        finally:
            work.close()


def tokenizer_s():
    with started(AUTO, TOKENIZER, ranks=1) as (_, job):
        return [float(each) for each in job.expect(0).partition("seconds")[2].split()[:4]]


def rows():
    yield "Measure", "`--auto-resume`", "Beside", "Difference"
    times = tokenizer_s()
    for index, name in enumerate(("calls only built-ins", "calls a method of another object")):
        ours, theirs = times[2 * index : 2 * index + 2]
        cells = f"{ours * 1e3:.1f} ms", f"{theirs * 1e3:.1f} ms unmarked"
        yield f"A tokenizer that {name}", *cells, f"{ours / theirs - 1:+.1%}"
