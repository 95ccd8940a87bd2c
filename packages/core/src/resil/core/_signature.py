"""Every signature is computed here. Stored runs are found by them, so none may change."""

import hashlib
import json
import os
from collections.abc import Sequence

_LENGTH = 12


def signature(script: str | os.PathLike[str], args: Sequence[str]) -> str:
    """A short name for an experiment, which stays the same in every release.

    Two spellings of the script's path are the same, and so are `--lr 1` and `--lr=1`. Order
    counts, because a later argument can override an earlier one.
    """
    words: list[str] = []
    for arg in args:
        name, equals, value = arg.partition("=")
        # `--a=--b` gives --a a value, while `--a --b` is two options; after `--` all is literal.
        is_pair = name.startswith("--") and equals and not value.startswith("--")
        words += [name, value] if is_pair and "--" not in words else [arg]
    text = json.dumps([os.path.realpath(script), *words])
    return hashlib.sha256(text.encode()).hexdigest()[:_LENGTH]


def signature_on_any_machine(script: str, args: Sequence[str]) -> str:
    """For a run in a store, whose next machine may have the script in another folder."""
    return signature(f"/{os.path.basename(script)}", args)


def signature_in_project(script: str, args: Sequence[str]) -> str:
    """One that stays the same when the working folder moves, with all that is in it."""
    project = os.path.join(os.getcwd(), "")
    path, *words = (word.replace(project, "/./") for word in (os.path.realpath(script), *args))
    return signature(path, words)


def signature_of_experiment(kind: str, target: str, args: Sequence[str], name: str | None) -> str:
    """For `resil submit`. That of a script with no name is its plain signature."""
    marks = []  # No argument can hold a NUL, so these cannot be mistaken for one.
    if kind != "script":
        marks.append(f"\0{kind}")
    if name:
        marks.append(f"\0name {name}")
    return signature(target, [*args, *marks])
