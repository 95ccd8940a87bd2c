"""What both frameworks add to a Session, as a trainer has checkpoints of its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from resil.checkpoint.internal import CheckpointError, Entry, Source, State, UnsavableError
from resil.core import UsageError, all_gather_item
from resil.core.hooks.finite import has_nan
from resil.core.ipc.link import launcher_link
from resil.core.ipc.remarks import log_once, report_unprotected
from resil.core.storage.stores import Location, names_in
from resil.training.internal import Actions, Protection, Restored, Session


class Held(Entry):
    """State that the framework has to be handed at the right moment, so a restore only holds it."""

    per_rank = True

    def __init__(self, read: Callable[[], Any]) -> None:
        self._read = read
        self.is_readable = False  # The loop's state does not exist before the loop.
        self.value: Any = None

    def read(self) -> Any:
        return self._read() if self.is_readable else None

    def write(self, state: Any, same_world: bool) -> None:
        self.value = state


class TrainerSession(Session):
    def __init__(
        self,
        folder: Location,
        protection: Protection,
        *,
        way_to_start: str,
        is_primary_storage: bool,
        native_save: Callable[[], None] | None = None,
    ) -> None:
        """It `is_primary_storage` if the framework's own checkpoints go with the machine."""
        # Then ours are the only lasting copy, so keep a second in case the newest is damaged.
        protection = protection._replace(keep=2 if is_primary_storage else 1)
        super().__init__(folder, protection, way_to_start=way_to_start, native_save=native_save)
        self.is_primary_storage = is_primary_storage
        self._held: list[Held] = []

    def bind_if_of_use(self, entries: Mapping[str, Any], *, will_save: bool = False) -> None:
        """It is of no use with nothing to keep and nothing to restore."""
        will_save |= self.is_primary_storage or bool(launcher_link() and self._protection.overhead)
        if all_gather_item(int(will_save or bool(names_in(self.folder))), torch.int32)[0]:
            self._held = [entry for entry in entries.values() if isinstance(entry, Held)]
            try:
                # Each adapter follows the modules' modes itself, if its framework needs that.
                self.bind(State(entries, (), resumes_in_place=True))
            except CheckpointError as error:
                self._do_without_snapshots(error)

    def resume(self, native: Sequence[Source] = (), **options: Any) -> Restored:
        try:
            return super().resume(native, **options)
        except UnsavableError as error:  # A first start has found that out.
            self._do_without_snapshots(error)
            return super().resume(native, **options)

    def keep(self, step: int, actions: Actions) -> bool:
        for entry in self._held:
            entry.is_readable = True
        try:
            return super().keep(step, actions)
        except UnsavableError as error:
            self._do_without_snapshots(error)
            return False

    def native_saved(self, step: int) -> None:
        if not self.is_primary_storage:
            super().native_saved(step)

    def refuse_if_primary(self, obstacle: str) -> None:
        if self.is_primary_storage:
            raise UsageError(
                f"resil cannot save the state itself with {obstacle}; keep the framework's own "
                "checkpoints on a disk that lasts, and give resil no URL"
            )

    def _do_without_snapshots(self, reason: CheckpointError) -> None:
        if self.is_primary_storage:
            raise reason
        self.engine = None
        if self.rank == 0:
            problem = f"{reason}; taking no snapshots, so a crash goes back to a checkpoint"
            report_unprotected(problem, reason)


def end_an_epoch_without_batches(hook: Callable[[], None]) -> None:
    """Run a hook that may average outputs lost with the last process. It must not fail a resume."""
    try:
        hook()
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, ValueError) as error:
        log_once(f"a hook at the epoch's end saw no batch since the resume, and raised {error!r}")


def has_nan_weights(model: torch.nn.Module) -> bool:
    """Whether a checkpoint would have NaN in it, and so must not displace one. It is collective."""
    return any(all_gather_item(int(has_nan(model.parameters())), torch.int32))


def as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
