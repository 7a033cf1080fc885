"""What a runtime lists is checked, since CRI-O forgets every update when it restarts."""

from functools import partial

import pytest

from numapin.manager.ports import EventKind
from numapin.model.ledger import Ledger
from numapin.model.workloads import Pod, PodContainer, Qos, Resources
from tests.support import cgroup_values
from tests.support.isolated_node import IsolatedNode
from tests.support.oci_runtimes import CONTAINERD, CRIO, NEW_CRUN, OLD_CRUN, RUNC, SystemdRuntime
from tests.support.runtime import BURSTABLE

GIB = 1 << 30


@pytest.fixture
def build(tmp_path, monkeypatch):
    def build(name=CRIO, oci=OLD_CRUN, partitions="off"):
        runtime = partial(SystemdRuntime, name=name, oci=oci)
        return IsolatedNode(tmp_path, monkeypatch, runtime=runtime, partitions=partitions)

    return build


def restart_crio(node, agent="stays"):
    node.settle()
    node.notices.clear()
    node.runtime.forget_updates()
    if agent == "loses its store":
        node.ledger = Ledger()
    (node.reconnect if agent == "stays" else node.restart)()
    node.settle()


def hide_cgroups(node):
    node.events._cgroup_root = node.kernel.root / "absent"


def show_pod(node, container, cpu):
    spec = PodContainer(resources=Resources(cpu * 1000, cpu * 1000))
    pod = Pod(container.pod["uid"], "default", container.pod["name"], Qos.GUARANTEED, "Running", {"app": spec})
    node.manager.pod_changed(pod)


def resources(node, container):
    return node.manager.container(container.id).container.resources


@pytest.mark.parametrize("agent", ["stays", "restarts", "loses its store"])
@pytest.mark.parametrize(("oci", "partitions"), [(RUNC, "off"), (OLD_CRUN, "off"), (NEW_CRUN, "auto")])
def test_a_restart_of_crio_undoes_no_resize(build, oci, partitions, agent):
    node = build(oci=oci, partitions=partitions)
    runtime = node.runtime
    web = runtime.run("web", BURSTABLE, cpu=0.1)
    sizes = [4, 1, 0.5, 1.5]
    resized = [runtime.run(f"db-{cpu}", cpu=2) for cpu in sizes]
    for container, cpu in zip(resized, sizes, strict=True):
        runtime.resize(container, cpu)
    node.settle()

    def seen():
        return node.manager.ledger.exclusive, [(runtime.runs_on(each), runtime.limit(each)) for each in (web, *resized)]

    before = seen()
    for _ in range(2):
        restart_crio(node, agent)
        assert seen() == before
        assert [resources(node, each).cpu_request / 1000 for each in resized] == sizes
        assert [each for each in node.notices if "no cpuset partition" not in each.message] == []
        node.restart()  # now it lists the cpusets that it was told since, and still the old requests
        assert seen() == before

    node.manager.release()
    node.settle()
    assert list(map(runtime.limit, resized)) == sizes


@pytest.mark.parametrize("agent", ["stays", "restarts", "stays, and cannot read cgroups"])
def test_a_restart_of_crio_makes_no_container_late_again(build, agent):
    node = build()
    node.runtime.plugin = None
    db, web = node.runtime.run("db", cpu=2), node.runtime.run("web", BURSTABLE, cpu=0.1)
    node.restart()
    assert [each.kind for each in node.notices] == [EventKind.LATE] * 2
    before = [node.runtime.runs_on(each) for each in (db, web)]
    if "cgroups" in agent:
        hide_cgroups(node)

    restart_crio(node, agent.partition(",")[0])

    assert node.notices == []
    assert [node.runtime.runs_on(each) for each in (db, web)] == before


def test_a_container_that_did_start_unpinned_is_still_late(build):
    node = build()
    node.runtime.plugin = None
    node.runtime.run("db", cpu=2)

    restart_crio(node)

    assert [each.kind for each in node.notices] == [EventKind.LATE]


@pytest.mark.parametrize(("name", "forgets"), [(CONTAINERD, False), (CRIO, False), (CRIO, True)])
@pytest.mark.parametrize("cpu", [2, 6])
def test_a_resize_while_the_agent_was_away_is_followed(build, name, forgets, cpu):
    node = build(name)
    db = node.runtime.run("db", cpu=2)
    node.runtime.resize(db, 4)
    node.runtime.plugin = None
    node.runtime.resize(db, cpu)
    if forgets:
        node.runtime.forget_updates()

    node.restart()
    node.settle()

    assert node.runtime.runs_on(db).bit_count() == cpu
    assert node.runtime.limit(db) >= 2 * cpu


def test_a_resize_that_the_kubelet_has_yet_to_make_changes_nothing(build):
    node = build()
    db = node.runtime.run("db", cpu=2)
    show_pod(node, db, 6)

    restart_crio(node)

    assert node.runtime.runs_on(db).bit_count() == 2


@pytest.mark.parametrize(
    ("name", "pod_says", "cpus"), [(CRIO, 4, 4), (CRIO, 6, 4), (CRIO, 2, 2), (CONTAINERD, 4, 4), (CONTAINERD, 6, 2)]
)
def test_without_cgroups_the_pod_settles_it(build, name, pod_says, cpus):
    node = build(name)
    db = node.runtime.run("db", cpu=2)
    node.runtime.resize(db, 4)
    show_pod(node, db, pod_says)
    hide_cgroups(node)

    restart_crio(node)

    assert node.runtime.runs_on(db).bit_count() == cpus


def test_a_shared_containers_request_and_limits_outlast_a_restart_of_crio(build):
    node = build()
    web = node.runtime.run("web", BURSTABLE, cpu=0.1, limit=1, memory=GIB)
    node.runtime.update_container(web, cgroup_values.resources(3, limit=5, memory=2 * GIB))

    restart_crio(node)

    assert resources(node, web)[:3] == (3000, 5000, 2 * GIB)
