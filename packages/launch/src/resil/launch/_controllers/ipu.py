"""Graphcore's IPUs, whose workers `poprun` starts. The options are those of Paddle's launcher."""

import argparse
import os
import shutil
from typing import NoReturn

from resil.core import UsageError
from resil.launch._controllers.base import Controller
from resil.launch._spec.entrypoint import python_executable

_PORT = 8090


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"ipu: {message}; see docs/guides/run-modes.md")


class IPUController(Controller):
    def build_pod(self) -> None:
        if not shutil.which("poprun"):
            raise UsageError("ipu mode needs poprun, of Graphcore's SDK; put it on the PATH")
        entrypoint = self.entrypoint_for(0)
        if entrypoint.target != "ipu" or len(self.options.devices) != 1:
            raise UsageError("give the number of IPUs and then `ipu`, as in --devices 4 ipu ...")
        self.add_container(_poprun(self.options.devices[0], entrypoint.args), name="poprun")


def _poprun(ipus: int, words: tuple[str, ...]) -> list[str]:
    parser = _Parser(add_help=False)
    for name in ("hosts", "nproc_per_host", "ipus_per_replica", "ipu_partition", "vipu_server"):
        kind = int if "_per_" in name else str
        parser.add_argument(*{f"--{name}", f"--{name.replace('_', '-')}"}, type=kind, required=True)
    parser.add_argument("script")
    parser.add_argument("args", nargs=argparse.REMAINDER)
    given = parser.parse_args(words)
    hosts = given.hosts.replace(" ", "").split(",")
    per_host = given.nproc_per_host
    instances = len(hosts) * per_host
    if min(ipus, per_host, given.ipus_per_replica) < 1 or ipus % (
        given.ipus_per_replica * instances
    ):
        raise UsageError(
            f"{ipus} IPUs do not divide among {instances} processes in replicas of "
            f"{given.ipus_per_replica}; change --devices"
        )
    endpoints = [f"{host}:{_PORT}" for host in hosts]
    shared = {"PADDLE_TRAINERS_NUM": instances, "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints)}
    if level := os.environ.get("POPART_LOG_LEVEL"):
        shared["POPART_LOG_LEVEL"] = level
    own = (
        f"--instance-mpi-local-args={index}:"
        + _exported(
            PADDLE_TRAINER_ID=index,
            PADDLE_CURRENT_ENDPOINT=endpoints[index // per_host],
            PADDLE_RANK_IN_NODE=index % per_host,
        )
        for index in range(instances)
    )
    return [
        "poprun",
        f"--num-instances={instances}",
        f"--num-replicas={ipus // given.ipus_per_replica}",
        f"--ipus-per-replica={given.ipus_per_replica}",
        f"--host={','.join(hosts)}",
        f"--vipu-partition={given.ipu_partition}",
        f"--vipu-server-host={given.vipu_server}",
        "--update-partition=no",
        "--vipu-server-timeout=120",
        "--print-topology=yes",
        "--numa-aware=yes",
        f"--mpi-local-args={_exported(**shared)}",
        *own,
        python_executable(),
        given.script,
        *given.args,
    ]


def _exported(**variables: object) -> str:
    return " ".join(f"-x {name}={value}" for name, value in variables.items())
