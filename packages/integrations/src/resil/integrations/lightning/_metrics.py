"""One rank's metrics, which Lightning leaves out of its checkpoints. This uses its internals.

They are the sums behind `self.log`, the states of the module's torchmetrics, and the last values,
as in `trainer.callback_metrics`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torchmetrics import Metric

from resil.core.ipc.remarks import log_once

MetricsState = dict[str, Any]

_LAST_VALUES = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
_LOG_ARGUMENTS: tuple[str, ...] = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch")
_LOG_ARGUMENTS += ("enable_graph", "add_dataloader_idx", "dataloader_idx", "metric_attribute")
_COUNTERS = ("_update_count", "_num_vals_seen")  # The second is that of a running window.


class Metrics:
    def __init__(self, trainer: Any) -> None:
        self._trainer, self._connector = trainer, trainer._logger_connector
        epoch_loop = trainer.fit_loop.epoch_loop
        self.training_results = epoch_loop._results
        self._validation_results = epoch_loop.val_loop._results
        self._before_validation: MetricsState = {}
        self._restored_keys: set[str] = set()

    def note_validation_start(self) -> None:
        if not self._trainer.sanity_checking:
            self._before_validation = self._read_now()

    def read(self, *, redo_validation: bool) -> MetricsState:
        """Return plain data on the CPU. No rank waits for another."""
        trainer = self._trainer
        if trainer.validating and redo_validation:
            return self._before_validation
        if trainer.training and self._connector._first_loop_iter is not None:
            # In a batch's last hooks, Lightning has yet to take over that batch's values.
            _ = trainer.callback_metrics, trainer.logged_metrics, trainer.progress_bar_metrics
        state = self._read_now()
        if trainer.validating:
            state["is_first_batch"] = self._before_validation.get("is_first_batch")
            state |= {"hook": None, "ends_a_validation": True}
        return state

    def write(self, state: MetricsState) -> None:
        """This may be repeated, and also does what Lightning was about to do after the save."""
        connector, module = self._connector, self._trainer.lightning_module
        metrics = self._torchmetrics()
        for name, saved in state["torchmetrics"].items():
            if name in metrics and type(metrics[name]).__name__ == saved["class"]:
                _write_values(metrics[name], saved["values"], metrics[name].device)
        self._write_results(self.training_results, state["training"], metrics)
        self._write_results(self._validation_results, state["validation"], metrics)
        self._restored_keys = set(state["training"])
        for name, values in zip(_LAST_VALUES, state["last_values"], strict=True):
            setattr(connector, name, _copied_to(module.device, values))
        # Lightning clears a hook's sums if these two say that an epoch has just begun.
        connector._first_loop_iter, connector._current_fx = state["is_first_batch"], state["hook"]
        if state.get("ends_a_validation"):
            self._validation_results.reset()
        self._validation_results.clear()  # The next validation registers what it logs.
        if state["ends_an_epoch"]:
            connector.epoch_end_reached()
            connector.on_epoch_end()
            connector.reset_results()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def log_despite_edits(
        self, log: Callable[..., None], hook: str, name: str, *args: Any, **kwargs: Any
    ) -> None:
        """Lightning refuses a call of `self.log` whose arguments differ from the restored ones."""
        try:
            log(hook, name, *args, **kwargs)
        except _module_of(self.training_results).MisconfigurationException:
            key = f"{hook}.{name}"
            if key not in self._restored_keys:
                raise
            self._restored_keys.remove(key)
            if not self.training_results.pop(key).has_reset:
                log_once(f"{name} is logged with other arguments now, so its average starts again")
            log(hook, name, *args, **kwargs)

    def _read_now(self) -> MetricsState:
        connector, epochs = self._connector, self._trainer.fit_loop.epoch_progress.total
        return {
            "torchmetrics": {
                name: {"class": type(metric).__name__, "values": _read_values(metric)}
                for name, metric in self._torchmetrics().items()
            },
            "training": _read_results(self.training_results),
            "validation": _read_results(self._validation_results),
            "last_values": [_numbers_in(getattr(connector, name)) for name in _LAST_VALUES],
            "is_first_batch": connector._first_loop_iter,
            "hook": connector._current_fx,
            "ends_an_epoch": epochs.processed > epochs.completed,
        }

    def _torchmetrics(self) -> dict[str, Metric]:
        modules = self._trainer.lightning_module.named_modules()
        return {name: module for name, module in modules if isinstance(module, Metric)}

    def _write_results(
        self, results: Any, saved_results: dict[str, Any], metrics: dict[str, Metric]
    ) -> None:
        classes = _module_of(results)
        results.clear()
        for key, saved in saved_results.items():
            meta = classes._Metadata(**saved["arguments"])
            if not (saved["is_tensor"] or meta.metric_attribute in metrics):
                continue  # The module no longer has that metric.
            meta.sync = classes._Sync(fn=self._trainer.strategy.reduce, **saved["sync"])
            result = results[key] = classes._ResultMetric(meta, saved["is_tensor"])
            _write_values(result, saved["values"], self._trainer.lightning_module.device)
            result.has_reset = saved["has_reset"]
            if not saved["is_tensor"]:
                result.value = metrics[meta.metric_attribute]
        # Lightning looks only at the results of the loader that it has last taken a batch from.
        results.dataloader_idx = None


def has_sums(state: MetricsState) -> bool:
    """Whether any metric is partway through its batches."""
    results, metrics = state["training"].values(), state["torchmetrics"].values()
    if any(result["arguments"]["on_epoch"] and not result["has_reset"] for result in results):
        return True
    return any(metric["values"].get("_update_count") for metric in metrics)


def _module_of(results: Any) -> Any:
    """Lightning has each class in two packages."""
    return sys.modules[type(results).__module__]


def _read_results(results: Any) -> dict[str, Any]:
    saved = {}
    for key, result in results.items():
        meta = result.meta
        arguments = {name: getattr(meta, name) for name in _LOG_ARGUMENTS}
        saved[key] = {
            "arguments": arguments | {"reduce_fx": meta.reduce_fx.__name__},
            "sync": {"_should": meta.sync.should, "rank_zero_only": meta.sync.rank_zero_only},
            "is_tensor": result.is_tensor,
            "has_reset": result.has_reset,
            "values": _read_values(result),
        }
    return saved


def _read_values(metric: Metric) -> dict[str, Any]:
    """Besides its declared states, a metric may keep tensors in plain attributes."""
    values = {
        name: value
        for name, value in vars(metric).items()
        if name in metric._defaults or name in _COUNTERS or isinstance(value, torch.Tensor)
    }
    return {name: _copied_to("cpu", value) for name, value in values.items()}


def _write_values(metric: Metric, values: dict[str, Any], device: torch.device) -> None:
    metric._computed = None
    for name, value in values.items():
        stays_on_cpu = metric.compute_on_cpu and isinstance(value, list)
        setattr(metric, name, _copied_to("cpu" if stays_on_cpu else device, value))


def _numbers_in(values: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _copied_to("cpu", value)
        for name, value in values.items()
        if isinstance(value, torch.Tensor) or type(value) in (int, float)
    }


def _copied_to(device: torch.device | str, value: Any) -> Any:
    """A metric changes its tensors and its lists in place."""
    if isinstance(value, torch.Tensor):
        return value.detach().to(device, copy=True)
    if type(value) is dict:
        return {key: _copied_to(device, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_copied_to(device, item) for item in value)
    return value
