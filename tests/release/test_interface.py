"""What a release's user docs show is still there, and means the same. More may have been added."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from harness import DEADLINE_S, RELEASE, is_part_of

RELEASED = json.loads((RELEASE / "interface.json").read_text())


@pytest.fixture(scope="module")
def current(tmp_path_factory):
    command = [sys.executable, Path(__file__).with_name("interface.py")]
    folder = tmp_path_factory.mktemp("project")
    return json.loads(subprocess.check_output(command, cwd=folder, timeout=DEADLINE_S))


def takes_the_same_calls(then, now):
    if not (isinstance(then, list) and isinstance(now, list)):
        return then == now
    positional = [[name for name, kind, _ in each if "POSITIONAL" in kind] for each in (then, now)]
    later = {name: (kind, default) for name, kind, default in now}
    return (
        positional[1][: len(positional[0])] == positional[0]
        and all(
            name in later and later[name][0] == kind and default in (None, later[name][1])
            for name, kind, default in then
        )
        and all(default for name, _, default in now if name not in [each[0] for each in then])
    )


def takes_the_same_words(then, now):
    """A command's only argument may have become optional, or may now be repeated."""
    if not (len(then) == 1 and isinstance(then[0], list)):
        return is_part_of(then, now)
    ((required, count),) = then
    return now in ([[each, many]] for each in (required, False) for many in (count, -1))


def test_the_interface_of_the_first_release(current):
    """One test, since describing the interface imports Lightning and transformers."""
    checks = {"names": takes_the_same_calls, "flags": takes_the_same_words}
    broken = {
        key: (then, current[part].get(key, "gone"))
        for part, entries in RELEASED.items()
        for key, then in entries.items()
        if not checks.get(part, is_part_of)(then, current[part].get(key, "gone"))
    }
    assert not broken


@pytest.mark.parametrize(
    ("now", "is_kept"),
    [
        ([["a", "POSITIONAL_OR_KEYWORD", "None"], ["b", "KEYWORD_ONLY", "1"]], True),
        ([["a", "POSITIONAL_OR_KEYWORD", None], ["b", "KEYWORD_ONLY", "2"]], False),
        ([["a", "KEYWORD_ONLY", None], ["b", "KEYWORD_ONLY", "1"]], False),
        ([["a", "POSITIONAL_OR_KEYWORD", None]], False),
        ("gone", False),
    ],
)
def test_the_comparison_of_signatures(now, is_kept):
    then = [["a", "POSITIONAL_OR_KEYWORD", None], ["b", "KEYWORD_ONLY", "1"]]
    assert takes_the_same_calls(then, now) == is_kept
