import pytest

from tests.support.agent import Agent, host_root
from tests.support.runtime import FakeRuntime


@pytest.fixture
def root():
    with host_root() as directory:
        yield directory


@pytest.fixture
def runtime(root):
    with FakeRuntime(root) as running:
        yield running


@pytest.fixture
def agent(root, runtime):
    """Synchronized with the runtime."""
    with Agent(root) as running:
        runtime.wait_for_plugin()
        yield running
