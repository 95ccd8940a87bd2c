"""Start, watch and restart the workers of a job. See docs/controller.md."""

from typing import TYPE_CHECKING

from resil.core.lazy import lazy_exports

if TYPE_CHECKING:
    from resil.launch._controllers.base import Controller
    from resil.launch._controllers.collective import CollectiveController
    from resil.launch._controllers.modes import PSController, RPCController
    from resil.launch._monitoring.stacks_socket import live_stacks
    from resil.launch._output.console import ConsoleHandler
    from resil.launch._rendezvous.local import InMemoryMaster, Master
    from resil.launch._spec.entrypoint import Entrypoint
    from resil.launch._spec.job import Container, Job, Pod, PodInfo
    from resil.launch._spec.options import LaunchOptions, OutputOptions, RendezvousOptions
    from resil.launch._spec.status import ContainerStatus

# Imported on first use, because every worker imports this package on its way to `_runtime`.
_HOMES = {
    "CollectiveController": "_controllers.collective",
    "ConsoleHandler": "_output.console",
    "Container": "_spec.job",
    "ContainerStatus": "_spec.status",
    "Controller": "_controllers.base",
    "Entrypoint": "_spec.entrypoint",
    "InMemoryMaster": "_rendezvous.local",
    "Job": "_spec.job",
    "LaunchOptions": "_spec.options",
    "Master": "_rendezvous.local",
    "OutputOptions": "_spec.options",
    "Pod": "_spec.job",
    "PodInfo": "_spec.job",
    "PSController": "_controllers.modes",
    "RPCController": "_controllers.modes",
    "RendezvousOptions": "_spec.options",
    "live_stacks": "_monitoring.stacks_socket",
}

__all__ = [
    "CollectiveController",
    "ConsoleHandler",
    "Container",
    "ContainerStatus",
    "Controller",
    "Entrypoint",
    "InMemoryMaster",
    "Job",
    "LaunchOptions",
    "Master",
    "OutputOptions",
    "PSController",
    "Pod",
    "PodInfo",
    "RPCController",
    "RendezvousOptions",
    "live_stacks",
]

__getattr__ = lazy_exports(__name__, _HOMES)
