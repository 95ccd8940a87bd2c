"""The script's own modules get their marks, whatever is in them, and get them quickly."""

import re

import pytest

from resume.running import results, resumable, start

TRAINER = """
import torch, toy
{decorator}
def train():
    toy.seed()
    model = toy.network()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for x, y in torch.utils.data.DataLoader(toy.Noisy(), 8):
        toy.update(model, optimizer, x, y)
"""
FOUND = "found the loop at trainer.py"
# It prints the name of each module of the project that is parsed.
WATCH = """
import ast
parse = ast.parse
def watched(source, *args, **kwargs):
    if isinstance(source, bytes) and source.startswith(b"# "):
        print("parsed", source.split()[1].decode())
    return parse(source, *args, **kwargs)
ast.parse = watched
"""


@pytest.fixture
def run(work):
    """Return a function that runs a project from its start, and returns the output."""
    work.write("watch.py", WATCH)
    work.write("trainer.py", "# trainer" + TRAINER.format(decorator=""))
    work.write("loopless.py", "# loopless\nNAME = 'nothing for a while'")
    work.write("harmless.py", "# harmless\nfor n in range(3):\n    str(n)")
    work.script("import watch, loopless, harmless, trainer\ntrainer.train()")
    env = {"XDG_CACHE_HOME": str(work / "cache")}
    return lambda: resumable(work, "--fresh", "train.py", env=env).expect(0)


def parsed(output):
    return set(re.findall(r"parsed (\w+)", output))


def test_a_second_start_parses_only_the_module_that_trains(work, run):
    assert {"harmless", "trainer"} <= parsed(run())
    output = run()
    assert parsed(output) == {"trainer"}
    assert FOUND in output
    assert not (work / "cache/resil/__pycache__").stat().st_mode & 0o077

    work.write("trainer.py", "# trainer\n" + TRAINER.format(decorator=""))
    assert f"{FOUND}:9" in run()


def test_a_damaged_cache_is_written_again(work, run):
    run()
    entries = list((work / "cache/resil/__pycache__").iterdir())
    assert entries
    for entry in entries:
        entry.write_bytes(entry.read_bytes().replace(b"update", b"upXate")[:-1])
    assert FOUND in run()
    assert parsed(run()) == {"trainer"}


def test_a_cache_that_others_can_write_is_not_used(work, run):
    run()
    (work / "cache/resil/__pycache__").chmod(0o777)
    output = run()
    assert "harmless" in parsed(output)
    assert "XDG_CACHE_HOME" in output


def test_a_cache_that_cannot_be_made_only_costs_time(work, run):
    work.write("cache", "a file in its way")
    output = run()
    assert FOUND in output
    assert output.count("XDG_CACHE_HOME") == 1


def test_a_copy_of_a_module_has_its_own_file_name(work, run):
    run()
    work.write("twin.py", (work / "trainer.py").read_text())
    work.script("import trainer, twin\ntwin.train()")
    assert "found the loop at twin.py" in run()


def test_only_the_name_of_a_decorator_can_say_that_it_compiles(work):
    decorator = "import click\n@click.command(help='Training script')\n"
    decorator += "@click.option('--kernel-size', expose_value=False)"
    work.write("trainer.py", TRAINER.format(decorator=decorator))
    work.script("import trainer\ntrainer.train()")
    assert FOUND in resumable(work, "train.py").expect(0)


GRID = """
toy.seed()
model = toy.network()
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for epoch in range(2):
    for x, y in torch.utils.data.DataLoader(toy.Noisy(), 8, shuffle=True):
        with torch.enable_grad():
            toy.update(model, optimizer, x * scale, y)
toy.report(model)
"""


@pytest.mark.parametrize("file", ["train.py", "grid.py"])
def test_a_nest_too_deep_for_all_its_marks_is_still_protected(work, file):
    heads = ["def run():", "for scale in (1, 2):", *(f"for level_{n} in [0]:" for n in range(9))]
    lines = [" " * depth + head for depth, head in enumerate(heads)]
    lines += [" " * len(heads) + line for line in GRID.splitlines()]
    work.write("train.py", "import grid\ngrid.run()")
    work.write(file, "\n".join(["import torch, toy", *lines, "__name__ == 'grid' or run()"]))
    expected = results(start(work, "train.py").expect(0))
    steps = len((work / "steps-0").read_text().split())
    output = resumable(work, "train.py", faults=f"notice:{steps - 3}").expect(75)
    assert f"{file}:3" in output
    (work / "steps-0").unlink()
    output += resumable(work, "train.py").expect(0)
    assert set(results(output)) == set(expected)
    assert len((work / "steps-0").read_text().split()) < steps / 2
