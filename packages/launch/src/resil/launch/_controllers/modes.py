"""The run modes besides collective training, and how a mode is found by its name."""

from dataclasses import replace
from functools import cached_property

from resil.core import UsageError
from resil.launch._controllers import paddle
from resil.launch._controllers.base import Controller
from resil.launch._controllers.collective import CollectiveController
from resil.launch._controllers.ipu import IPUController
from resil.launch._process.placement import Placement, place_workers
from resil.launch._spec.addresses import Endpoint

PLUG_IN_GROUP = "resil.run_modes"


class ControllerMode:
    """The names of the built-in run modes, as `LaunchOptions.run_mode` takes them."""

    COLLECTIVE = "collective"
    PS = "ps"
    RPC = "rpc"
    IPU = "ipu"


class RPCController(CollectiveController):
    """Starts workers for `torch.distributed.rpc`, each with a name in `RESIL_WORKER_NAME`."""

    def _environment(self, rank: int, placement: Placement) -> dict[str, str]:
        name = {"RESIL_WORKER_NAME": f"worker{rank}"}
        return super()._environment(rank, placement) | name | self._loopback_defaults()


class PSController(CollectiveController):
    """Starts parameter servers and trainers, the same numbers of them on each node."""

    def build_job(self) -> None:
        self._join(self._servers + self.pod_replicas(), with_ports=True)

    def build_pod(self) -> None:
        job, servers = self.job, self._servers
        everyone = [
            [str(Endpoint(pod.store_address, port)) for port in pod.ports[: pod.workers]]
            for pod in job.pods
        ]
        roles = {"server": slice(0, servers), "trainer": slice(servers, None)}
        endpoints = {
            role: [addresses[part] for addresses in everyone] for role, part in roles.items()
        }
        lists = {
            f"RESIL_{role.upper()}_ENDPOINTS": ",".join(address for pod in pods for address in pod)
            for role, pods in endpoints.items()
        }
        on_cpu = [Placement(local_rank, None, ()) for local_rank in range(servers)]
        rank = job.first_rank
        for role, placements in (("server", on_cpu), ("trainer", self._placements)):
            pods = endpoints[role]
            for local_rank, placement in enumerate(placements):
                role_rank = sum(map(len, pods[: job.pod_rank])) + local_rank
                own = {
                    "ROLE_NAME": role,
                    "ROLE_RANK": str(role_rank),
                    "ROLE_WORLD_SIZE": str(sum(map(len, pods))),
                    "RESIL_ENDPOINT": pods[job.pod_rank][local_rank],
                    "RESIL_WORKER_NAME": f"{role}{role_rank}",
                }
                env = self._environment(rank, placement) | lists | own | self._loopback_defaults()
                env |= paddle.ps_variables(job, env) if self.options.paddle else {}
                name, entrypoint = f"{role}-{role_rank}", self.entrypoint_for(local_rank)
                self.add_container(
                    entrypoint, name=name, env=env, cpus=placement.cpus, service=role == "server"
                )
                rank += 1

    @property
    def _servers(self) -> int:
        return self.options.server_num or 1

    @cached_property
    def _placements(self) -> list[Placement]:
        """Only the trainers are placed on devices."""
        count = self.options.trainer_num or self.options.nproc_per_node
        return place_workers(replace(self.options, nproc_per_node=count))


def controller_for(mode: str) -> type[Controller]:
    built_in = {"collective": CollectiveController, "ps": PSController, "rpc": RPCController}
    if mode in built_in:
        return built_in[mode]
    from importlib.metadata import entry_points  # It would slow every start by a tenth.

    plug_ins = entry_points(group=PLUG_IN_GROUP)
    if mode == ControllerMode.IPU and mode not in plug_ins.names:  # Users had to write their own.
        return IPUController
    if mode not in plug_ins.names:
        known = ", ".join([*built_in, ControllerMode.IPU, *plug_ins.names])
        raise UsageError(
            f"--run-mode {mode} is not installed; choose from {known}, "
            f"or install a package with a Controller in the entry point group {PLUG_IN_GROUP} "
            "(see docs/guides/run-modes.md)"
        )
    try:
        found = plug_ins[mode].load()
    except Exception as error:
        raise UsageError(f"--run-mode {mode}: its plug-in cannot be loaded: {error!r}") from None
    if not (isinstance(found, type) and issubclass(found, Controller)):
        raise UsageError(f"--run-mode {mode}: {plug_ins[mode].value} is not a Controller subclass")
    return found
