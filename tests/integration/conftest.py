import pytest

from tests.support.control_plane import ControlPlane
from tests.support.live_node import LiveNode


@pytest.fixture(autouse=True)
def no_other_cluster(monkeypatch, tmp_path):
    """A test that forgets --kubeconfig must fail, not reach the developer's cluster."""
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "no-such-kubeconfig"))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)


@pytest.fixture(scope="session")
def control_plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("control-plane")) as started:
        yield started


@pytest.fixture
def node(control_plane):
    with LiveNode(control_plane) as live:
        yield live
