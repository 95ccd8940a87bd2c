"""What is particular to each store, and to torchrun's ways of naming it."""

import base64
import signal
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from cluster import Cluster, call_etcd, etcd, expect_all, free_port
from harness import is_alive

WAITING = "ready()\nawait_mark('finish')"


@pytest.mark.cold
def test_torchruns_static_form_listens_on_loopback_alone_and_without_torch(work):
    work.script("mark(f'world-{rank()}', os.environ['WORLD_SIZE'])\n" + WAITING)
    rendezvous = ["--nnodes=2", "--master_addr=localhost", f"--master_port={free_port()}"]
    nodes = [
        work.launch(*rendezvous, f"--node_rank={rank}", f"--nproc_per_node={rank + 1}", "train.py")
        for rank in (1, 0)
    ]
    nodes[0].await_ready(ranks=3)
    listening = [c for p in work.processes() for c in p.net_connections() if c.status == "LISTEN"]
    assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
    assert not any("torch" in m.path for m in psutil.Process(nodes[1].pid).memory_maps())
    work.write("finish", "")
    expect_all(nodes, 0)
    assert (work / "world-2").read_text() == "3"


def test_losing_the_c10d_host_ends_the_others(work):
    work.script(WAITING)
    rendezvous = ["--nnodes=1:2", "--max-restarts=9", f"--master=127.0.0.1:{free_port()}"]
    host = work.launch(*rendezvous, "train.py")
    host.until(lambda: work.events("launch"), "the store")
    other = work.launch(*rendezvous, "train.py")
    pids = other.await_ready()
    host.signal(signal.SIGKILL)
    output = other.expect(1)
    assert "lost the c10d store at 127.0.0.1" in output
    assert "--rdzv-backend etcd" in output
    assert not is_alive(pids[1])
    work.await_no_process()


@pytest.mark.parametrize("master", ["127.0.0.1", "etcd://127.0.0.1"])
def test_a_store_that_is_not_there(work, master):
    work.script("pass")
    rendezvous = [f"--master={master}:{free_port()}", "--rdzv-conf=is_host=0,join_timeout=1"]
    output = work.launch("--nnodes=2", "--job-id=j", *rendezvous, "train.py").expect(1)
    assert "waited 1 s (join_timeout) for the" in output
    assert "Connection refused" in output


@pytest.mark.system
@pytest.mark.parametrize(
    ("value", "status", "message"),
    [
        (b"cos\nsystem\n(S'touch pwned'\ntR.", 1, "a value that resil did not write"),
        (
            b'{"spec": {"shape": {"resil\'s version": "9"}, "run_id": "a", "run_name": "a"}}',
            2,
            "here, and 9 there",
        ),
    ],
)
def test_a_foreign_value_is_refused(work, on_etcd, value, status, message):
    work.script("pass")
    key = f"/resil/{on_etcd.job_id}/order/000000000001".encode()
    encoded = {name: base64.b64encode(b).decode() for name, b in (("key", key), ("value", value))}
    call_etcd(on_etcd.port, "kv/put", **encoded)
    output = on_etcd.node("--nnodes=2").expect(status)
    assert message in output
    assert "Traceback" not in output


@pytest.mark.system
def test_etcd_credentials_and_a_dead_first_server(work):
    work.script("pass")
    with etcd("--bcrypt-cost=4") as (port, _):
        call_etcd(port, "auth/user/add", name="root", password="open-sesame")
        call_etcd(port, "auth/user/grant", user="root", role="root")
        call_etcd(port, "auth/enable")
        cluster = Cluster(work, "etcd", port)
        cluster.host = f"127.0.0.1:{free_port()},127.0.0.1"
        for login in ({}, {"RESIL_ETCD_USER": "root", "RESIL_ETCD_PASSWORD": "wrong"}):
            assert "check RESIL_ETCD_USER" in cluster.node("--nnodes=2", env=login).expect(1)
        login = {"RESIL_ETCD_USER": "root", "RESIL_ETCD_PASSWORD": "open-sesame"}
        expect_all(cluster.nodes(2, env=login), 0)
    assert not [f for f in work.path.rglob("*") if f.is_file() and b"open-sesame" in f.read_bytes()]


@pytest.mark.system
def test_etcd_over_tls(work):
    work.script("pass")
    cert, key = work / "cert.pem", work / "key.pem"
    new = "openssl req -x509 -newkey rsa:2048 -nodes -subj /O=test"
    new += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*new.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    flags = [f"--cert-file={cert}", f"--key-file={key}", f"--trusted-ca-file={cert}"]
    with etcd(*flags, "--client-cert-auth", scheme="https", hosts=["127.0.0.1"]) as (port, _):
        cluster = Cluster(work, "etcd", port)
        assert "TLS failed" in cluster.node("--nnodes=2", conf="protocol=https").expect(1)
        assert "cannot use ca_cert" in cluster.node("--nnodes=2", conf="ca_cert=none").expect(2)
        expect_all(cluster.nodes(2, conf=f"ca_cert={cert},ssl_cert={cert},ssl_cert_key={key}"), 0)


@pytest.mark.system
def test_a_member_of_etcd_that_lags_is_passed_over(work, on_etcd):
    class Lagging(BaseHTTPRequestHandler):
        def do_POST(self):
            self.send_response(429)
            self.end_headers()
            self.wfile.write(b'{"code": 8, "message": "etcdserver: too many requests"}')

    work.script("pass")
    with ThreadingHTTPServer(("127.0.0.1", 0), Lagging) as lagging:
        threading.Thread(target=lagging.serve_forever, daemon=True).start()
        on_etcd.host = f"127.0.0.1:{lagging.server_port},127.0.0.1"
        expect_all(on_etcd.nodes(2, conf="join_timeout=60"), 0)
        lagging.shutdown()


@pytest.mark.system
def test_a_certificate_that_etcds_gateway_refuses_is_named(work):
    work.script("pass")
    cert, key = work / "cert.pem", work / "key.pem"
    new = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=root"
    new += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*new.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    flags = [f"--cert-file={cert}", f"--key-file={key}", f"--trusted-ca-file={cert}"]
    with etcd(*flags, "--client-cert-auth", scheme="https", hosts=["127.0.0.1"]) as (port, _):
        tls = ssl.create_default_context(cafile=cert)
        tls.load_cert_chain(cert, key)
        call_etcd(port, "auth/user/add", tls, name="root", password="open-sesame")
        call_etcd(port, "auth/user/grant", tls, user="root", role="root")
        call_etcd(port, "auth/enable", tls)
        conf = f"ca_cert={cert},ssl_cert={cert},ssl_cert_key={key}"
        output = Cluster(work, "etcd", port).node("--nnodes=2", conf=conf).expect(1)
    assert "refuses a certificate that has a CommonName" in output


@pytest.mark.system
def test_a_gateway_that_is_off_is_named(work):
    work.script("pass")
    with etcd("--enable-grpc-gateway=false") as (port, _):
        node = Cluster(work, "etcd", port).node("--nnodes=2", conf="join_timeout=1")
        assert "enable-grpc-gateway: true" in node.expect(1)


@pytest.mark.system
def test_an_outage_of_etcd_costs_one_restart(work):
    work.script(WAITING)
    with etcd() as (port, server):
        nodes = Cluster(work, "etcd", port).nodes(2, "--max-restarts=1")
        nodes[0].await_ready()
        server.send_signal(signal.SIGSTOP)
        for node in nodes:
            node.await_output("killing this node's workers")
        server.send_signal(signal.SIGCONT)
        nodes[0].await_ready(attempt=1)
        work.write("finish", "")
        assert all("restart 1 of 1" in output for output in expect_all(nodes, 0))


@pytest.mark.thorough
def test_the_c10d_hosts_options_are_the_jobs(work):
    work.script("pass")
    cluster = Cluster(work, "c10d", free_port())
    early = cluster.node("--nnodes=2", "--max-restarts=1", conf="is_host=0")
    early.await_output("waiting for the c10d store")
    host = cluster.node("--nnodes=2", conf="is_host=1")
    assert "--max-restarts is 1 here, and 0 there" in early.expect(2)
    host.signal(signal.SIGTERM)
    host.expect(75)


@pytest.mark.system
def test_a_store_that_is_slow_to_take_the_first_report_is_not_lost(work, on_etcd):
    work.script("pass")
    work.write(
        "site/sitecustomize.py",
        """
        import sys, time
        if "launch" in sys.orig_argv:
            from resil.launch._rendezvous.etcd import EtcdStore
            post = EtcdStore.post
            EtcdStore.post = lambda *arguments: time.sleep(1) or post(*arguments)
        """,
    )
    expect_all(on_etcd.nodes(2, env={"PYTHONPATH": str(work / "site")}), 0)
