"""Several launchers as the nodes of one job, and the stores at which they meet."""

import itertools
import json
import os
import socket
import subprocess
import tempfile
import urllib.request
import uuid
from base64 import b64decode, b64encode
from contextlib import closing, contextmanager, suppress

from harness import BIN, wait_until

# Below the kernel's own ports, and apart for each of pytest's processes.
WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
_PORTS = itertools.cycle(range(3000 + 100 * (WORKER % 60), 3100 + 100 * (WORKER % 60)))


def free_port():
    for port in itertools.islice(_PORTS, 100):
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("", port))
            return port
    raise AssertionError("no port is free")


def answers(host, port):
    with suppress(OSError), closing(socket.create_connection((host, port), 1)):
        return True
    return False


@contextmanager
def etcd(*flags, hosts=("127.0.0.1", "[::1]"), scheme="http", prefix=()):
    """Yields its port and its process."""
    port, peers = free_port(), f"http://127.0.0.1:{free_port()}"
    urls = ",".join(f"{scheme}://{host}:{port}" for host in hosts)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as data, tempfile.TemporaryFile() as log:
        command = [
            *(*prefix, "etcd", f"--data-dir={data}"),
            *(f"--listen-client-urls={urls}", f"--advertise-client-urls={urls}"),
            *(f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"),
            *(f"--initial-cluster=default={peers}", *flags),
        ]
        server = subprocess.Popen(command, stdout=log, stderr=log)

        def said():
            return os.pread(log.fileno(), 1 << 20, 0).decode()

        try:
            wait_until(lambda: "ready to serve client" in said(), "etcd", said)
            yield port, server
        finally:
            server.kill()
            server.wait()


def call_etcd(port, method, tls=None, **request):
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
    opener = urllib.request.build_opener(*handlers)
    url = f"{'https' if tls else 'http'}://127.0.0.1:{port}/v3/{method}"
    with opener.open(url, json.dumps(request).encode(), timeout=60) as response:
        return json.load(response)


class Cluster:
    """With c10d, the first node that is started hosts the store."""

    def __init__(self, work, backend, port):
        self.work, self.backend, self.port = work, backend, port
        self.host = "127.0.0.1"
        self.job_id = uuid.uuid4().hex
        self._started = 0

    def node(self, *options, conf="", prefix=(), script=("train.py",), **kwargs):
        is_host, self._started = self._started == 0, self._started + 1
        meeting = [
            f"--rdzv-backend={self.backend}",
            f"--rdzv-endpoint={self.host}:{self.port}",
            f"--rdzv-id={self.job_id}",
            f"--rdzv-conf=is_host={is_host},{conf}",
        ]
        command = [*prefix, BIN / "resil", "launch", "--run-dir=run", *meeting, *options, *script]
        return self.work.start(*command, **kwargs)

    def node_reports(self):
        """What the nodes have last told their leader. Only etcd can be asked."""
        key, end = (b64encode(f"/resil/{self.job_id}/inbox{c}".encode()).decode() for c in "/0")
        found = call_etcd(self.port, "kv/range", key=key, range_end=end).get("kvs", [])
        return [json.loads(b64decode(each["value"])) for each in found]

    def nodes(self, count, *options, **kwargs):
        """In rank order. A later --nnodes overrides ours."""
        return [
            self.node(f"--nnodes={count}", f"--node-rank={rank}", *options, **kwargs)
            for rank in range(count)
        ]


def expect_all(nodes, status):
    return [node.expect(status) for node in nodes]
