"""`hydra/launcher=resil`. See docs/guides/hydra.md.

Every Hydra program imports this, so the work is in modules that are imported only when needed.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


@dataclass
class ResilConf:
    """A key that is None takes its value from resil.toml."""

    _target_: str = "hydra_plugins.resil_launcher.ResilLauncher"

    # These are the keys of hydra-submitit-launcher. The first two have no effect.
    submitit_folder: str | None = None
    stderr_to_stdout: bool = True
    name: str | None = None
    timeout_min: int | None = None
    nodes: int | None = None
    tasks_per_node: int | None = None
    cpus_per_task: int | None = None
    cpus_per_gpu: int | None = None
    gpus_per_node: int | None = None
    gpus_per_task: int | None = None
    gres: str | None = None
    mem_gb: float | None = None
    mem_per_gpu: str | None = None
    mem_per_cpu: str | None = None
    partition: str | None = None
    qos: str | None = None
    account: str | None = None
    comment: str | None = None
    constraint: str | None = None
    exclude: str | None = None
    signal_delay_s: int | None = None
    max_num_timeout: int | None = None
    array_parallelism: int | None = None
    additional_parameters: dict[str, Any] = field(default_factory=dict)
    setup: list[str] | None = None
    srun_args: list[str] | None = None
    python: str | None = None

    # These are options of `resil submit`.
    wait: bool = True
    cluster: str | None = None
    root: str | None = None
    profile: str | None = None
    gpus: str | None = None
    wrap: str | None = None
    after: Any = None  # It is an ID, or a list of them.
    git_save: bool | None = None
    one_task_per_node: bool | None = None
    ignore: list[str] = field(default_factory=list)
    config_files: list[str] = field(default_factory=list)
    retry: bool = False
    replace: bool = False
    replace_done: bool = False
    fresh: bool = False
    accept_changes: bool = False

    # These are options of `resil launch`.
    auto_resume: bool | None = None
    max_restarts: int | None = None
    hang_timeout: str | None = None
    launch_options: list[str] = field(default_factory=list)


class ResilLauncher(Launcher):
    def __init__(self, **keys: Any) -> None:
        """The keys are read from the config, in which they keep their types."""

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self._context, self._config = hydra_context, config

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        from hydra_plugins.resil_launcher._sweep import launch

        return launch(self._context, self._config, job_overrides, initial_job_idx)


for _name, _node in {"resil": ResilConf(), "resil_local": ResilConf(cluster="local")}.items():
    ConfigStore.instance().store(group="hydra/launcher", name=_name, node=_node, provider="resil")

if os.environ.get("RESIL_RUN_DIR"):
    from hydra_plugins.resil_launcher._job import take_part

    take_part()
