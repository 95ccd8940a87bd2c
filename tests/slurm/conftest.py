import pytest

from sandbox import User


@pytest.fixture
def local(work):
    work.write("resil.toml", 'cluster = "local"')
    yield User(work, {})
    work.await_no_process()
