"""What resil's other packages may use of this one, beyond its public names."""

from typing import TYPE_CHECKING

from resil.core.lazy import lazy_exports

if TYPE_CHECKING:
    from resil.slurm._commands import is_installed, on_each_node
    from resil.slurm._config import GROUPS, SUBMIT_OPTIONS, SubmitFlags
    from resil.slurm._sbatch import sbatch_name_of, sbatch_option_at, take_as_resils
    from resil.slurm._site import Site
    from resil.slurm._state.ledger import Root
    from resil.slurm._state.progress import read_progress
    from resil.slurm._state.results import (
        NoResultError,
        read_result,
        set_result_aside,
        store_result,
    )
    from resil.slurm._state.selection import has_name, state_filter
    from resil.slurm._submit.grids import KeyedRow
    from resil.slurm._submit.outcomes import await_ends, cause_of, error_of, note_on
    from resil.slurm._submit.retries import request_retries, with_files_as_they_are
    from resil.slurm._submit.shepherd import find_sheep
    from resil.slurm._submit.sweeps import expand

# These are imported on first use, so that `resil --help` loads only the options.
_HOMES = {
    "_commands": "is_installed on_each_node",
    "_config": "GROUPS SUBMIT_OPTIONS SubmitFlags",
    "_sbatch": "sbatch_name_of sbatch_option_at take_as_resils",
    "_site": "Site",
    "_state.ledger": "Root",
    "_state.progress": "read_progress",
    "_state.results": "NoResultError read_result set_result_aside store_result",
    "_state.selection": "has_name state_filter",
    "_submit.grids": "KeyedRow",
    "_submit.outcomes": "await_ends cause_of error_of note_on",
    "_submit.retries": "request_retries with_files_as_they_are",
    "_submit.shepherd": "find_sheep",
    "_submit.sweeps": "expand",
}

__all__ = [
    "GROUPS",
    "SUBMIT_OPTIONS",
    "KeyedRow",
    "NoResultError",
    "Root",
    "Site",
    "SubmitFlags",
    "await_ends",
    "cause_of",
    "error_of",
    "expand",
    "find_sheep",
    "has_name",
    "is_installed",
    "note_on",
    "on_each_node",
    "read_progress",
    "read_result",
    "request_retries",
    "sbatch_name_of",
    "sbatch_option_at",
    "set_result_aside",
    "state_filter",
    "store_result",
    "take_as_resils",
    "with_files_as_they_are",
]

__getattr__ = lazy_exports("resil.slurm", _HOMES)
