"""Split a line into words as a shell would, and refuse what only a shell could carry out."""

import os
import re
import shlex

_PIECE = r"""'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^\s'"\\]+"""
_WORD = re.compile(rf"\s*(?:#.*|((?:{_PIECE})+)|(\S))")
_QUOTED = re.compile(r"""'[^']*'|"[^"]*"|\\.""")
_VARIABLE = re.compile(r"\\.|\$([A-Za-z_]\w*)|\$\{([A-Za-z_]\w*)\}")
_HOME = re.compile(r"^(\w+=)?(~[\w.-]*)(?=/|$)")
_FOR_A_SHELL = re.compile(r"^\d?[<>]|[;&|]|\$\d|\$\{\w+:[-=?+]|\{\w+\.\.\w+\}")
_TYPOGRAPHY = re.compile("[\u2018\u2019\u201c\u201d\u201e\u2212]|^[\u2013\u2014]")


def is_continued(line: str) -> bool:
    """Whether it ends in a backslash that is neither quoted nor part of a comment."""
    return line.endswith("\\") and any(word[2] == "\\" for word in _WORD.finditer(line))


def unquoted_words(line: str) -> list[str]:
    """Return its words with `_` in place of all that is quoted, to judge how they were typed."""
    return [_QUOTED.sub("_", word[1]) for word in _WORD.finditer(line) if word[1]]


def shell_words(line: str) -> list[str]:
    """Raises ValueError with the cause. Patterns such as `*.pt` stay as they are."""
    if not re.search(r"[^\w=.,:/@+ -]", line):
        return line.split()
    words = []
    for match in _WORD.finditer(line):
        word, stray = match.groups()
        if stray == "\\":
            raise ValueError("it ends in a backslash")
        if stray:
            raise ValueError(f"it has no closing quotation mark ({stray})")
        if word and _FOR_A_SHELL.search(_QUOTED.sub("_", word)):
            raise ValueError(f"only a shell can carry out {word[:40]}; leave it out, or quote it")
        if word:
            word = _HOME.sub(lambda m: (m[1] or "") + shlex.quote(os.path.expanduser(m[2])), word)
            words += shlex.split("".join(map(_expanded, re.findall(_PIECE, word))))
    return words


def _expanded(piece: str) -> str:
    if piece[0] in "'\\":
        return piece
    is_quoted = piece[0] == '"'
    if command := re.search(r"(?<!\\)(`|\$\()", piece):
        raise ValueError(f"resil runs no command in {command[0]}; write its result out")
    if not is_quoted and (mark := _TYPOGRAPHY.search(piece)):
        kind = "quote" if mark[0] > "\u2015" and mark[0] != "\u2212" else "dash"
        raise ValueError(f"{mark[0]} is a word processor's {kind}; type a plain one")

    def value(match: re.Match[str]) -> str:
        if not (name := match[1] or match[2]):
            return match[0][1] if match[0] in ("\\$", "\\`") else match[0]
        if name not in os.environ:
            raise ValueError(f"${name} is not set; set it, or keep the $ with single quotes")
        if is_quoted:
            return re.sub(r'["\\]', r"\\\g<0>", os.environ[name])
        return shlex.join(os.environ[name].split())

    return _VARIABLE.sub(value, piece)
