"""The clocks' readings from before any of the script had run."""

import time

YEAR_S = 365 * 86400


def readings() -> dict[str, float]:
    return {"wall": time.time(), "monotonic": time.monotonic()}


STARTED = readings()
