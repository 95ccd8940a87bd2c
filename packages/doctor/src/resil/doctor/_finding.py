from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """It may be pasted into a bug report, so it holds no argument and no variable's value."""

    topic: str
    text: str
    verdict: Literal["ok", "warning", "problem"] = "ok"
    advice: str = ""
