"""Start, watch and restart the workers of a job. See docs/guides/controller.md."""

from typing import TYPE_CHECKING

from resil.core.lazy import lazy_exports

if TYPE_CHECKING:
    from resil.launch._controllers.base import Controller, ControllerBase
    from resil.launch._controllers.collective import CollectiveController
    from resil.launch._controllers.modes import ControllerMode, PSController, RPCController
    from resil.launch._monitoring.stacks_socket import live_stacks
    from resil.launch._monitoring.usage import Watcher
    from resil.launch._output.console import ConsoleHandler
    from resil.launch._rendezvous.master import InMemoryMaster, Master
    from resil.launch._spec.entrypoint import Entrypoint
    from resil.launch._spec.job import Container, Job, Pod, PodInfo
    from resil.launch._spec.options import LaunchOptions, OutputOptions, RendezvousOptions
    from resil.launch._spec.status import ContainerStatus

# These are imported on first use, as every worker imports this package on its way to `_worker`.
_HOMES = {
    "_controllers.base": "Controller ControllerBase",
    "_controllers.collective": "CollectiveController",
    "_controllers.modes": "ControllerMode PSController RPCController",
    "_monitoring.usage": "Watcher",
    "_monitoring.stacks_socket": "live_stacks",
    "_output.console": "ConsoleHandler",
    "_rendezvous.master": "InMemoryMaster Master",
    "_spec.entrypoint": "Entrypoint",
    "_spec.job": "Container Job Pod PodInfo",
    "_spec.options": "LaunchOptions OutputOptions RendezvousOptions",
    "_spec.status": "ContainerStatus",
}
__all__ = [
    "CollectiveController",
    "ConsoleHandler",
    "Container",
    "ContainerStatus",
    "Controller",
    "ControllerBase",
    "ControllerMode",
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
    "Watcher",
    "live_stacks",
]

__getattr__ = lazy_exports(__name__, _HOMES)
