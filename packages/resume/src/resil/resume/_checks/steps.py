"""Compare the record of a replayed step with that of the first time. It is pure."""

from __future__ import annotations

import base64
import math
from typing import Any

import numpy as np

_ROUNDING = 1e-4  # Two float32 losses that differ by less than this share differ by rounding.
_HALF_ROUNDING = 1e-2
_SMALL_LOSS = 0.1  # One below this may be the difference of larger terms, and has their rounding.
# Two updates that differ by less than this share of their size differ by rounding.
_UPDATE_ROUNDING, _OTHER_MACHINES_ROUNDING, _HALF_UPDATE_ROUNDING = 1e-3, 1e-2, 0.25

StepRecord = dict[str, Any]


def first_difference(now: StepRecord, then: StepRecord, weights_before: Any) -> str | None:
    """Describe it, unless it is only rounding. Either record may lack its later parts."""
    if _differ_in("state", now, then):
        return "the weights or the optimizer's state before it have other bits"
    for name, (shape, values) in now.get("inputs", {}).items():
        if (earlier := then.get("inputs", {}).get(name)) is None:
            continue
        is_exact = not values or not isinstance(values[0], float)
        if shape != earlier[0] or _gap(values, earlier[1]) > (0 if is_exact else _HALF_ROUNDING):
            return f"{name} has other values"
    for ours, theirs in zip(now.get("rates", ()), then.get("rates", ()), strict=False):
        if ours != theirs:
            return f"the learning rate was {theirs} and is {ours}"
    if "trained" in now and now["trained"] != then.get("trained", now["trained"]):
        return f"the optimizer trained {then['trained']} tensors, and trains {now['trained']}"
    if now.get("loss") and then.get("loss"):
        ours, theirs = now["loss"][1], then["loss"][1]
        share, floor = (_HALF_ROUNDING, _SMALL_LOSS) if then.get("is_half") else (_ROUNDING, 0)
        if _gap(ours, theirs, floor) > share:
            return f"the loss was {theirs[0]:.7g} and is {ours[0]:.7g}"
    if _differ_in("weights", now, then) and not _is_only_rounding(now, then, weights_before):
        return "the weights after it are others"
    for ours, theirs in zip(now.get("next_rates", ()), then.get("next_rates", ()), strict=False):
        if ours != theirs:
            return f"the learning rate after it was {theirs} and is {ours}"
    return None


def has_other_gradients(now: StepRecord, then: StepRecord) -> bool:
    return _round_alike(now, then) and _differ_in("gradients", now, then)


def remark_on_rounding(now: StepRecord, then: StepRecord) -> str:
    if not (_differ_in("loss", now, then) or _differ_in("weights", now, then)):
        return ""
    if "state" in now and "state" in then:
        return ". The restored weights and optimizer are exact, and the step is within rounding"
    return ". The step is within rounding"


def _differ_in(field: str, now: StepRecord, then: StepRecord) -> bool:
    return bool(now.get(field) and then.get(field) and now[field] != then[field])


def _round_alike(now: StepRecord, then: StepRecord) -> bool:
    return bool(now.get("machine") and now["machine"] == then.get("machine"))


def _is_only_rounding(now: StepRecord, then: StepRecord, before: Any) -> bool:
    ours, theirs = (
        np.frombuffer(base64.b64decode(r["weights"][1]), np.float32) for r in (now, then)
    )
    if not np.isfinite(theirs).all():  # That may have been the fault.
        return True
    if not len(ours) == len(theirs) == len(before):
        return False
    gaps = np.maximum(np.abs(ours - theirs) - np.spacing(np.abs(theirs)), 0)
    sizes = np.abs(theirs - before)
    if _round_alike(now, then):
        return bool(np.linalg.norm(gaps) <= _UPDATE_ROUNDING * np.linalg.norm(sizes))
    # Adam makes a whole step of a gradient that is only rounding, as a bias has before a BatchNorm.
    # So it takes half of the values to show a difference.
    share = _HALF_UPDATE_ROUNDING if then.get("is_half") else _OTHER_MACHINES_ROUNDING
    return bool(2 * np.sum(~(gaps <= share * sizes)) <= np.count_nonzero(sizes))


def _gap(now: list[float], then: list[float], floor: float = 0) -> float:
    """Return the largest difference as a share. What was not finite may have been the fault."""
    pairs = [(a, b) for a, b in zip(now, then, strict=False) if math.isfinite(b) and a != b]
    scale = max([floor, *(abs(b) for b in then if math.isfinite(b))]) or 1e-30
    return max((abs(a - b) / scale if math.isfinite(a) else math.inf for a, b in pairs), default=0)
