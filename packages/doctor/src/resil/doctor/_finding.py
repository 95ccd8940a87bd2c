from typing import Literal, NamedTuple

Verdict = Literal["ok", "warning", "problem"]


class Finding(NamedTuple):
    """It may be pasted into a bug report, so it holds no argument and no variable's value."""

    topic: str
    text: str
    verdict: Verdict = "ok"
    advice: str = ""
