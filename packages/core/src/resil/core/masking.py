"""Mask secrets in what resil itself prints or writes down."""

import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence

MASK = "***"
_SHORTEST_SECRET = 6
_LONGEST_NAME = 200

_SECRET_NAME = re.compile(
    r"secret|passw|passphrase|credential|apikey|webhook|notify$|authorization|connection.?string"
    r"|(^|[^a-z])(\w*token|keys?|pass|pwd(?<=.pwd)|auth|pat|jwt|cookie|dsn|private)($|[^a-z])",
    re.IGNORECASE,
)
_URL_LOGIN = re.compile(r"(?<=://)[^/\s]+(?=@)")
_URL_SECRET = re.compile(r"([?&][\w-]*(?:token|key|secret|sig|signature)=)[^&\s'\"]+", re.I)
_KNOWN_TOKEN = re.compile(r"\b(hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[abp]-|AKIA)[\w-]{16,}")
_VALUE = re.compile(r"""\"[^"]*"|'[^']*'|(Bearer |Basic )?[^\s&;,"']+""")
_NAME = re.compile(r"""(?<![\w.-])([\w.-]+)(=|": ?| +(?!-))""")


def mask_environment(env: Mapping[str, str]) -> dict[str, str]:
    return {
        name: MASK if _SECRET_NAME.search(name) else mask_text(value)
        for name, value in sorted(env.items())
    }


def mask_command(words: Sequence[str]) -> str:
    return shlex.join(mask_words(words))


def mask_words(words: Sequence[str]) -> list[str]:
    masked = []
    for before, word in zip(["", *words], words, strict=False):
        name, equals, _ = word.partition("=")
        if re.fullmatch(r"-[\w.-]+", before) and _SECRET_NAME.search(before):
            masked.append(word if word.startswith("--") else MASK)
        elif equals and re.fullmatch(r"[+\w.-]+", name) and _SECRET_NAME.search(name):
            masked.append(f"{name}={MASK}")
        else:
            masked.append(mask_text(word))
    return masked


def mask_message(text: str) -> str:
    """Mask only known secrets in a worker's own words, where `pad_token=0` is not one."""
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST_SECRET and _SECRET_NAME.search(name):
            text = text.replace(value, MASK)
    for word, masked in zip(sys.argv, mask_words(sys.argv), strict=True):  # The script's are here.
        value = word[len(masked) - len(MASK) :]
        if masked.endswith(MASK) and masked != word and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, MASK)
    return _KNOWN_TOKEN.sub(MASK, _URL_SECRET.sub(rf"\1{MASK}", _URL_LOGIN.sub(MASK, text)))


def mask_text(text: str) -> str:
    """Mask logins in URLs, well-known token formats, and secret `key=value` or `--key value`."""
    text = _KNOWN_TOKEN.sub(MASK, _URL_LOGIN.sub(MASK, text))
    pieces, copied = [], 0
    for match in _NAME.finditer(text):  # Each character is looked at a bounded number of times.
        name, separator = match[1][-_LONGEST_NAME:], match[2]
        names_a_value = separator.strip() or match[1].startswith("-")
        is_secret = match.end() >= copied and names_a_value and _SECRET_NAME.search(name)
        if is_secret and (value := _VALUE.match(text, match.end())):
            pieces += [text[copied : value.start()], MASK]
            copied = value.end()
    return "".join(pieces) + text[copied:]
