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
