"""Mask secrets in what resil itself prints or writes down."""

import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from functools import cache

MASK = "***"
_SHORTEST_SECRET = 6
_LONGEST_NAME = 200

_SECRET_NAME = re.compile(
    r"secret|passw|passphrase|credential|apikey|webhook|notify$|authorization|connection.?string"
    r"|(^|[^a-z])(\w*token|keys?|pass|pwd(?<=.pwd)|auth|pat|jwt|cookie|dsn|private)($|[^a-z])",
    re.IGNORECASE,
)
# A URL ends at a space or a quote, or where the next of a list begins.
_URL = re.compile(r"""(?<![\w+.-])([\w+.-]+)://((?:(?![,;=|][\w+.-]+://)[^\s'"<>\\])+)""")
_URL_LOGIN = re.compile(r"^([^/]+|[^/:\[]*:(?!\d+/)[^?]*)(?=@)")  # A password may have a slash.
_URL_SECRET = re.compile(
    r"([?&](?:code|[\w-]*(?:token|key|secret|sig|signature|credential|password|auth))=)"
    r"""[^&\s'"\\]+""",
    re.IGNORECASE,
)
# Whoever knows the rest of such a URL can post to it.
_WEBHOOK = re.compile(
    r"(hooks?\.[^/]*|[^/]*webhook[^/]*|api\.telegram\.org|hc-ping\.com|ntfy\.sh|maker\.ifttt\.com"
    r"|[^?]*?/((incoming)?web)?hooks?)/",
    re.IGNORECASE,
)
# Any other scheme, unless it is a store's, may be one of Apprise's, which are all credentials.
_ADDRESS_SCHEMES = re.compile(
    r"(\w+\+)?(https?|wss?|s3|gs|file|tcp|udp|unix|env|etcd|ssh|git|grpc|ray|docker|sqlite|mysql"
    r"|postgres(ql)?|mongodb|rediss?)(\+\w+)?"
)
_CONTAINER_SCHEMES = ("abfs", "abfss", "az")  # Azure writes container@account.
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
    return _KNOWN_TOKEN.sub(MASK, mask_urls(text))


def mask_urls(text: str) -> str:
    """Mask the credentials in URLs. Nothing else changes, so this suits any text, even JSON."""
    if "://" in text:
        text = _URL.sub(_masked_url, text)
    return _URL_SECRET.sub(rf"\1{MASK}", text)  # An HTTP library may quote only the path.


def _masked_url(url: re.Match[str]) -> str:
    scheme, rest = url[1].lower(), url[2]
    if not (_ADDRESS_SCHEMES.fullmatch(scheme) or scheme in _store_schemes()):
        return f"{url[1]}://{MASK}"
    if scheme not in _CONTAINER_SCHEMES or ":" in rest:
        rest = _URL_LOGIN.sub(MASK, rest)
    if scheme.startswith("http") and (webhook := _WEBHOOK.match(rest)):
        rest = webhook[0] + MASK
    return f"{url[1]}://{rest}"


@cache
def _store_schemes() -> list[str]:
    import fsspec  # It takes a while, and most runs never name such a URL.

    return list(fsspec.available_protocols())


def mask_text(text: str) -> str:
    """Mask credentials in URLs, well-known tokens, and a secret `key=value` or `--key value`."""
    text = _KNOWN_TOKEN.sub(MASK, mask_urls(text))
    pieces, copied = [], 0
    for match in _NAME.finditer(text):  # Each character is looked at a bounded number of times.
        name, separator = match[1][-_LONGEST_NAME:], match[2]
        names_a_value = separator.strip() or match[1].startswith("-")
        is_secret = match.end() >= copied and names_a_value and _SECRET_NAME.search(name)
        if is_secret and (value := _VALUE.match(text, match.end())):
            pieces += [text[copied : value.start()], MASK]
            copied = value.end()
    return "".join(pieces) + text[copied:]
