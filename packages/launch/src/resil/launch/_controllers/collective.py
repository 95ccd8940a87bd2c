"""Collective training: equal workers that find each other as they do under torchrun."""

import logging
import os
import socket
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property

from resil.core.system.processes import signal_name
from resil.launch._controllers import paddle
from resil.launch._controllers.base import Controller
from resil.launch._process.placement import Placement, place_workers
from resil.launch._spec.addresses import is_loopback

_log = logging.getLogger("resil.launch")

_DRIVER = "/dev/nvidiactl"


class CollectiveController(Controller):
    """Starts `nproc_per_node` equal workers with torchrun's variables. It is the default mode."""

    _ports: Sequence[int] = ()

    def build_job(self) -> None:
        self._join(self.pod_replicas(), with_ports=self.options.paddle)

    def build_pod(self) -> None:
        for local_rank, placement in enumerate(self._placements):
            rank = self.job.first_rank + local_rank
            env = self._environment(rank, placement)
            entrypoint = self.entrypoint_for(local_rank)
            if self.options.paddle:
                has_gpus = os.environ.get("CUDA_VISIBLE_DEVICES") != "" and os.path.exists(_DRIVER)
                env |= paddle.collective_variables(self.job, rank, placement, has_gpus)
            self.add_container(entrypoint, name=f"rank-{rank}", env=env, cpus=placement.cpus)

    def _join(self, workers: int, *, with_ports: bool) -> None:
        if with_ports:
            self._ports = _free_ports(self._ports or [0] * (workers + self.options.paddle))
        self.join_job(workers, self._ports)

    @cached_property
    def _placements(self) -> list[Placement]:
        placements = place_workers(self.options)
        shown = self.options.output.local_ranks_filter
        if shown and not any(rank < len(placements) for rank in shown):
            _log.warning("--local-ranks-filter names no rank that exists, so no output is shown")
        return placements

    def _loopback_defaults(self) -> dict[str, str]:
        """Keep a loopback job on loopback. RPC would listen on the machine's own address."""
        if not is_loopback(self.job.pods[0].store_address):
            return {}
        return {
            name: os.environ.get(name, "lo") for name in ("TP_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME")
        }

    def _environment(self, rank: int, placement: Placement) -> dict[str, str]:
        job = self.job
        workers = job.pods[job.pod_rank].workers
        signals = ",".join(map(signal_name, self.options.signals_to_handle))
        env = {
            "RANK": rank,
            "LOCAL_RANK": placement.local_rank,
            "WORLD_SIZE": job.world_size,
            "LOCAL_WORLD_SIZE": workers,
            "GROUP_RANK": job.pod_rank,
            "GROUP_WORLD_SIZE": len(job.pods),
            "ROLE_NAME": self.options.role,
            "ROLE_RANK": rank,
            "ROLE_WORLD_SIZE": job.world_size,
            "MASTER_ADDR": job.pods[0].store_address,
            "MASTER_PORT": job.pods[0].store_port,
            "TORCHELASTIC_RUN_ID": job.id,
            "TORCHELASTIC_RESTART_COUNT": job.attempt,
            "TORCHELASTIC_MAX_RESTARTS": self.options.max_restarts,
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "TORCHELASTIC_SIGNALS_TO_HANDLE": signals or "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
        }
        if workers > 1:  # Otherwise each worker would start a thread for every core.
            env["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", 1)
        if placement.visible_devices is not None:
            env["CUDA_VISIBLE_DEVICES"] = placement.visible_devices
        return {name: str(value) for name, value in env.items()}


def _free_ports(wanted: Sequence[int]) -> list[int]:
    """Pick free ports. Keeping the wanted ones keeps a template that has read them warm."""
    with ExitStack() as held:
        probes = [held.enter_context(socket.socket()) for _ in wanted]
        for probe, port in zip(probes, wanted, strict=True):
            try:
                probe.bind(("", port))
            except OSError:
                probe.bind(("", 0))
        return [probe.getsockname()[1] for probe in probes]
