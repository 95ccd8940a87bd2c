"""Guess which files of its config folder a script reads, without running it.

Taking the whole folder would refuse a command because another experiment's file was edited. So a
file counts only if its name is in the script, in the arguments, or in a file that counts.
"""

import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice

_USUAL_FOLDERS = ("conf", "config", "configs")
CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".gin")
_QUOTED_FOLDER = re.compile(r"""["']([\w./-]*(?:conf|cfg)[\w./-]*)["']""")
_HYDRAS_FOLDER = re.compile(r"""(?:config_path\s*=|hydra\.main\()\s*["']([\w./-]*\w/?)["']""")
_MOST_FILES, _MOST_CHARACTERS = 5000, 1 << 20


class ConfigFolders:
    def __init__(self, target: str, is_module: bool) -> None:
        script = _file_of(target.partition(":")[0]) if is_module else target
        text, home = _text_of(script), os.path.dirname(os.path.abspath(script))
        names = {*_USUAL_FOLDERS, *_QUOTED_FOLDER.findall(text), *_HYDRAS_FOLDER.findall(text)}
        folders = {os.path.abspath(os.path.join(at, name)) for at in (home, ".") for name in names}
        files = [file for folder in sorted(folders) for file in config_files_in(folder)]
        self.is_hydras = bool(re.search(r"^\s*(import|from) hydra\b", text, re.MULTILINE))
        self.groups = {os.path.basename(os.path.dirname(file)) for file in files}
        if "hydra" in text:  # Hydra can also look in the script's own folder.
            files += [f"{home}/{name}" for name in os.listdir(home) if name.endswith(".yaml")]
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        for file in files:
            self._by_stem[os.path.splitext(os.path.basename(file))[0]].append(file)
        self._named_in: dict[str, set[str]] = {}
        self._in_script = self._named(text)

    def read_by(self, args: Iterable[str]) -> list[str]:
        found: set[str] = set()
        new = self._in_script | self._named(" ".join(args))
        while new := new - found:
            found |= new
            for file in new - self._named_in.keys():
                self._named_in[file] = self._named(_text_of(file))
            new = set().union(*(self._named_in[file] for file in new))
        return sorted(found)

    def _named(self, text: str) -> set[str]:
        words = re.findall(r"[\w.-]+", text) if self._by_stem else []
        stems = {*words, *(os.path.splitext(word)[0] for word in words)}
        return {file for stem in stems & self._by_stem.keys() for file in self._by_stem[stem]}


def config_files_in(folder: str) -> list[str]:
    paths = (os.path.join(at, name) for at, _, names in os.walk(folder) for name in names)
    return sorted(path for path in islice(paths, _MOST_FILES) if path.endswith(CONFIG_SUFFIXES))


def _file_of(module: str) -> str:
    """Find a module's source without importing its package."""
    path = module.replace(".", os.sep)
    files = (
        os.path.join(at, path + end) for at in (".", *sys.path) for end in (".py", "/__main__.py")
    )
    return next(filter(os.path.isfile, files), f"{path}.py")


def _text_of(path: str) -> str:
    """Comments are left out."""
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, encoding="utf-8", errors="replace") as file:
                return re.sub(r"(?m)(^|\s)#.*", "", file.read(_MOST_CHARACTERS))
    return ""
