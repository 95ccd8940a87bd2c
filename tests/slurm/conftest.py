import pytest

from sandbox import User, sandbox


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
