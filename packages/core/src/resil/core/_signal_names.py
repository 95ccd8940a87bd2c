import signal

from resil.core._errors import UsageError

NOTICE_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


def catchable_signal(value: int | str) -> signal.Signals:
    """Read a signal given as 15, "15", "term" or "SIGTERM"; refuse one that has no handler."""
    text = str(int(value)) if isinstance(value, int) else str(value).strip().upper()
    try:
        found = (
            signal.Signals(int(text))
            if text.isdecimal()
            else signal.Signals["SIG" + text.removeprefix("SIG")]
        )
    except (KeyError, ValueError):
        raise UsageError(f"{value!r} is not a signal; use a name such as SIGTERM") from None
    if found in (signal.SIGKILL, signal.SIGSTOP):
        raise UsageError(f"{found.name} cannot be caught; use one that can, such as SIGTERM")
    return found


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
