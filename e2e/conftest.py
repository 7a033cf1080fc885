import contextlib

import pytest

pytest.register_assert_rewrite("e2e.harness")

from e2e.harness import residents  # noqa: E402
from e2e.harness.agent import Agent  # noqa: E402
from e2e.harness.cluster import running_cluster  # noqa: E402
from e2e.harness.shell import CommandError  # noqa: E402
from e2e.harness.workloads import Workloads  # noqa: E402

VERSIONS = pytest.StashKey[list[str]]()


def pytest_terminal_summary(terminalreporter, config):
    if versions := config.stash.get(VERSIONS, None):
        terminalreporter.section("the node")
        terminalreporter.line("\n".join(versions))


def pytest_collection_modifyitems(items):
    for item in items:
        if "cluster" in item.fixturenames:
            item.add_marker(pytest.mark.timeout(1800))  # the first also builds and boots the node


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Shows the cluster as it was at a failure, before any fixture tidies it."""
    report = yield
    if report.failed and (cluster := item.funcargs.get("cluster")):
        for title, look in {
            "Pods": lambda: cluster.kubectl("get", "pods", "--all-namespaces"),
            "Warnings": lambda: cluster.kubectl("events", "--all-namespaces", "--types=Warning")[-4000:],
            "The agent's log": lambda: Agent(cluster).log("--tail=40"),
        }.items():
            with contextlib.suppress(CommandError):
                report.sections.append((title, look()))
    return report


@pytest.fixture(scope="session")
def cluster(request):
    with running_cluster() as cluster:
        request.config.stash[VERSIONS] = cluster.node.versions()
        yield cluster


@pytest.fixture(scope="module")
def agent(cluster):
    """numapin, installed on a node that runs only the residents."""
    agent = Agent(cluster)
    if not agent.is_installed:
        residents.move_in(cluster)
        agent.install()
    return agent


@pytest.fixture
def pods(cluster):
    """Makes pods and claims that last for one scenario."""
    yield from _workloads(cluster)


@pytest.fixture(scope="module")
def lasting_pods(cluster):
    """Makes pods and claims that last for a file of scenarios."""
    yield from _workloads(cluster)


def _workloads(cluster):
    workloads = Workloads(cluster)
    yield workloads
    workloads.delete_all()
