"""Keep each experiment running as exactly one Slurm job. See docs/guides/slurm.md."""

from typing import TYPE_CHECKING

from resil.core.lazy import lazy_exports

if TYPE_CHECKING:
    from resil.slurm._commands import SlurmError
    from resil.slurm._config import SlurmConfig, SubmitRules
    from resil.slurm._submit.executor import Executor, JobFuture
    from resil.slurm._submit.outcomes import JobError
    from resil.slurm._submit.shepherd import Sheep, Shepherd, no_log

# These names are imported on first use, because every task of a job imports this package.
_HOMES = {
    "_commands": "SlurmError",
    "_config": "SlurmConfig SubmitRules",
    "_submit.executor": "Executor JobFuture",
    "_submit.outcomes": "JobError",
    "_submit.shepherd": "Sheep Shepherd no_log",
}
__all__ = [
    "Executor",
    "JobError",
    "JobFuture",
    "Sheep",
    "Shepherd",
    "SlurmConfig",
    "SlurmError",
    "SubmitRules",
    "no_log",
]

__getattr__ = lazy_exports(__name__, _HOMES)
