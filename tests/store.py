"""A real S3 server on loopback, and a proxy in front of it that drops, delays and refuses."""

import os
import select
import socket
import socketserver
import struct
import subprocess
import tempfile
import threading
import time
import uuid
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from cluster import answers, free_port
from harness import wait_until

SERVERS = Path(os.environ.get("TEST_S3_SERVERS", "/opt/resil-test-s3/bin"))
KEY, SECRET = "tester", "not-a-real-secret"
STATUSES = {"forbid": ("403 Forbidden", "AccessDenied"), "lose": ("404 Not Found", "NoSuchBucket")}
STATUSES["overload"] = ("503 Service Unavailable", "SlowDown")


def variables(port):
    """With these the library looks nowhere else, and never asks a metadata service."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
    }


@contextmanager
def s3_server(parent="/dev/shm"):
    """Yields its port."""
    port = free_port()
    with tempfile.TemporaryDirectory(dir=parent) as data, tempfile.TemporaryFile() as log:
        command = [SERVERS / "moto_server", "-H", "127.0.0.1", "-p", str(port)]
        if (SERVERS / "minio").exists():
            command = [SERVERS / "minio", "server", "--quiet", f"--address=127.0.0.1:{port}", data]
        env = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "HOME": data}
        env |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off", "PATH": os.environ["PATH"]}
        server = subprocess.Popen(command, env=env, stdout=log, stderr=log)
        try:
            said = lambda: os.pread(log.fileno(), 1 << 16, 0).decode()  # noqa: E731
            wait_until(lambda: answers("127.0.0.1", port), "the S3 server", said)
            yield port
        finally:
            server.kill()
            server.wait()


class Bucket:
    """A new bucket. Its `url` goes through `proxy`, and its `files` straight to the server."""

    def __init__(self, port):
        import s3fs

        self.name, self.proxy = f"test-{uuid.uuid4().hex[:12]}", Proxy(port)
        self.url, self.env = f"s3://{self.name}", variables(self.proxy.port)
        endpoint = f"http://127.0.0.1:{port}"
        self.files = s3fs.S3FileSystem(
            key=KEY, secret=SECRET, endpoint_url=endpoint, use_listings_cache=False
        )
        wait_until(self._make, "the server to make a bucket")

    def _make(self):
        with suppress(OSError):
            self.files.mkdir(self.name)
            return True
        return False

    def objects(self, folder=""):
        found = self.files.find(f"{self.name}/{folder}")
        return [each.removeprefix(f"{self.name}/") for each in found]

    def steps(self, folder=""):
        """Those that have a manifest."""
        whole = (
            each.split("/")[-2] for each in self.objects(folder) if each.endswith("/resil.json")
        )
        return [int(name[5:11]) for name in whole]

    def close(self):
        self.proxy.close()
        if keys := self.objects():
            self.files.rm([f"{self.name}/{key}" for key in keys])


class Proxy(socketserver.ThreadingTCPServer):
    """`fault` is None, "refuse", "drop", "delay" or one of STATUSES.

    It may also be a function that chooses one from the first line of each request.
    """

    daemon_threads = allow_reuse_address = True

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), None)
        self.upstream, self.port = upstream, self.server_address[1]
        self.fault, self.requests = None, []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()

    def finish_request(self, client, _):
        with (
            suppress(OSError),
            closing(socket.create_connection(("127.0.0.1", self.upstream))) as server,
        ):
            while True:
                source = select.select([client, server], [], [])[0][0]
                if not (data := source.recv(1 << 20)):
                    return
                is_request = data.startswith(
                    (b"GET /", b"PUT /", b"HEAD /", b"POST /", b"DELETE /")
                )
                if source is client and is_request and not self._lets_pass(client, data):
                    return
                (server if source is client else client).sendall(data)

    def _lets_pass(self, client, data):
        self.requests.append(line := data.partition(b" HTTP/")[0].decode())

        def fault():
            return self.fault(line) if callable(self.fault) else self.fault

        kind = fault()
        if kind == "delay":
            time.sleep(0.3)
        elif kind == "drop":  # Once the network is back, the peer learns that the line is dead.
            wait_until(lambda: fault() != "drop", "the end of the outage")
        elif kind in STATUSES:
            status, code = STATUSES[kind]
            body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"
            head = f"HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n"
            client.sendall((head + body * (not line.startswith("HEAD"))).encode())
            client.shutdown(socket.SHUT_WR)
            while client.recv(1 << 20):
                pass
        if kind in ("refuse", "drop"):
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        return kind in (None, "delay")
