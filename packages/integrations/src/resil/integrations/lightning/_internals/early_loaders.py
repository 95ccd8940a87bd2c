"""Take over training loaders that Lightning has set up before resil's callback could see them.

A data module or an earlier callback causes that, by reading `estimated_stepping_batches` in its
`setup`, and so does a tuner. This uses Lightning's internals.
"""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from resil.checkpoint.internal import global_states, set_global_states
from resil.core.ipc.remarks import log_once


def restart_early_loaders(fit_loop: Any) -> None:
    """Begin their first pass again, this time tracked. Call it after `Loops.track_loaders`."""
    if fit_loop._combined_loader is None:
        return
    loaders = fit_loop._combined_loader.flattened
    if not all(map(_has_loaded_nothing, loaders)):
        log_once(
            "a tuner or estimated_stepping_batches has started the training data before resil saw "
            "it. It is started again, perhaps in another order; read the latter in "
            "configure_optimizers instead"
        )
    generators = [loader.generator for loader in loaders if getattr(loader, "generator", None)]
    own_states, states = [generator.get_state() for generator in generators], global_states()
    fit_loop._data_fetcher.teardown()
    fit_loop._load_combined_loader_states()
    iter(fit_loop._data_fetcher)
    # The first iterator has drawn its seed already, and a plain run draws no second one.
    set_global_states(states)
    for generator, state in zip(generators, own_states, strict=True):
        generator.set_state(state)


def _has_loaded_nothing(loader: object) -> bool:
    """Workers load at once, and Lightning takes a batch ahead from a stream."""
    return (
        isinstance(loader, DataLoader)
        and not loader.num_workers
        and not isinstance(loader.dataset, IterableDataset)
    )
