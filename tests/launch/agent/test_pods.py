"""Launchers with the variables, names, signals and PID namespace of pods. No cluster is used."""

import os
import signal

import psutil
import pytest
import yaml

from cluster import expect_all, free_port
from harness import BIN, EXAMPLES, UNSHARE

pytestmark = pytest.mark.usefixtures("namespaces")

MANIFESTS = EXAMPLES / "kubernetes"
DOMAIN = "run-7.team.svc.cluster.local"
# As a kubelet does, this gives the pod a name, /etc/hosts, and a /dev with the termination log.
SET_UP = """
    set -e; name=$1; shift
    hostname $name; mount --bind hosts /etc/hosts
    mkdir dev-$name; cd dev-$name; mkdir shm; touch null zero urandom termination-log
    for each in null zero urandom shm; do mount --bind /dev/$each $each; done
    cd ..; mount --rbind dev-$name /dev
    exec "$@"
"""
MEETING = """
    import torch, torch.distributed as dist
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(75))
    dist.init_process_group("gloo")
    dist.all_reduce(total := torch.ones(()))
    mark(f"rank-{rank()}", f"{os.uname().nodename} {total:.0f}")
    ready()
    idle()
"""


def pod(work, name, *words, env=None, domain=f".{DOMAIN}"):
    if not (work / "hosts").exists():
        names = ("run-7-0", "run-7-1", "run-7-master-0", "run-7-worker-0", "run-7-worker-1")
        lines = (f"127.0.0.{n + 11} {each}{domain} {each}\n" for n, each in enumerate(names))
        work.write("hosts", "127.0.0.1 localhost\n" + "".join(lines))
    inside = "--pid", "--fork", "--mount-proc", "--uts", "--kill-child"
    command = "sh", "-c", SET_UP, "-", name, BIN / "resil", "launch", *words
    return work.start(*UNSHARE, *inside, *command, env={"GLOO_SOCKET_IFNAME": "lo", **(env or {})})


def first_process(started):
    return psutil.Process(started.pid).children()[0]


def termination_log(work, name):
    return (work / f"dev-{name}" / "termination-log").read_text()


def test_as_pid_1_it_reaps_orphans_and_hears_the_notice(work):
    work.script("""
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(75))
        ready()
        idle()
    """)
    started = pod(work, "run-7-0", "train.py")
    started.await_ready(1)
    init = first_process(started)
    if os.geteuid() == 0:  # This is what `kubectl exec` may leave behind.
        work.start("nsenter", f"--target={init.pid}", "--pid", "sh", "-c", "sleep 1000 &").expect(0)
        orphan = started.until(lambda: [p for p in init.children() if p.name() == "sleep"], "it")[0]
        orphan.kill()
        started.until(lambda: not psutil.pid_exists(orphan.pid), "the orphan to be reaped")
    init.terminate()
    started.expect(75)
    assert "run it again to continue" in termination_log(work, "run-7-0")


def test_a_notice_during_its_own_start_is_not_lost(work):
    work.script("mark('started')")
    work.write("slow/typer.py", "import kit; kit.mark('importing'); kit.idle()")
    started = pod(work, "run-7-0", "train.py", env={"PYTHONPATH": f"slow:{work.path}"})
    started.await_mark("importing")
    first_process(started).terminate()
    started.expect(128 + signal.SIGTERM)


def test_the_root_cause_is_in_the_termination_log(work):
    work.script("raise ValueError(f'no such shard: {os.environ[\"MY_TOKEN\"]} ' + 'x' * 9000)")
    env = {"MY_TOKEN": "abracadabra"}
    pod(work, "run-7-0", "--stopped-exit-code=143", "train.py", env=env).expect(1)
    text = termination_log(work, "run-7-0")
    assert text.startswith("Root cause")
    assert "no such shard: ***" in text
    assert len(text.encode()) <= 4096


def variables(kind, index, port):
    """Return the pod's name, and what its controller sets."""
    if kind == "indexed-job":
        return f"run-7-{index}", {"JOB_COMPLETION_INDEX": str(index)}
    env = {"PET_NNODES": "2", "PET_NPROC_PER_NODE": "1"}
    if kind == "elastic":
        env |= {"PET_NNODES": "1:2", "PET_RDZV_BACKEND": "c10d", "PET_RDZV_ID": "run-7"}
        env |= {"PET_RDZV_ENDPOINT": f"run-7-worker-0:{port}", "PET_MAX_RESTARTS": "3"}
        # These pods share one network, so each would take the endpoint for its own.
        env["PET_RDZV_CONF"] = f"is_host={int(index == 0)}"
        return f"run-7-worker-{index}", env
    first = f"run-7-0.{DOMAIN}" if kind == "trainjob" else "run-7-master-0"
    env |= {"PET_MASTER_ADDR": first, "PET_MASTER_PORT": str(port), "PET_NODE_RANK": str(index)}
    if kind == "trainjob":
        return f"run-7-{index}", env | {"JOB_COMPLETION_INDEX": str(index)}
    env |= {"MASTER_ADDR": first, "MASTER_PORT": str(port), "RANK": str(index), "WORLD_SIZE": "2"}
    return ("run-7-master-0", "run-7-worker-0")[index], env


def container_in(manifest):
    def find(value):
        if isinstance(value, dict) and "command" in value:
            yield value
        elif isinstance(value, dict | list):
            for each in value.values() if isinstance(value, dict) else value:
                yield from find(each)

    return next(find(list(yaml.safe_load_all((MANIFESTS / f"{manifest}.yaml").read_text()))))


@pytest.mark.parametrize(
    ("kind", "status"),
    [
        ("indexed-job", 75),
        pytest.param("pytorchjob", 143, marks=pytest.mark.thorough),
        pytest.param("elastic", 143, marks=pytest.mark.thorough),
        pytest.param("trainjob", 75, marks=pytest.mark.thorough),
    ],
)
def test_the_pods_of_each_manifest_find_each_other_and_stop_together(work, kind, status):
    work.script(MEETING)
    container = container_in("pytorchjob" if kind == "elastic" else kind)
    words = [w.replace("s3://", f"local://{work.path}/") for w in container["command"][2:]]
    own = {each["name"]: each["value"] for each in container.get("env", ())}
    port, pods, names = free_port(), [], []
    for index in (1, 0):  # The one that hosts the store may well come last.
        name, env = variables(kind, index, port)
        pods.append(pod(work, name, *words, env=own | env))
        names.insert(0, name)
    pods[0].await_ready(2)
    found = [(work / f"rank-{rank}").read_text() for rank in range(2)]
    assert (sorted(found) if kind == "elastic" else found) == [f"{name} 2" for name in names]
    first_process(pods[kind == "elastic"]).terminate()
    assert "no effect" not in "".join(expect_all(pods, status))
    assert len(list((work / "bucket" / "run-7").iterdir())) == 1


def test_an_indexed_job_with_no_service_is_told_what_it_lacks(work):
    work.script("pass")
    env = {"JOB_COMPLETION_INDEX": "1", "PET_NNODES": "2"}
    assert "headless Service" in pod(work, "run-7-1", "train.py", env=env, domain="").expect(2)


def test_separate_pods_of_an_indexed_job_have_separate_runs(work):
    work.script("pass")
    for index in "01":
        words = "--auto-resume", f"--checkpoint-dir=local://{work.path}/runs", "train.py"
        work.launch(*words, env={"JOB_COMPLETION_INDEX": index}).expect(0)
    assert len(list((work / "runs").iterdir())) == 2


def test_the_manifests_fit_the_published_schemas():
    import kubernetes_validate
    from kubeflow_trainer_api import models

    kinds = []
    for file in sorted(MANIFESTS.iterdir()):
        for document in yaml.safe_load_all(file.read_text()):
            kinds.append(kind := document["kind"])
            if kind == "PyTorchJob":  # Its own schema is in no package, but that of its pods is.
                replicas = document["spec"]["pytorchReplicaSpecs"].values()
                template = next(iter(replicas))["template"]
                document = {"apiVersion": "v1", "kind": "Pod", "metadata": {}, **template}
            if document["apiVersion"].startswith("trainer."):
                model = getattr(models, f"TrainerV1alpha1{kind}")
                assert model.from_dict(document).to_dict() == document
            else:
                kubernetes_validate.validate(document, "1.33", strict=True)
    assert kinds == ["Service", "Job", "PyTorchJob", "TrainingRuntime", "TrainJob"]
