"""Record the step that follows a snapshot or a save, and check its replay against that."""

from __future__ import annotations

import base64
import json
import os
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from resil.checkpoint.internal import checksum_later
from resil.core.ipc.remarks import log_once
from resil.core.records.checks import DamagedRecordError, verify, with_check
from resil.core.storage.stores import Location, Url, local_companion
from resil.core.storage.stores.fence import write_in_passing
from resil.core.system.files import anonymous_file
from resil.core.system.gpu import mark_stream, nccl_error
from resil.core.text import short_path
from resil.resume._checks import samples, steps
from resil.resume._checks.machine import kind_of_machine
from resil.resume._checks.steps import StepRecord
from resil.resume._checks.torchscript import rehearse_first_calls
from resil.resume._report import LOST_GRADIENT, OVERRIDE, refuse
from resil.resume._torch import has_run_torchscript

_SLOT_BYTES, _SLOTS = 4096, 12
_AFTER_SNAPSHOTS, _AFTER_SAVES = range(8), range(8, _SLOTS)  # Each of these rings has such slots.
_LAST_WAIT_S, _POLL_S = 1.0, 0.001  # At the end, the GPU may be waiting for a rank that has gone.


class Trace:
    """The file has rings of fixed slots, so a record is one write, and outlives a kill."""

    def __init__(self, folder: Location, rank: int) -> None:
        self._file = folder / f"steps-{rank}"
        self._fd = _open(self._file)
        self._counts = {_AFTER_SNAPSHOTS: 0, _AFTER_SAVES: 0}
        self._slots: list[int] = []
        self._record: StepRecord = {}
        self._on_their_way: deque[tuple[Any, list[int], StepRecord]] = deque()
        self._expected: StepRecord | None = None
        self._anyway = False
        self._remark = ""
        self._checks_passed: list[str] | None = None
        self._weights_before = np.zeros(0)
        self.end_rehearsals: Callable[[], None] = lambda: None
        self.is_recording = False
        self.verdict: str | None = None
        self.has_differed = self._has_lost_a_gradient = False

    def close(self) -> None:
        self.end_rehearsals()
        self._flush_the_last()
        os.close(self._fd)

    def sync(self, *, is_last: bool = False) -> None:
        """Have the records outlive this machine."""
        if is_last and (queued := mark_stream()):
            queued.synchronize()
        self._flush(waiting=False)
        with suppress(OSError):
            if isinstance(self._file, Url):
                records = os.pread(self._fd, os.fstat(self._fd).st_size, 0)
                write_in_passing(self._file, records, is_last=is_last)
            else:
                os.fsync(self._fd)

    def newest_whole_step(self) -> int:
        records = [record for _, record in self._stored()]
        last_field = "weights" if any("weights" in record for record in records) else "loss"
        return max((record["step"] for record in records if last_field in record), default=-1)

    def expect(
        self,
        step: int,
        weights: list[torch.Tensor],
        checks_passed: list[str] | None,
        *,
        anyway: bool,
    ) -> None:
        """The step will be replayed. Later records are of a past that the run has left.

        `checks_passed` is None for a state of version 1, whose only check is the replay.
        """
        self._checks_passed, self._weights_before = checks_passed, samples.of_weights(weights)
        self.end_rehearsals = rehearse_first_calls()
        self._anyway, stored = anyway, self._stored()
        for slot, written in stored:
            if written["step"] > step:
                os.pwrite(self._fd, bytes(_SLOT_BYTES), slot * _SLOT_BYTES)
        for ring in self._counts:  # The oldest record of each ring is replaced first.
            by_slot = {slot: record["step"] for slot, record in stored if slot in ring}
            kept = [slot for slot in by_slot if by_slot[slot] <= step]
            self._counts[ring] = ring.index(max(kept, key=by_slot.__getitem__)) + 1 if kept else 0
        self._expected = max((r for _, r in stored if r["step"] == step), key=len, default=None)
        if not self._expected:
            self.verdict = f"not verified, as step {step} was not on record"

    def excuse(self, reason: str) -> None:
        """The replayed step is known to get other data than the first time."""
        self._expected, self.verdict = None, f"not verified, as {reason}"

    def begin(self, step: int, *, follows_snapshot: bool, follows_save: bool) -> None:
        """Any other step is not recorded."""
        if self._record:
            self.end_rehearsals()
        if self._expected and self._record:
            self._conclude()
        self._flush(waiting=False)
        self._slots = []
        for ring, is_wanted in ((_AFTER_SNAPSHOTS, follows_snapshot), (_AFTER_SAVES, follows_save)):
            if is_wanted:
                self._slots.append(ring[self._counts[ring] % len(ring)])
                self._counts[ring] += 1
        self._record = {"step": step} if self._slots else {}
        self.is_recording = bool(self._record or self._on_their_way)

    def lacks(self, field: str) -> bool:
        return bool(self._record) and field not in self._record

    def note_state(self, weights: list[torch.Tensor], optimizers: Iterable[Any]) -> None:
        """A GPU's step may round otherwise in a replay, and that could hide a wrong restore."""
        if self.lacks("state") and _is_on_a_gpu(weights):
            trained = [weight for weight in weights if weight.requires_grad]
            self._note(state=checksum_later([*trained, *_state_tensors(optimizers)]))

    def note_backward(self, inputs: Mapping[str, Any], loss: Any) -> None:
        is_loss = isinstance(loss, torch.Tensor) and loss.is_floating_point() and loss.numel()
        self._note(
            inputs=samples.of_inputs(inputs),
            loss=samples.of_tensor(loss) if is_loss else None,
            is_half=_has_halves(loss),
        )

    def note_rates(self, optimizer: Any) -> None:
        groups = optimizer.param_groups
        self._note(
            rates=samples.of_rates(groups),
            trained=sum(
                parameter.requires_grad for group in groups for parameter in group["params"]
            ),
        )

    @property
    def expected_steps(self) -> int | None:
        """So many optimizer steps came before the recorded weights. 0 means the whole step."""
        return self._expected.get("steps") if self._expected else None

    def note_update(self, weights: list[torch.Tensor], count: int) -> None:
        trained = [weight for weight in weights if weight.requires_grad]
        sample = samples.of_weights(weights)
        # With more threads, some of torch's sums on the CPU depend on which thread comes first.
        is_exact = torch.get_num_threads() == 1 and all(weight.is_cpu for weight in trained)
        if has_run_torchscript():
            is_exact = False
            log_once(
                "TorchScript optimizes its code after the first calls, so after a resume the "
                "weights may differ in their last bits; PYTORCH_JIT=0 turns it off"
            )
        machine = is_exact and kind_of_machine()
        digests = [checksum_later(trained), lambda: base64.b64encode(sample.tobytes()).decode()]
        self._note(weights=digests, machine=machine, steps=count)

    def note_end(self, weights: list[torch.Tensor], optimizers: list[Any]) -> None:
        """The next rates show a schedule that an edit has changed."""
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        dense = [w.grad for w in weights if w.grad is not None and not w.grad.is_sparse]
        gradients = partial(zlib.crc32, samples.of_weights(dense))
        self._note(next_rates=samples.of_rates(groups), gradients=gradients)

    def checks_a_lost_gradient(self) -> bool:
        """The record shows whether a gradient that the replay lacks has gone anywhere."""
        self._has_lost_a_gradient = bool(self._expected and "weights" in self._expected)
        return self._has_lost_a_gradient or self._anyway

    def last_verdict(self) -> str:
        """Call this if the loop has ended before the verdict."""
        if self._expected and len(self._record) > 1:
            self._conclude()
        return self.verdict or "not verified, as no step was left to replay"

    def _note(self, **fields: Any) -> None:
        self._record = self._record | fields
        self._on_their_way.append((mark_stream(), self._slots, self._record))
        self._flush(waiting=self._expected is not None)

    def _flush_the_last(self) -> None:
        deadline = time.monotonic() + _LAST_WAIT_S
        with suppress(torch.AcceleratorError):  # The script hears of that at its own next call.
            self._flush(waiting=False)
            while self._on_their_way and time.monotonic() < deadline:
                time.sleep(_POLL_S)
                self._flush(waiting=False)

    def _flush(self, *, waiting: bool) -> None:
        while self._on_their_way:
            arrived, slots, record = self._on_their_way[0]
            if arrived and waiting:
                arrived.synchronize()
            elif arrived and not arrived.query():
                return
            self._on_their_way.popleft()
            if arrived and nccl_error():  # A replay would rightly differ from this step.
                continue
            if len(text := _text_of(record)) > _SLOT_BYTES:
                text = _text_of(record | {"inputs": {}})
            if self._expected:
                self._compare(_parsed(text), self._expected)
            if not self._expected and len(text) <= _SLOT_BYTES:
                for slot in slots:
                    with suppress(OSError):  # A full disk only means that a resume is not verified.
                        os.pwrite(self._fd, text.ljust(_SLOT_BYTES), slot * _SLOT_BYTES)

    def _compare(self, now: StepRecord, then: StepRecord) -> None:
        difference = steps.first_difference(now, then, self._weights_before)
        if self._has_lost_a_gradient and steps.has_other_gradients(now, then):
            difference = "the gradients after it are others"
        if difference:
            problem = f"the replay of step {now['step']} differs from the first time: {difference}"
            if self._has_lost_a_gradient and not self._anyway:
                refuse(f"{LOST_GRADIENT}; {OVERRIDE}")
            if not self._anyway:
                refuse(
                    f"{problem}. If you changed the script or its data, undo that, or add --fresh "
                    f"to start anew. Otherwise some state was not saved: name it with "
                    f"resil.resume.track(). {OVERRIDE}"
                )
            self._expected, self.verdict = None, f"{problem}. Going on, as --resume-anyway says"
            self.has_differed = True
            return
        self._remark = steps.remark_on_rounding(now, then)
        if now.keys() >= then.keys():
            self._conclude()

    def _conclude(self) -> None:
        assert self._expected
        both, step = {n for n in self._record if self._expected.get(n)}, self._expected["step"]
        names = {
            "inputs": "inputs",
            "rates": "learning rates",
            "loss": "loss",
            "weights": "weights",
        }
        replayed = [name for field, name in names.items() if field in both]
        *others, last = [*(self._checks_passed or ()), *replayed] or [""]
        same = f"{', '.join(others)} and {last}" if others else last
        is_whole = self._checks_passed is None or (
            len(self._checks_passed) == 2 and "weights" in both
        )
        word = "verified" if is_whole else "partly checked"
        self.verdict = f"{word} by replaying step {step}: the same {same}{self._remark}"
        if not replayed:
            self.verdict = f"not verified, as step {step} was not on record"
        self._expected = None

    def _stored(self) -> list[tuple[int, StepRecord]]:
        found = []
        for slot in range(_SLOTS):
            try:
                if text := os.pread(self._fd, _SLOT_BYTES, slot * _SLOT_BYTES).rstrip(b" \0"):
                    found.append((slot, _parsed(text)))
            except (ValueError, OSError):
                log_once(f"a record in {short_path(self._file)} is damaged, so it verifies no step")
        return found


def _text_of(record: StepRecord) -> bytes:
    return with_check(json.dumps(record, default=_arrived).encode())


def _arrived(value: Any) -> Any:
    """What was on its way from a GPU is a tensor, or a function that reads one."""
    return value() if callable(value) else value.tolist()


def _is_on_a_gpu(weights: list[torch.Tensor]) -> bool:
    return any(weight.is_cuda for weight in weights)


def _state_tensors(optimizers: Iterable[Any]) -> Iterator[Any]:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                state = getattr(optimizer, "state", {}).get(parameter)
                if isinstance(state, dict):
                    # Of the scalars, a load leaves only the count of steps on its device.
                    keys = (key for key in state if key == "step" or getattr(state[key], "ndim", 0))
                    yield from filter(torch.is_tensor, map(state.get, sorted(keys, key=str)))


def _parsed(text: bytes) -> StepRecord:
    verify(text, must_have_check=False)  # Version 1 has none.
    record: StepRecord = json.loads(text)
    if not (isinstance(record, dict) and isinstance(record.get("step"), int)):
        raise DamagedRecordError("it has no step")
    record.pop("check", None)
    return record


def _open(file: Location) -> int:
    """No store takes a write for each step, so those go to a copy on this node."""
    if not isinstance(file, Url):
        with suppress(OSError):  # A full disk only means that a resume is not verified.
            return os.open(file, os.O_RDWR | os.O_CREAT, 0o666)
        return anonymous_file("resil-steps")
    fd = None
    if companion := local_companion(file.parent):
        with suppress(OSError):
            companion.mkdir(parents=True, exist_ok=True)
            fd = _open(companion / file.name)
    fd = anonymous_file("resil-steps") if fd is None else fd
    if not os.fstat(fd).st_size:
        with suppress(OSError):
            os.pwrite(fd, file.read_bytes(), 0)
    return fd


def _has_halves(loss: Any) -> bool:
    """A GPU may compute in 16 bits or in TF32, whatever the type of the loss."""
    return isinstance(loss, torch.Tensor) and (loss.element_size() < 4 or not loss.is_cpu)
