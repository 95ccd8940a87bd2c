"""Tell the launcher what an unchanged script is doing."""

import functools
import math
import os
import signal
import sys
import time
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from resil.core.hooks.after_import import after_import
from resil.core.hooks.finite import finite_watch
from resil.core.hooks.graphs import current_capture
from resil.core.hooks.steps import after_each_step, before_first_step, report_compiled_step
from resil.core.ipc.counters import DEBUGGER_SECTION
from resil.core.ipc.link import Link
from resil.core.ipc.remarks import optional_work
from resil.core.system.gpu import own_gpu_uuid
from resil.launch._probes import accelerate_config, compile_cache, process_groups, stack_dump
from resil.launch._probes.step_timer import StepTimer
from resil.launch._warm import dynamo

if TYPE_CHECKING:
    from torch.optim import Optimizer

_LIGHTNING = ("lightning.pytorch", "pytorch_lightning")


def install_probes(link: Link) -> None:
    counter = _StepCounter(link)
    after_import("torch.optim.optimizer", lambda _: counter.hook_into_optimizers())
    after_import("torch.optim.optimizer", lambda _: finite_watch())
    after_import("torch.amp.grad_scaler", counter.hook_into_scaler)
    after_import(process_groups.MODULE, lambda module: process_groups.install(link, module))
    after_import("torch.nn.parallel.distributed", lambda module: _time_ddp(link, module))
    # The compiler calls a function with this mark while it traces, and leaves it out of the graph.
    after_import(dynamo.MODULE, lambda module: module.assume_constant_result(report_compiled_step))
    after_import(dynamo.MODULE, compile_cache.install)
    after_import("torch.utils.data.dataloader", lambda module: _count_batches(link, module))
    after_import("accelerate", lambda _: accelerate_config.mention_what_is_not_applied())
    after_import("pdb", lambda module: _report_prompts(link, module))
    for package in _LIGHTNING:
        after_import(package, lambda _: _report_lightnings_handler(link))


class _StepCounter:
    """Counts one step for each iteration, however many optimizers it steps or wraps."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._origin: dict[str, object] | None = None
        self._stepped: set[int] = set()  # These optimizers have stepped in this iteration.
        self._timer = StepTimer(link.counters)
        self._has_peers = False

    def hook_into_optimizers(self) -> None:
        before_first_step(self._note_origin)
        after_each_step(self._after_step)

    def hook_into_scaler(self, module: Any) -> None:
        """Count a step that a scaler skips for an overflow, as the optimizer's hook misses it."""
        update = module.GradScaler.update
        steps_at_update: WeakKeyDictionary[object, int] = WeakKeyDictionary()

        @functools.wraps(update)
        def counting(scaler: Any, *args: Any, **kwargs: Any) -> None:
            update(scaler, *args, **kwargs)
            is_traced = sys.modules["torch"].compiler.is_compiling() or current_capture()
            if scaler.is_enabled() and not is_traced:
                if steps_at_update.get(scaler, 0) == self._link.counters.steps:
                    self._count()
                steps_at_update[scaler] = self._link.counters.steps

        module.GradScaler.update = counting

    def _note_origin(self, optimizer: "Optimizer") -> None:
        if self._origin is None:
            self._origin = _origin(optimizer)

    def _after_step(self, optimizer: "Optimizer") -> None:
        key = hash(optimizer)  # Each call of `id` would run the audit hooks.
        if self._stepped and key not in self._stepped:
            self._stepped.add(key)
            self._link.counters.beat()
            return
        self._stepped = {key}
        self._count()
        if self._has_peers:
            self._timer.end_step(optimizer)

    def _count(self) -> None:
        if self._link.counters.count_step() == 1:
            link, self._has_peers = self._link, os.environ.get("WORLD_SIZE", "1") != "1"
            link.send(
                "first_step",
                at=time.monotonic(),
                settings=dynamo.settings(),
                origin=self._origin or {},
                gpu=own_gpu_uuid(),
                phases=link.phases,
                script_began_at=link.script_began_at,
                last_phase_ended_at=link.last_phase_ended_at,
            )


def _origin(optimizer: "Optimizer") -> dict[str, object]:
    """Look for the sign of a resume that any script leaves: state before the first step."""
    # A user's optimizer may keep anything in its state.
    with optional_work("the optimizer's state does not show whether the script has resumed"):
        first: Any = next(filter(None, optimizer.state.values()), {})
        # Adam and its kin count their steps, so for them no state means step 0.
        if "step" in first or (not first and "betas" in optimizer.defaults):
            return {"from_step": int(first.get("step", 0))}
        return {"had_state": bool(first)}
    return {}


def _count_batches(link: Link, module: Any) -> None:
    """A validation on a GPU waits at one line nearly all the time; only its batches show that
    it moves. The class is private, but torch has no hook here."""
    iterator = getattr(module, "_BaseDataLoaderIter", None)
    if iterator is None:
        return
    fetch = iterator.__next__

    @functools.wraps(fetch)
    def counting(loader: object) -> object:
        batch = fetch(loader)
        link.counters.count_batch()
        return batch

    iterator.__next__ = counting


def _time_ddp(link: Link, module: Any) -> None:
    build = module.DistributedDataParallel.__init__

    @functools.wraps(build)
    def timed(*args: Any, **kwargs: Any) -> None:
        with link.phase("DDP"):
            build(*args, **kwargs)

    module.DistributedDataParallel.__init__ = timed


def _report_prompts(link: Link, module: Any) -> None:
    interact = module.Pdb.interaction

    @functools.wraps(interact)
    def reporting(*args: Any, **kwargs: Any) -> Any:
        with link.counters.in_section(DEBUGGER_SECTION, math.inf):
            return interact(*args, **kwargs)

    module.Pdb.interaction = reporting


def _report_lightnings_handler(link: Link) -> None:
    """Lightning's SIGTERM handler runs a collective, so it is of no use once a rank is lost."""
    install_handler = signal.signal

    @functools.wraps(install_handler)
    def reporting(signalnum: int, handler: Any) -> Any:
        earlier = install_handler(signalnum, handler)
        if signalnum == signal.SIGTERM:
            link.send("lightning_handler", active=type(handler).__module__.startswith(_LIGHTNING))
        elif signalnum == stack_dump.FORCED_SIGNAL:  # Lightning resets all signals after a fit.
            stack_dump.install_forced()
        return earlier

    signal.signal = reporting
