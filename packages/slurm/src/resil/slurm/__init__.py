"""Keep each experiment running as exactly one Slurm job. See docs/slurm.md."""

from typing import TYPE_CHECKING

from resil.core._lazy import lazy_exports

if TYPE_CHECKING:
    from resil.slurm._config import SlurmConfig, SubmitRules
    from resil.slurm._sheep import Sheep
    from resil.slurm._shepherd import Shepherd
    from resil.slurm._slurm import SlurmError

# Imported on first use, because every task of a job imports this package.
_HOMES = {
    "Sheep": "_sheep",
    "Shepherd": "_shepherd",
    "SlurmConfig": "_config",
    "SlurmError": "_slurm",
    "SubmitRules": "_config",
}

__all__ = ["Sheep", "Shepherd", "SlurmConfig", "SlurmError", "SubmitRules"]

__getattr__ = lazy_exports(__name__, _HOMES)
