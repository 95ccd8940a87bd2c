import sys
from types import FrameType


def is_filling_empty_state() -> bool:
    """torch's state-dict helpers step an optimizer that has no state yet; that is not training."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_globals.get("__name__") == "torch.distributed.checkpoint.state_dict":
            return True
        frame = frame.f_back
    return False


def resumed_from(restored: int | None, counted: int | None) -> int | None:
    """From a checkpoint's number, which may count epochs, and the optimizer's own count, which
    lags by the steps that a scaler skipped."""
    if restored is None or (counted and abs(restored - counted) > counted / 100):
        return counted
    return restored
