"""Agreement between the ranks, on a gloo group of our own.

The script's group may be NCCL, is busy with training while we save, and may be destroyed before
a save ends. Messages are JSON.
"""

import json
import os
import re
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from resil.checkpoint._errors import CheckpointError, DamageError
from resil.core import ResilError
from resil.core.distributed import has_process_group
from resil.core.text import format_duration, short_path


class Peers:
    """One thread at a time may use it."""

    def __init__(self, timeout_s: float) -> None:
        self.rank, self.size = (
            (dist.get_rank(), dist.get_world_size()) if has_process_group() else (0, 1)
        )
        self.timeout_s = timeout_s
        self._group: Any = None
        if self.size > 1:
            store = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
            # torchrun keeps one store across restarts, and a process makes several of these.
            scope = f"resil/checkpoint/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
            prefix = f"{scope}/{store.add(f'{scope}/groups/{self.rank}', 1)}"
            try:
                self._group = dist.ProcessGroupGloo(
                    dist.PrefixStore(prefix, store),
                    self.rank,
                    self.size,
                    timedelta(seconds=timeout_s),
                )
            except RuntimeError as error:
                raise self._lost("every rank to open its Checkpointer", error) from None

    def close(self) -> None:
        self._group = None

    def agree(
        self, work: Callable[[], Any], decide: Callable[[list[Any]], Any] = lambda _: None
    ) -> Any:
        """Every rank does `work`, rank 0 does `decide` on the results, and all get its answer.

        If either raises on any rank, all ranks raise.
        """
        return self.assign(work, lambda results: [decide(results)] * self.size)

    def assign(self, work: Callable[[], Any], decide: Callable[[list[Any]], Sequence[Any]]) -> Any:
        """As `agree`, but `decide` has an answer for each rank."""
        ours, cause = self._attempt(work)
        if self.rank:
            self._send(0, ours)
            answer = self._receive(0)
        else:
            reports = [ours, *map(self._receive, range(1, self.size))]
            if failures := [report for report in reports if "error" in report]:
                answer = min(failures, key=lambda failure: failure["is_damage"])
            else:
                answer, cause = self._attempt(lambda: decide([r["value"] for r in reports]))
            answers = (
                [answer] * self.size
                if "error" in answer
                else [{"value": v} for v in answer["value"]]
            )
            for rank in range(1, self.size):
                self._send(rank, answers[rank])
            answer = answers[0]
        if "error" in answer:
            unforeseen = None if isinstance(cause, ResilError | OSError) else cause
            raise (DamageError if answer["is_damage"] else CheckpointError)(
                answer["error"]
            ) from unforeseen
        return answer["value"]

    def _attempt(self, action: Callable[[], Any]) -> tuple[dict[str, Any], Exception | None]:
        try:
            return {"value": action()}, None
        except Exception as error:
            who = f"rank {self.rank}: " if self.rank else ""
            return {
                "error": who + _describe(error),
                "is_damage": isinstance(error, DamageError),
            }, error

    def _send(self, rank: int, message: dict[str, Any]) -> None:
        data = torch.frombuffer(bytearray(json.dumps(message).encode()), dtype=torch.uint8)
        try:
            for part in (torch.tensor([len(data)], device="cpu"), data):
                self._group.send([part], rank, 0).wait()
        except RuntimeError as error:
            raise self._lost(f"rank {rank}", error) from None

    def _receive(self, rank: int) -> dict[str, Any]:
        try:
            length = torch.zeros(1, dtype=torch.int64, device="cpu")
            self._group.recv([length], rank, 0).wait()
            data = bytearray(int(length))
            self._group.recv([torch.frombuffer(data, dtype=torch.uint8)], rank, 0).wait()
        except RuntimeError as error:
            raise self._lost(f"rank {rank}", error) from None
        message: dict[str, Any] = json.loads(data)
        return message

    def _lost(self, awaited: str, error: RuntimeError) -> CheckpointError:
        """gloo's own words stay in: the launcher tells a victim from a culprit by them."""
        self._group = _Broken(error)  # closing our connections releases those who wait for us
        words = str(error).partition("\n")[0].partition(". This is typically")[0]
        if re.search(r"time(d )?out", words, re.IGNORECASE):
            return CheckpointError(
                f"waited {format_duration(self.timeout_s)} (timeout=) for {awaited}; all ranks "
                f"must make the same calls ({words})"
            )
        return CheckpointError(f"lost the connection while waiting for {awaited} ({words})")


class _Broken:
    def __init__(self, error: RuntimeError) -> None:
        self._message = str(error)

    def send(self, *_: object) -> None:
        raise RuntimeError(self._message)

    recv = send


def _describe(error: Exception) -> str:
    # torch.save reports a failed write as a broken archive, with the true cause behind it.
    cause: BaseException | None = error
    while cause and not isinstance(cause, OSError | ResilError):
        cause = cause.__cause__ or cause.__context__
    if isinstance(cause, OSError) and cause.strerror:
        return f"{cause.strerror}" + (f" ({short_path(cause.filename)})" if cause.filename else "")
    return str(cause) if cause else f"{type(error).__name__}: {error}"
