"""Grids and settings as people really type them."""

import json
import re
import subprocess
import textwrap

import pytest

from resil.core import UsageError
from resil.core.settings import Settings
from resil.slurm import Shepherd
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
        ("- --lr 1", "line 2: it begins with the bullet -"),
        ("\u2022 lr=1", "line 2: it begins with the bullet"),
        ("2. --lr 1", "line 2: it begins with the bullet 2."),
        ("--------", "line 2: it is a rule"),
        ("lr=0.001, seed=1", "line 2: lr=0.001, has a comma"),
        ("lr=0.001,seed=1", "line 2: lr=0.001,seed=1 has a comma"),
        ("lr = 0.001", "line 2: = would be an argument"),
        ("lr: 0.001", "line 2: lr: would be an argument"),
        ("--lr \u200b1", "line 2: it has the hidden character U+200B"),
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


def grid(tmp_path, text):
    (tmp_path / "grid").write_text(text, "utf-8")
    return expand([], tmp_path / "grid")


@pytest.mark.parametrize(
    "typed",
    ["lr\tmodel\nhigh\tvit", "lr  model\n1e-3  vit", "lr,seed\n0.1,1", "My sweep\n--lr 1\n--lr 2"],
)
def test_a_pasted_table_or_a_title_is_refused(tmp_path, typed):
    with pytest.raises(UsageError, match="line 1: it looks like a title or a table's heading"):
        grid(tmp_path, typed)


@pytest.mark.parametrize(
    "typed",
    [
        "cifar resnet\nmnist vit",
        "cifar 1\nmnist 2",
        "baseline\n--lr 1",
        "--opts a=1,b=2 dims=[1,2] gpus=0,1 url=s3://a\n--input -",
    ],
)
def test_what_only_resembles_a_table_or_a_list_is_taken(tmp_path, typed):
    assert grid(tmp_path, typed) == [line.split() for line in typed.split("\n")]


def test_two_grids_can_be_joined_with_their_byte_order_marks(tmp_path):
    assert grid(tmp_path, "\ufeff--lr 1\n\ufeff--lr 2\n") == [["--lr", "1"], ["--lr", "2"]]


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("--lr 1\n" * 10_001 + "'", "over 10,000 experiments"),
        (json.dumps(10_001 * ["--lr 1"]), "over 10,000 experiments"),
        ("--a-rather-long-name " * 10 + "\\\n" + "a" * 100_000, "over 100,000 characters"),
        ("[" * 40 + "]" * 40, "over 32 levels"),
        ("[" * 100_000, "over 32 levels"),
        ('[{"lr": 1, "lr": 2}]', "the key 'lr' twice"),
    ],
    ids=range(6),
)
def test_a_grid_has_limits(tmp_path, typed, message):
    with pytest.raises(UsageError, match=message):
        grid(tmp_path, typed)


def test_the_order_of_keys_in_a_json_grid_makes_no_second_experiment(work, local):
    work.script("pass")
    (first,) = local.submitted("--wait", "train.py", "seed=1", "lr=2")  # So did earlier releases.
    rows = [{"lr": 2, "seed": 1}, {"a": 1, "b": 2}, {"b": 2, "a": 1}]
    work.write("grid.json", json.dumps(rows))
    jobs = local.submitted("--grid=grid.json", "train.py")
    assert [job["submitted"] for job in jobs] == [False, True]
    assert jobs[0]["signature"] == first["signature"]
    work.await_no_process()
    local.submit("--fresh", "--wait", "--sweep=lr=2", "--sweep=seed=1", "train.py")
    assert "submitted 0 of 2" in local.submit("--grid=grid.json", "train.py")


@pytest.mark.parametrize(
    ("imports", "one", "other", "same"),
    [
        ("hydra", "lr=1 +seed=2 model.a=1 model.b=2", "model.b=2 +seed=2 model.a=1 lr=1", True),
        ("hydra", "lr=1 lr=2", "lr=2 lr=1", False),
        ("hydra", "db={a:1} db.a=2", "db.a=2 db={a:1}", False),
        ("hydra", "+data=small +model=vit", "+model=vit +data=small", False),
        ("sys", "resize=2 crop=3", "crop=3 resize=2", False),
    ],
)
def test_hydras_overrides_are_the_same_in_any_order_that_means_the_same(
    work, imports, one, other, same
):
    script, shepherd = work.script(f"import {imports}"), Shepherd(work / "root")
    work.write("conf/data/small.yaml", ""), work.write("conf/model/vit.yaml", "")
    sigs = {shepherd.get_sheep_from_argv([script, *line.split()]).sig for line in (one, other)}
    assert len(sigs) == (1 if same else 2)


@pytest.mark.parametrize(("line", "status"), [("true", 0), ("source missing/activate", 1)])
def test_a_setup_of_several_lines_ends_at_the_first_that_fails(work, local, line, status):
    work.script('mark("seen", os.environ["X"] + open("notes").read())')
    setup = f"""
        # This sets things up.
        if true; then
            export X=\\
        "a
        b"
        fi
        cat > notes <<END
        false
        END
        {line}
        echo done
    """
    local.submit(f"--setup={textwrap.dedent(setup)}", "--wait", "train.py", status=status)
    assert status or (work / "seen").read_text() == "a\nbfalse\n"
