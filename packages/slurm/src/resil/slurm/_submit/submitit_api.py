"""All that resil uses of submitit, including its private `_make_sbatch_string`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import submitit
from submitit.slurm.slurm import _make_sbatch_string

from resil.slurm._sbatch import Options
from resil.slurm._state.states import is_over


def batch_script(options: Options, setup: Sequence[str], command: str) -> str:
    unset: dict[str, Any] = {"time": None, "wckey": None}  # The site's defaults then apply.
    return _make_sbatch_string(
        command,
        folder=Path(),
        setup=list(setup) or None,
        stderr_to_stdout=True,
        use_srun=False,
        # submitit spells its own keys with underscores, and ours must match to replace them.
        additional_parameters={
            name if name == "open-mode" else name.replace("-", "_"): value
            for name, value in options.items()
        },
        **unset,
    )


class JobHandle(submitit.Job[None]):
    """A submitit handle on a job. It has no result, and takes its state from the shepherd, because
    submitit's own watcher would report a job that is being requeued as finished."""

    def __init__(
        self, log: Path, job_id: str, ask: Callable[[], str], cancel: Callable[[], object]
    ) -> None:
        super().__init__(log.parent, job_id)
        self._log = log
        self._ask = ask
        self._cancel = cancel

    @property
    def state(self) -> str:
        return self._ask()

    def get_info(self, mode: str = "force") -> dict[str, str]:
        return {"JobID": self.job_id, "State": self.state}

    def done(self, force_check: bool = False) -> bool:
        return is_over(self.state)

    def cancel(self, check: bool = True) -> None:
        self._cancel()

    def stdout(self) -> str | None:
        return (self._log.exists() and self._log.read_text(errors="replace")) or None

    stderr = stdout
