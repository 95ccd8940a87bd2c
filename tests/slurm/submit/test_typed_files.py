"""Grids and settings as people really type them."""

import re
import subprocess

import pytest

from resil.core import UsageError
from resil.core.settings import Settings
from resil.slurm._submit.settings import SubmitDefaults
from resil.slurm._submit.sweeps import expand


@pytest.mark.parametrize(
    "typed",
    [
        "--lr 1  # the best so far, isn't it",
        "colour=#fff '#a' \\#b",
        '$HOME/a ${HOME}b "$TWO" $TWO \'$HOME\' \\$HOME "\\$HOME" cost=5$',
        "~ ~/a data=~/a --data=~/a '~' ~no-such-key",
        "--lr 1 \\\n    --seed 2",
        "'a \u201cb\u201d' \"it\u2019s\" 'a;' \"|\" '' a\\ b",
    ],
)
def test_a_line_of_a_grid_means_what_it_does_to_a_shell(tmp_path, monkeypatch, typed):
    monkeypatch.setenv("TWO", 'a "b')
    said = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {typed}"], text=True)
    for text in (typed, f"\ufeff{typed} \n\n".replace("\n", " \r\n")):
        (tmp_path / "grid").write_bytes(text.encode())
        assert expand([], tmp_path / "grid") == [said.split("\0")[:-1]]


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("--name \u201ca b\u201d", "line 2: \u201c is a word processor's quote"),
        ("\u2013lr 1", "line 2: \u2013 is a word processor's dash"),
        ("python train.py --lr 1", "line 2: it begins with python"),
        ("./train.py --lr 1", "line 2: it begins with ./train.py"),
        ("--data $NO_SUCH/a", "line 2: $NO_SUCH is not set"),
        ("--seed $(date)", "line 2: resil runs no command"),
        ("--lr 1 > log", "line 2: only a shell can carry out >"),
        ("uv run train.py --lr 1", "line 2: it begins with uv"),
        ("--out ${OUT:-here}", "line 2: only a shell can carry out"),
        ("--lr 1 \\\n# --wd 2 \\\n--seed 3", "line 3: a comment would end the line"),
        ("--lr 1 &", "line 2: only a shell can carry out &"),
        ("--name 'a", "line 2: it has no closing quotation"),
        ("--lr 1 \\", "the last line ends in a backslash"),
    ],
)
def test_a_line_that_would_be_misread_is_named(tmp_path, typed, message):
    (tmp_path / "grid").write_text(f"--lr 2\n{typed}\n", "utf-8")
    with pytest.raises(UsageError, match=re.escape(message)):
        expand([], tmp_path / "grid", "train.py")


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("timeout_min = 60", 'write time = "60m"'),
        ("mem_gb = 64", 'write mem = "64G"'),
        ('slurm_partition = "a"', "did you mean 'partition'"),
        ("time = \u201c12h\u201d", "the straight kind"),
    ],
)
def test_a_hint_leads_to_what_was_meant(tmp_path, typed, message):
    (tmp_path / "resil.toml").write_text(typed, "utf-8")
    with pytest.raises(UsageError, match=message):
        SubmitDefaults(Settings(start=str(tmp_path)), None)
