import gc
import signal
import subprocess
from contextlib import ExitStack, closing

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("harness")

from harness import ISOLATED, QUIET_TORCH, Workspace  # noqa: E402 - must follow the line above
from sandbox import User, sandbox  # noqa: E402
from store import Bucket, s3_server  # noqa: E402
from warm.client import servers  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# `&` and nohup leave these ignored, which every command would inherit. A handler it would not.
for signum in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
    if signal.getsignal(signum) == signal.SIG_IGN:
        signal.signal(signum, lambda *_: None)


def pytest_addoption(parser):
    parser.addoption("--cold", action="store_true", help="start real commands, and fork none")


def pytest_configure(config):
    is_xdist_worker = hasattr(config, "workerinput")
    if not is_xdist_worker and not config.getoption("--cold"):
        stack = ExitStack()
        config.add_cleanup(stack.close)
        stack.enter_context(servers(QUIET_TORCH))


def pytest_collection_finish():
    gc.freeze()  # Otherwise a loader's worker, forked from here, would copy every library's pages.


@pytest.fixture
def work(tmp_path, request):
    """Every test that uses this also checks that no process is left at its end."""
    workspace = Workspace(tmp_path, cold=bool(request.node.get_closest_marker("cold")))
    yield workspace
    leftovers = workspace.close()
    assert not leftovers, f"processes were left behind: {leftovers}"


@pytest.fixture(scope="session")
def namespaces():
    if subprocess.call([*ISOLATED, "true"]):
        pytest.skip("this system allows no namespaces")


@pytest.fixture(scope="session")
def _s3_port():
    with s3_server() as port:
        yield port


@pytest.fixture
def bucket(_s3_port, monkeypatch):
    """This process, and all that it starts, reach it through its proxy."""
    with closing(Bucket(_s3_port)) as made:
        for name, value in made.env.items():
            monkeypatch.setenv(name, value)
        yield made


@pytest.fixture(scope="session")
def _sandbox():
    """One for each of pytest's processes, so that a test can take it apart."""
    with sandbox() as cluster:
        yield cluster


@pytest.fixture
def slurm(_sandbox, work):
    yield _sandbox
    _sandbox.up()
    _sandbox.cancel_all()


@pytest.fixture
def user(work, slurm):
    return User(work, slurm.env)


@pytest.fixture
def local(work):
    work.write("resil.toml", 'cluster = "local"')
    yield User(work, {})
    work.await_no_process()


@pytest.fixture(params=["local", pytest.param("user", id="slurm", marks=pytest.mark.system)])
def anywhere(request):
    """A user of `--cluster local`, and then one of a real Slurm."""
    return request.getfixturevalue(request.param)
