import pytest

from cluster import Cluster, etcd, free_port


@pytest.fixture(scope="session")
def etcd_port():
    with etcd() as (port, _):
        yield port


@pytest.fixture(params=["c10d", pytest.param("etcd", marks=pytest.mark.system)])
def cluster(request, work):
    is_etcd = request.param == "etcd"
    return Cluster(
        work, request.param, request.getfixturevalue("etcd_port") if is_etcd else free_port()
    )


@pytest.fixture
def on_etcd(work, etcd_port):
    """For what does not depend on the store. It is the quicker one, as it needs no torch."""
    return Cluster(work, "etcd", etcd_port)
