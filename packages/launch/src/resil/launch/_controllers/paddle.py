"""The variables that PaddlePaddle's own launcher gives its workers, for `--paddle`."""

import os
from collections.abc import Mapping

from resil.launch._process.placement import Placement
from resil.launch._spec.addresses import Endpoint
from resil.launch._spec.job import Job


def collective_variables(
    job: Job, rank: int, placement: Placement, has_gpus: bool
) -> dict[str, str]:
    """Each pod has a port for each worker, and then one more. Paddle's store is not torch's."""
    pod, local_rank = job.pods[job.pod_rank], rank - job.first_rank
    endpoints = [str(Endpoint(p.store_address, port)) for p in job.pods for port in p.ports[:-1]]
    variables = {
        "MASTER": _spare_endpoint(job),
        "MASTER_ENDPOINT": _spare_endpoint(job),
        "NNODES": len(job.pods),
        "GLOBAL_SIZE": job.world_size,
        "GLOBAL_RANK": rank,
        "LOCAL_SIZE": pod.workers,
        "LOCAL_RANK": local_rank,
        "RANK_IN_NODE": local_rank,
        "TRAINERS_NUM": job.world_size,
        "TRAINER_ID": rank,
        "TRAINER_ENDPOINTS": ",".join(endpoints),
        "CURRENT_ENDPOINT": endpoints[rank],
        "WORKER_ENDPOINT": endpoints[rank],
    }
    if has_gpus:
        return _prefixed(variables) | {"FLAGS_selected_gpus": str(placement.local_rank)}
    return _prefixed(
        variables | {"DISTRI_BACKEND": os.environ.get("PADDLE_DISTRI_BACKEND", "gloo")}
    )


def ps_variables(job: Job, ours: Mapping[str, str]) -> dict[str, str]:
    """`ours` are resil's own variables for the same worker."""
    is_server = ours["ROLE_NAME"] == "server"
    own = Endpoint.parse(ours["RESIL_ENDPOINT"], 0)
    role = "PSERVER" if is_server else "TRAINER"
    variables = {
        "NNODES": len(job.pods),
        "PSERVERS_IP_PORT_LIST": ours["RESIL_SERVER_ENDPOINTS"],
        "TRAINER_ENDPOINTS": ours["RESIL_TRAINER_ENDPOINTS"],
        "TRAINERS_NUM": ours["RESIL_TRAINER_ENDPOINTS"].count(",") + 1,
        "PORT": own.port,
        "ROLE": role,
        "WITH_GLOO": os.environ.get("PADDLE_WITH_GLOO", "1"),
        "GLOO_RENDEZVOUS": 3,  # They meet over HTTP.
        "GLOO_HTTP_ENDPOINT": _spare_endpoint(job),
        **({} if is_server else {"TRAINER_ID": ours["ROLE_RANK"]}),
    }
    return _prefixed(variables) | {"TRAINING_ROLE": role, "POD_IP": own.host}


def _spare_endpoint(job: Job) -> str:
    return str(Endpoint(job.pods[0].store_address, job.pods[0].ports[-1]))


def _prefixed(variables: Mapping[str, object]) -> dict[str, str]:
    return {f"PADDLE_{name}": str(value) for name, value in variables.items()}
