"""A fit's state for its snapshots: Lightning's own checkpoint, with the weights kept apart."""

from __future__ import annotations

import io
from typing import Any

import torch

from resil.core import ResilError
from resil.core.ipc.remarks import report_unprotected
from resil.integrations._archives import ZIP_MAGIC
from resil.integrations._trainer_session import Held, as_tensor
from resil.integrations.lightning._internals.connector import Checkpoint, Connector, fit_loop_state
from resil.integrations.lightning._internals.loops import Loops
from resil.integrations.lightning._saves import NOT_FOR_RESUMING, read_as_data


class FitState:
    def __init__(self, trainer: Any, loops: Loops, connector: Connector, ours: object) -> None:
        """`ours` is the callback, whose own `on_save_checkpoint` does not look at the weights."""
        self._trainer, self._connector = trainer, connector
        self.is_dumping = self._is_checked = False
        self._loop = Held(self._dump)
        self._loaders = Held(loops.loader_states)
        owners = (
            owner for owner in (trainer.lightning_module, *trainer.callbacks) if owner is not ours
        )
        modules = (type(owner).on_save_checkpoint.__module__ for owner in owners)
        self._hooks_need_weights = any(not m.endswith((".hooks", ".callback")) for m in modules)

    @staticmethod
    def is_possible(trainer: Any) -> bool:
        """The other strategies keep the weights and the optimizer's state in ways of their own."""
        kinds = {kind.__name__ for kind in type(trainer.strategy).__mro__}
        has_replicas = kinds & {"SingleDeviceStrategy", "DDPStrategy"}
        is_sharded = any(
            hasattr(optimizer, "consolidate_state_dict") for optimizer in trainer.optimizers
        )
        return bool(has_replicas) and "DeepSpeedStrategy" not in kinds and not is_sharded

    def entries(self) -> dict[str, Any]:
        optimizers = {
            f"optimizer{i}": optimizer for i, optimizer in enumerate(self._trainer.optimizers)
        }
        model = self._trainer.lightning_module
        return {"model": model, **optimizers, "loop": self._loop, "loaders": self._loaders}

    def restored_checkpoint(self) -> Checkpoint:
        """The model and the optimizers are already restored, and this has the rest."""
        value = self._loop.value
        checkpoint = self._read(value if isinstance(value, bytes) else value.numpy().tobytes())
        if self._loaders.value:
            fit_loop_state(checkpoint)["combined_loader"] = self._loaders.value
        weights = self._trainer.strategy.lightning_module_state_dict()
        return {"state_dict": weights, "optimizer_states": [], **checkpoint}

    def _dump(self) -> Any:
        self.is_dumping = True
        try:
            checkpoint, weights = self._connector.dump(with_weights=self._hooks_need_weights)
        finally:
            self.is_dumping = False
        # A hook may have put other weights there, as Lightning's WeightAveraging does.
        stored = checkpoint.get("state_dict", {})
        if stored.keys() == weights.keys() and all(weights[k] is v for k, v in stored.items()):
            checkpoint.pop("state_dict", None)
        for key in ("optimizer_states", *NOT_FOR_RESUMING):
            checkpoint.pop(key, None)
        fit_loop_state(checkpoint).pop("combined_loader", None)
        buffer = io.BytesIO()
        torch.save(checkpoint, buffer)
        data = buffer.getvalue()
        if not self._is_checked and self._trainer.is_global_zero:
            self._is_checked = True
            try:  # The user should hear of this now, and not at the first resume.
                self._read(data)
            except ResilError as error:
                report_unprotected(f"a resume will be refused, as {error}", is_lasting=True)
        return as_tensor(data)

    def _read(self, data: bytes) -> Any:
        file = io.BytesIO(data)
        if self._connector.may_run_stored_code and data.startswith(ZIP_MAGIC):
            return torch.load(file, weights_only=False)
        return read_as_data(file, "this run's snapshot")
