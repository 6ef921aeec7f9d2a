import pytest

from tests.support.control_plane import ControlPlane
from tests.support.world import World


@pytest.fixture(scope="session")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("plane")) as plane:
        plane.install()
        yield plane


@pytest.fixture
def kube(plane):
    return plane.kube


@pytest.fixture
def world(plane, tmp_path):
    world = World(plane, tmp_path)
    yield world
    world.end()
