"""gcsfs and adlfs, against emulators of their clouds on loopback."""

import base64
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager

import pytest

from cluster import answers, free_port
from harness import BIN, wait_until
from resume.running import CORPUS, results, resumable, start

pytestmark = pytest.mark.clouds


@contextmanager
def serving(port, *command, env=None):
    with tempfile.TemporaryDirectory() as home:
        options = {"cwd": home, "env": os.environ | (env or {}), "stdout": subprocess.DEVNULL}
        server = subprocess.Popen(command, **options)
        try:
            wait_until(lambda: answers("127.0.0.1", port), "the emulator")
            yield
        finally:
            server.kill()
            server.wait()


@contextmanager
def gcs(port):
    """With a token that is named, the library asks no metadata service for one."""
    command = sys.executable, "-m", "gcp_storage_emulator", "start", "--in-memory", "--quiet"
    with serving(port, *command, "--host=127.0.0.1", f"--port={port}", "--default-bucket=runs"):
        env = {"STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{port}", "FSSPEC_GS_TOKEN": "anon"}
        yield "gs://runs", env | {"GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false"}


@contextmanager
def azure(port):
    from azure.storage.blob import BlobServiceClient

    key = base64.b64encode(b"not-a-real-secret").decode()
    command = os.environ["AZURITE"], "--blobHost=127.0.0.1", f"--blobPort={port}"
    flags = "--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent"
    with serving(port, *command, *flags, env={"AZURITE_ACCOUNTS": f"tester:{key}"}):
        way = f"AccountName=tester;AccountKey={key};BlobEndpoint=http://127.0.0.1:{port}/tester;"
        BlobServiceClient.from_connection_string(way).create_container("runs")
        yield "az://runs", {"AZURE_STORAGE_CONNECTION_STRING": way}


@pytest.fixture(params=[gcs, azure])
def cloud(request, monkeypatch):
    with request.param(free_port()) as (url, env):
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        yield url


@pytest.mark.cold
def test_a_run_survives_in_the_store(work, cloud):
    words = "--nproc-per-node=2", CORPUS / "ddp.py"
    plain, faults = start(work, *words).expect(0), "notice:5 kill:4"
    words = f"--checkpoint-dir={cloud}/run-7", "--save-every=0.1s", *words
    env = {"PYTHONPATH": os.pathsep.join([str(CORPUS.parent), str(CORPUS), *sys.path])}
    output = resumable(work, *words, faults=faults, env=env).expect(75)
    output += resumable(work, "--max-restarts=0", *words, faults=faults, env=env).expect(137)
    output += resumable(work, *words, faults=faults, env=env).expect(0)
    assert output.count(f"from {cloud}/run-7/") == 2
    assert "cannot" not in output
    assert results(output) == results(plain) != []
    listing = work.start(BIN / "resil", "checkpoints", f"{cloud}/run-7").expect(0)
    assert "ddp.py (finished)" in listing


@pytest.mark.cold
def test_the_doctor_tries_the_store(work, cloud):
    output = work.start(BIN / "resil", "doctor", "--quick", f"--checkpoint-dir={cloud}/x").expect(0)
    assert "can be written, read, listed and deleted from" in output
    missing = f"--checkpoint-dir={cloud}-missing/x"
    output = work.start(BIN / "resil", "doctor", "--quick", missing).expect(1)
    assert "cannot write" in output
