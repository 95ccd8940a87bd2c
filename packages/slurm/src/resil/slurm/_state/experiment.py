"""An experiment: a command, its signature, and the files that it depends on."""

import hashlib
import os
import re
import stat
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache
from typing import Literal

from msgspec import Struct

from resil.core import UsageError
from resil.core._signature import signature_of_experiment
from resil.slurm._state.config_folders import ConfigFolders, config_files_in
from resil.slurm._state.results import call_arguments

_LARGEST_HASHED = 1 << 20
_KEY_VALUE = re.compile(r"[+~]{0,2}([\w./@-]+)=")
_NEGATIVE_NUMBER = re.compile(r"-\.?\d")

Kind = Literal["script", "module", "function", "command", "call"]
LEADS: dict[str, Kind] = {"-m": "module", "--no-python": "command", "--call": "call"}


class Experiment(Struct, frozen=True, kw_only=True, omit_defaults=True):
    sig: str
    kind: Kind
    target: str
    args: list[str]
    signed_args: list[str] = []  # If its keys first came in another order, that gave `sig`.
    cwd: str
    name: str | None = None
    files: dict[str, str] = {}
    configs: dict[str, str] = {}  # No argument names these files, but the script reads them.
    declared_configs: list[str] = []  # --config-files has named these of the files.
    env: dict[str, str] = {}  # These variables are no part of the signature.
    has_moved: bool = False  # Its project was in another folder when it got its signature.


class Fingerprints:
    """Tells whether files have changed. It caches, as a sweep's experiments name the same files."""

    def __init__(self) -> None:
        self._known: dict[str, str | None] = {}
        self.config_folders = cache(ConfigFolders)

    def of(self, path: str, cwd: str) -> str | None:
        """Return a small file's hash, the real path of anything else, or None if it is missing."""
        path = os.path.join(cwd, os.path.expanduser(path))
        if path not in self._known:
            self._known[path] = None
            with suppress(OSError, ValueError):
                status = os.stat(path)
                self._known[path] = f"at {os.path.realpath(path)}"
                if stat.S_ISREG(status.st_mode) and status.st_size <= _LARGEST_HASHED:
                    with open(path, "rb") as file:
                        self._known[path] = hashlib.sha256(file.read()).hexdigest()[:32]
        return self._known[path]

    def changed(self, files: dict[str, str], cwd: str) -> list[str]:
        return [path for path, was in files.items() if self.of(path, cwd) != was]

    def of_all(self, paths: Iterable[str], cwd: str) -> dict[str, str]:
        return {path: found for path in paths if (found := self.of(path, cwd))}


def describe_experiment(
    argv: Sequence[str | os.PathLike[str]],
    name: str | None,
    ignore: Collection[str],
    config_files: Collection[str | os.PathLike[str]],
    fingerprints: Fingerprints,
) -> Experiment:
    if isinstance(argv, str):
        raise UsageError('argv is a list of words, as in ["train.py", "--lr", "1"]')
    words = [os.fspath(w) if isinstance(w, os.PathLike) else str(w) for w in argv]
    cwd = os.getcwd()
    for word in (*words, name or "", cwd):
        if re.search("[\0\ud800-\udfff]", word):
            raise UsageError(f"{word[:80]!a} is not UTF-8 text; rename it")
    kind, target, args = _split(words)
    counted = list(counted_args(args, ignore))
    files = [path for word in counted for path in paths_in(word)]
    if kind == "call":
        positional, named = call_arguments(args)
        texts = (value for value in (*positional, *named.values()) if isinstance(value, str))
        files += filter(os.path.isfile, texts)
    declared = []
    for path in (os.fspath(file) for file in config_files):
        if fingerprints.of(path, cwd) is None:
            raise UsageError(f"the config file {path} does not exist; check the path from {cwd}")
        declared += [path, *config_files_in(path)]
    folders = fingerprints.config_folders(target, kind in ("module", "function"))
    configs = folders.read_by(counted) if kind != "call" else []
    return Experiment(
        sig=signature_of_experiment(kind, target, counted, name),
        kind=kind,
        target=os.path.abspath(target) if kind == "script" else target,
        args=args,
        cwd=cwd,
        name=name or None,
        files=fingerprints.of_all([*files, *declared], cwd),
        configs=fingerprints.of_all(configs, cwd),
        declared_configs=declared,
    )


def signature_of(experiment: Experiment, ignore: Collection[str]) -> str:
    counted = list(counted_args(experiment.signed_args or experiment.args, ignore))
    return signature_of_experiment(experiment.kind, experiment.target, counted, experiment.name)


def paths_in(word: str) -> list[str]:
    """Return the paths that an argument may name: the whole word, and what follows its `=`."""
    return [path for path in dict.fromkeys([word, word.partition("=")[2]]) if path]


def _split(words: list[str]) -> tuple[Kind, str, list[str]]:
    kind = LEADS.get(words[0]) if words else None
    if len(words) < 1 + bool(kind):
        raise UsageError("there is nothing to run; name a script")
    target, *args = words[bool(kind) :]
    is_function = re.fullmatch(r"[\w.]+:[\w.]+", target) and not os.path.exists(target)
    return kind or ("function" if is_function else "script"), target, args


def counted_args(args: Sequence[str], ignore: Collection[str]) -> Iterator[str]:
    """Yield the arguments that are part of the signature."""
    patterns = [pattern.lstrip("-") for pattern in ignore]
    may_be_value = False
    for index, word in enumerate(args):
        if word == "--":
            yield from args[index:]
            return
        is_option = word.startswith("-") and not _NEGATIVE_NUMBER.match(word)
        pair = _KEY_VALUE.match(word)
        if may_be_value and not is_option and not pair:
            may_be_value = False
            continue
        key = pair[1] if pair else word if is_option else None
        ignored = key is not None and any(fnmatchcase(key.lstrip("-"), p) for p in patterns)
        may_be_value = ignored and not pair
        if not ignored:
            yield word
