"""Let the ranks agree on each stage of a save or restore, over a gloo group of resil's own.

The script's group may be NCCL, is busy with training while we save, and may be destroyed before
a save ends. Messages are JSON.
"""

import json
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from resil.checkpoint._errors import (
    CheckpointError,
    DamageError,
    OutageError,
    PeerError,
    ResumeError,
    TakenOverError,
    UnfitError,
    UnsavableError,
)
from resil.core import ResilError
from resil.core.distributed import default_store, has_process_group, side_group
from resil.core.storage.stores.fence import ReplacedError
from resil.core.storage.stores.requests import StoreError
from resil.core.text import format_duration, short_path

_KEPT_KINDS = (DamageError, OutageError, PeerError, ResumeError, UnfitError, UnsavableError)
_KINDS: dict[str, type[CheckpointError]] = {
    **{kind.__name__: kind for kind in _KEPT_KINDS},
    StoreError.__name__: OutageError,
    ReplacedError.__name__: TakenOverError,
}


class Peers:
    """The connection to the other ranks. Only one thread at a time may use it."""

    def __init__(self, timeout_s: float) -> None:
        self.rank = dist.get_rank() if has_process_group() else 0
        self.size = dist.get_world_size() if has_process_group() else 1
        self.timeout_s = timeout_s
        self._group: Any = None
        self._failure: str | None = None  # Once the group has failed, every later call fails too.
        if self.size > 1:
            store = default_store()
            # torchrun keeps one store across restarts, and a process makes several groups.
            scope = f"resil/checkpoint/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
            prefix = f"{scope}/{store.add(f'{scope}/groups/{self.rank}', 1)}"
            try:
                self._group = side_group(dist.PrefixStore(prefix, store), timeout_s)
            except RuntimeError as error:
                raise self._lost("every rank to open its Checkpointer", str(error)) from None

    @property
    def is_broken(self) -> bool:
        return self._failure is not None

    def close(self) -> None:
        self._group = None

    def agree(
        self, work: Callable[[], Any], decide: Callable[[list[Any]], Any] = lambda _: None
    ) -> Any:
        """Every rank does `work`, rank 0 does `decide` on the results, and all get its answer.

        If either raises on any rank, all ranks raise.
        """
        return self.assign(work, lambda results: [decide(results)] * self.size)

    def from_rank_0(self, work: Callable[[], Any]) -> Any:
        """Do `work` on rank 0 alone, and return its result on every rank."""
        return self.agree(lambda: None, lambda _: work())

    def assign(self, work: Callable[[], Any], decide: Callable[[list[Any]], Sequence[Any]]) -> Any:
        """Work like `agree`, except that `decide` returns a separate answer for each rank."""
        ours, cause = self._try(work)
        if self.rank:
            self.send(0, ours)
            answer = self.receive(0)
        else:
            reports = [ours, *map(self.receive, range(1, self.size))]
            if failures := [report for report in reports if "error" in report]:
                answer = min(failures, key=lambda failure: failure["kind"] == DamageError.__name__)
            else:
                answer, cause = self._try(lambda: decide([r["value"] for r in reports]))
            is_error = "error" in answer
            answers = [answer] * self.size if is_error else [{"value": v} for v in answer["value"]]
            for rank in range(1, self.size):
                self.send(rank, answers[rank])
            answer = answers[0]
        if "error" in answer:
            kind = _KINDS.get(answer["kind"], CheckpointError)
            unforeseen = None if isinstance(cause, ResilError | OSError) else cause
            raise kind(answer["error"]) from unforeseen
        return answer["value"]

    def _try(self, action: Callable[[], Any]) -> tuple[dict[str, Any], Exception | None]:
        try:
            return {"value": action()}, None
        except Exception as error:
            text = (f"rank {self.rank}: " if self.rank else "") + _describe(error)
            return {"error": text, "kind": type(error).__name__}, error

    def send(self, rank: int, message: dict[str, Any]) -> None:
        data = bytearray(json.dumps(message).encode())
        for part in (bytearray(len(data).to_bytes(8, "big")), data):
            self.send_bytes(rank, memoryview(part))

    def receive(self, rank: int) -> dict[str, Any]:
        length = bytearray(8)
        self.receive_bytes(rank, memoryview(length))
        data = bytearray(int.from_bytes(length, "big"))
        self.receive_bytes(rank, memoryview(data))
        return dict(json.loads(data))

    def send_bytes(self, rank: int, data: memoryview) -> None:
        if data:
            self._transfer("send", torch.frombuffer(data, dtype=torch.uint8), rank)

    def receive_bytes(self, rank: int, into: memoryview) -> None:
        if into:
            self._transfer("recv", torch.frombuffer(into, dtype=torch.uint8), rank)

    def _transfer(self, direction: str, tensor: torch.Tensor, rank: int) -> None:
        if self._failure is None:
            try:
                getattr(self._group, direction)([tensor], rank, 0).wait()
                return
            except RuntimeError as error:
                # Dropping the group closes its connections, which frees the ranks that wait for us.
                self._group, self._failure = None, str(error)
        raise self._lost(f"rank {rank}", self._failure)

    def _lost(self, awaited: str, failure: str) -> PeerError:
        """Quote gloo's words, as the launcher tells a victim from a root cause by them."""
        words = failure.partition("\n")[0].partition(". This is typically")[0]
        if re.search(r"time(d )?out", words, re.IGNORECASE):
            return PeerError(
                f"waited {format_duration(self.timeout_s)} (timeout=) for {awaited}; all ranks "
                f"must make the same calls ({words})"
            )
        return PeerError(f"lost the connection while waiting for {awaited} ({words})")


def _describe(error: Exception) -> str:
    # torch.save reports a failed write as a broken archive, with the true cause behind it.
    cause: BaseException | None = error
    while cause and not isinstance(cause, OSError | ResilError):
        cause = cause.__cause__ or cause.__context__
    if isinstance(cause, OSError) and cause.strerror:
        return f"{cause.strerror}" + (f" ({short_path(cause.filename)})" if cause.filename else "")
    return str(cause) if cause else f"{type(error).__name__}: {error}"
