"""Start, watch and restart the workers of a job. See docs/controller.md."""

from typing import TYPE_CHECKING

from resil.core._lazy import lazy_exports

if TYPE_CHECKING:
    from resil.launch._collective import CollectiveController
    from resil.launch._console import ConsoleHandler
    from resil.launch._controller import Controller
    from resil.launch._entrypoint import Entrypoint
    from resil.launch._inquiry import live_stacks
    from resil.launch._job import Container, Job, Pod, PodInfo
    from resil.launch._master import InMemoryMaster, Master
    from resil.launch._modes import PSController, RPCController
    from resil.launch._options import LaunchOptions, OutputOptions, RendezvousOptions
    from resil.launch._status import ContainerStatus

# Imported on first use, because every worker imports this package on its way to `_inside`.
_HOMES = {
    "CollectiveController": "_collective",
    "ConsoleHandler": "_console",
    "Container": "_job",
    "ContainerStatus": "_status",
    "Controller": "_controller",
    "Entrypoint": "_entrypoint",
    "InMemoryMaster": "_master",
    "Job": "_job",
    "LaunchOptions": "_options",
    "Master": "_master",
    "OutputOptions": "_options",
    "Pod": "_job",
    "PodInfo": "_job",
    "PSController": "_modes",
    "RPCController": "_modes",
    "RendezvousOptions": "_options",
    "live_stacks": "_inquiry",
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
