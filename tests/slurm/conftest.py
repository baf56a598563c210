import pytest

from tests.support.cluster import private_cluster


@pytest.fixture(scope="session")
def shared_cluster():
    with private_cluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    yield shared_cluster
    shared_cluster.clear()
