"""Make a user's shell lines end their shell at the first one that fails."""

import subprocess

_MOST_LINES = 500
_PARSE_WAIT_S = 30.0


def until_one_fails(text: str, shell: str = "sh") -> str:
    """Return the text with a check after each of its commands. Raises ValueError.

    `set -e` would not do: it misses `cd a && b`, and it reaches into `module` and `conda activate`,
    which have harmless failures of their own.
    """
    lines = text.strip().split("\n")
    if len(lines) > _MOST_LINES:
        raise ValueError(f"it has over {_MOST_LINES} lines; put them in a file, and source that")
    commands, begun = [], list[str]()
    for line in lines:
        if not begun and (not line.strip() or line.lstrip().startswith("#")):
            continue
        begun.append(line)
        checked = "{ " + "\n".join(begun) + "\n} || exit"
        # Only the shell knows where an `if`, a quotation or a here-document ends.
        if len(lines) == 1 or _parses(checked, shell):
            commands.append(checked)
            begun = []
    if begun:
        raise ValueError(f"{shell} cannot read the command that begins {begun[0].strip()[:40]!r}")
    return "\n".join(commands)


def _parses(command: str, shell: str) -> bool:
    try:
        parsed = subprocess.run(
            [shell, "-n"], input=command, text=True, capture_output=True, timeout=_PARSE_WAIT_S
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ValueError(f"{shell} cannot check it ({error})") from None
    return parsed.returncode == 0
