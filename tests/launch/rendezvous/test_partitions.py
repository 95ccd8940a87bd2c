"""Nodes in network namespaces of their own, on a bridge from which we unplug them."""

import subprocess
import uuid
from contextlib import ExitStack

import pytest

from cluster import Cluster, etcd, expect_all

pytestmark = pytest.mark.system

# It trains with no collective, so nothing but the launcher can stop a half that is cut off.
WRITING = """
    import torch.distributed as dist
    dist.init_process_group("gloo")
    dist.barrier()
    mark(f"size-{attempt()}", dist.get_world_size())
    ready()
    while not os.path.exists("finish"):
        with open("writes", "a") as file:
            file.write(f"{attempt()}\\n")
        time.sleep(0.01)
"""


class Network:
    def __init__(self, undo, count):
        self._name = uuid.uuid4().hex[:8]
        self._switch = f"{self._name}-switch"
        for name in (self._switch, *(f"{self._name}-{i}" for i in range(count))):
            self._ip(f"netns add {name}")
            undo.callback(self._ip, f"netns delete {name}")
            self._ip(f"-n {name} link set lo up")
        self._ip(f"-n {self._switch} link add name bridge0 up type bridge")
        for index in range(count):
            node = f"{self._name}-{index}"
            self._ip(f"-n {self._switch} link add port{index} type veth peer eth0 netns {node}")
            self._ip(f"-n {node} address add {self.address(index)}/24 dev eth0")
            self._ip(f"-n {node} link set eth0 up")
            self.plug(index)

    def _ip(self, line):
        subprocess.run(["ip", *line.split()], check=True, timeout=60)

    def address(self, index):
        return f"10.7.0.{index + 1}"

    def inside(self, index):
        return ["ip", "netns", "exec", f"{self._name}-{index}"]

    def plug(self, index):
        self._ip(f"-n {self._switch} link set port{index} master bridge0 up")

    def unplug(self, index):
        self._ip(f"-n {self._switch} link set port{index} nomaster")


@pytest.fixture(params=["c10d", "etcd"])
def wired(request, work):
    """The store is in namespace 0, with the first node."""
    with ExitStack() as undo:
        network, port = Network(undo, 2), 29400
        if request.param == "etcd":
            server = etcd(hosts=[network.address(0)], prefix=network.inside(0))
            port, _ = undo.enter_context(server)
        cluster = Cluster(work, request.param, port)
        cluster.host = network.address(0)

        def start(**kwargs):
            options = ["--nnodes=1:2", "--max-restarts=1"]
            env = {"GLOO_SOCKET_IFNAME": "eth0"}
            return [
                cluster.node(
                    *options, f"--node-rank={i}", prefix=network.inside(i), env=env, **kwargs
                )
                for i in range(2)
            ]

        yield network, start


def test_two_halves_never_train_at_once_and_the_cut_off_node_returns(work, wired):
    network, start = wired
    work.script(WRITING)
    nodes = start()
    nodes[0].await_ready()
    network.unplug(1)
    nodes[1].await_output("no answer from the store for 5 s")
    nodes[0].await_ready(ranks=1, attempt=1)
    network.plug(1)
    nodes[0].await_ready(attempt=2)
    work.write("finish", "")
    expect_all(nodes, 0)
    assert [(work / f"size-{attempt}").read_text() for attempt in range(3)] == ["2", "1", "2"]
    writes = (work / "writes").read_text().split()
    assert writes == sorted(writes)


def test_a_node_that_stays_cut_off_gives_up(work, wired):
    network, start = wired
    work.script(WRITING)
    stays, cut_off = start(conf="read_timeout=8")
    stays.await_ready()
    network.unplug(1)
    assert "waited 8 s (read_timeout)" in cut_off.expect(1)
    stays.await_ready(ranks=1, attempt=1)
    work.write("finish", "")
    stays.expect(0)


def test_resils_own_groups_use_the_address_that_leads_to_the_master(work):
    """The script's group stands in for NCCL, which finds an interface in its own way."""
    work.script("""
        import torch
        from resil.checkpoint import Checkpointer
        os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
        torch.distributed.init_process_group("gloo")
        del os.environ["GLOO_SOCKET_IFNAME"]
        with Checkpointer("ckpt", {"weight": torch.ones(2)}, timeout="1m") as checkpoints:
            checkpoints.save(1)
        torch.distributed.destroy_process_group()
    """)
    with ExitStack() as undo:
        network, cluster = Network(undo, 2), Cluster(work, "c10d", 29400)
        cluster.host = network.address(0)
        expect_all([cluster.node("--nnodes=2", prefix=network.inside(i)) for i in range(2)], 0)
