import pytest
from hypothesis import settings

pytest.register_assert_rewrite("harness")

from harness import Workspace  # noqa: E402 - must follow the line above

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def work(tmp_path):
    """Every test that uses this also checks that no process is left at its end."""
    workspace = Workspace(tmp_path)
    yield workspace
    leftovers = workspace.close()
    assert not leftovers, f"processes were left behind: {leftovers}"
