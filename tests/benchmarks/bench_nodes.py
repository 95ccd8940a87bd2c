"""Jobs on several nodes, beside torchrun, and the attempts of simulated nodes on a real store."""

import os
import resource
import signal
import sys
import time
from collections import Counter
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from statistics import median

from bench_launch import Run
from msgspec.structs import replace

sys.path.insert(0, str(Path(__file__).parents[1]))

from cluster import etcd, free_port
from resil.launch import ContainerStatus, LaunchOptions, RendezvousOptions
from resil.launch._helpers.c10d_store import TcpStore
from resil.launch._rendezvous import messages
from resil.launch._rendezvous.messages import JobSpec, Member, NodeReport
from resil.launch._rendezvous.participant import Participant

KILLS, PEER_RUNS, LOSSES, ROUNDS = 50, 3, 3, 5


def start(undo, launcher, nnodes, count, etcd_port=None):
    """One worker on each node. The first hosts c10d's store, and gets all the reports."""
    backend = "etcd" if etcd_port else "c10d"
    options = [
        *(f"--nnodes={nnodes}", "--nproc-per-node=1", f"--rdzv-id={os.urandom(4).hex()}"),
        *(f"--rdzv-backend={backend}", f"--rdzv-endpoint=127.0.0.1:{etcd_port or free_port()}"),
        "--local-addr=127.0.0.1",
    ]
    first = undo.enter_context(Run(launcher, *options, "--rdzv-conf=is_host=1"))
    options.append("--rdzv-conf=is_host=0")
    address = first.reports.getsockname()
    return [first] + [
        undo.enter_context(Run(launcher, *options, BENCH_SOCKET=address)) for _ in range(count - 1)
    ]


def summary(times):
    good = [each for each in times if each is not None]
    figures = f"; median {median(good):.3g} s, worst {max(good):.3g} s" if good else ""
    return f"{len(good)} of {len(times)}{figures}"


def rank_killed(launcher, kills, etcd_port=None):
    with ExitStack() as undo:
        first = start(undo, launcher, "2", 2, etcd_port)[0]
        first.first_step()
        return [first.recovery_s(rank=kill % 2) for kill in range(1, kills + 1)]


def node_killed(launcher, etcd_port=None):
    """With etcd it is any node; with c10d, one that does not host the store."""
    with ExitStack() as undo:
        first, *others = start(undo, launcher, "2:3", 3, etcd_port)
        first.both_report("first", ranks=3)
        killed_at = time.monotonic()
        for process in (first if etcd_port else others[-1]).tree():
            process.send_signal(signal.SIGKILL)
        stepped_at = first.first_step()
        return stepped_at and stepped_at - killed_at


class Counting:
    def __init__(self, store, counts):
        self._store, self._counts = store, counts

    def __getattr__(self, name):
        self._counts[name] += 1
        return getattr(self._store, name)


class Simulated:
    """Real participants, each with its own connection, taking turns in one thread."""

    def __init__(self, stores):
        self.counts = Counter()
        size = len(stores)
        rendezvous = RendezvousOptions(
            endpoint="store",
            min_nodes=size,
            max_nodes=size,
            keep_alive_interval_s=60,
            read_timeout_s=999,
        )
        options, prefix = LaunchOptions(rendezvous=rendezvous, max_restarts=99), os.urandom(4).hex()
        self.stores = [TcpStore(Counting(store, self.counts), prefix, 999) for store in stores]
        self.reports = [NodeReport(member=member(index), rank=index) for index in range(size)]
        self.nodes = [
            Participant(store, options, report, time.monotonic, lambda *_: None)
            for store, report in zip(self.stores, self.reports, strict=True)
        ]
        for node in self.nodes:
            node.enter(JobSpec(messages.shape_of(options), "id", "name"))
        self.stores[0].collect(self.nodes[0].node)

    def exchange(self, phase, speakers, **changes):
        """Some say something, the leader answers, and all follow."""
        for index in range(speakers):
            report = self.reports[index]
            self.reports[index] = replace(report, serial=report.serial + 1, **changes)
            self.nodes[index].send(self.reports[index])
        leader = self.nodes[0]
        leader.on_inbox(leader.node, self.stores[0].collect(leader.node))
        leader.lead()
        assert leader.decision.phase == phase
        for node, store in zip(self.nodes, self.stores, strict=True):
            while node.decision.number < leader.decision.number:
                node.follow(store.read(node.decision.number + 1))

    def meet(self, number):
        self.exchange("run", len(self.nodes), ready_for=number, statuses=None, progress="running")

    def fail(self, number):
        self.exchange("stop", 1, attempt=number, progress="failed")
        status = ContainerStatus(name="rank-0", returncode=1, ended_at=1.0, steps=1)
        self.exchange("gather", len(self.nodes), attempt=number, statuses=[status])


def member(index):
    return Member(
        f"gpu{index:04d}.0123abcd", f"gpu{index:04d}", 8, f"10.0.{index >> 8}.{index & 255}", 40000
    )


def bare_gather_and_broadcast(stores):
    prefix = os.urandom(4).hex()
    keys = [f"{prefix}/{index}" for index in range(len(stores))]
    for index, (store, key) in enumerate(zip(stores, keys, strict=True)):
        store.set(key, member(index).address)
    stores[0].set(prefix, b",".join(stores[0].multi_get(keys)))
    for store in stores:
        store.get(prefix)


def timed(action, *arguments):
    began = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - began


def simulated_rows():
    from torch.distributed import TCPStore

    resource.setrlimit(
        resource.RLIMIT_NOFILE, (4096, max(4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    )
    server = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    stores = [TCPStore("127.0.0.1", server.port, timeout=timedelta(minutes=1)) for _ in range(1024)]
    operations = []
    for size in (4, 64, 1024):
        job = Simulated(stores[:size])
        first_s = timed(job.meet, 0)
        job.counts.clear()
        failing, rendezvous, bare = [], [], []
        for number in range(ROUNDS):
            failing.append(timed(job.fail, number))
            rendezvous.append(timed(job.meet, number + 1))
            bare.append(timed(bare_gather_and_broadcast, stores[:size]))
        operations.append(f"{job.counts.total() / size / ROUNDS:.1f} at {size}")
    yield (
        "Store operations for each node, from a failure to the next attempt",
        ", ".join(operations),
        "",
    )
    bare_s = median(bare)
    for title, seconds in (
        ("1,024 nodes: the first attempt, with the roster", first_s),
        ("1,024 nodes: a later attempt", median(rendezvous)),
        (
            "1,024 nodes: stop, root cause and the next attempt",
            median(failing) + median(rendezvous),
        ),
    ):
        yield title, f"{seconds:.3f} s, {seconds / bare_s:.1f} times", f"bare: {bare_s:.3f} s"


def rows():
    yield "Measure", "resil", "Peer"
    yield from simulated_rows()
    peer = summary([rank_killed("torchrun", 1)[0] for _ in range(PEER_RUNS)])
    yield "Two nodes: a rank killed, to the next step", summary(rank_killed("resil", KILLS)), peer
    ours, peer = ([node_killed(each) for _ in range(LOSSES)] for each in ("resil", "torchrun"))
    yield "Three nodes: one killed, to the next step on two", summary(ours), summary(peer)
    with etcd() as (port, _):
        yield "A rank killed, on etcd", summary(rank_killed("resil", KILLS, port)), ""
        losses = [node_killed("resil", port) for _ in range(LOSSES)]
        yield "A node killed, on etcd", summary(losses), ""
