"""What is known before the answer: a container lacks a setting with a reason, or is refused if it requires it."""

import shutil

import pytest

from numapin.errors import Refusal
from numapin.manager.ports import EventKind
from tests.support.builders import demand
from tests.support.irqs import TunedNode


@pytest.fixture
def node(root):
    return TunedNode(root)


def assert_refused(node, cause, *arguments):
    with pytest.raises(Refusal, match=cause):
        node.guaranteed(*arguments)
    assert not node.manager.ledger.exclusive


@pytest.mark.parametrize(
    ("annotations", "namespace", "absent", "cause"),
    [
        ({"governor": "performance"}, "other", "", "not allowed to set the governor: add it to isolation.namespaces"),
        ({"load-balancing": "false"}, "other", "", "not allowed to set load balancing"),
        ({"load-balancing": "false"}, "default", "", "needs isolation.partitions: auto"),
        ({"governor": "turbo"}, "default", "", '"turbo" is not one of performance, powersave, ondemand'),
        ({"governor": "performance"}, "default", "sys/devices/system/cpu/cpu0/cpufreq", "have no cpufreq"),
        ({"resume-latency": "5"}, "default", "sys/devices/system/cpu/cpu0/power", "have no power/pm_qos"),
        ({"interrupts": "away"}, "default", "proc/irq", "set the chart value isolation.enabled"),
    ],
)
def test_what_cannot_be_set_is_reported_or_refused(node, annotations, namespace, absent, cause):
    if absent:
        shutil.rmtree(node.root / absent)
    assert_refused(node, cause, 2, annotations | {"tuning": "require"}, namespace)

    db = node.guaranteed(2, annotations, namespace)
    [message] = node.told(EventKind.COMPROMISE)
    assert cause in message
    node.resize(db, 4)
    assert cause in str(node.decision(db))


@pytest.mark.parametrize(
    ("key", "value"),
    [("cpu-freq-governor", "turbo"), *(("cpu-c-states", value) for value in ("off", "max_latency:0", "max_latency"))],
)
def test_what_fails_the_start_on_crio_is_refused_where_it_would_act(node, key, value):
    annotations = {f"{key}.crio.io": value}
    assert_refused(node, f'"{value}"', 2, annotations)

    node.guaranteed(2, annotations, "other")
    node.burstable(annotations=annotations)
    unlisted, shared = node.told(EventKind.COMPROMISE)
    assert "isolation.namespaces" in unlisted
    assert "only exclusive CPUs" in shared


def test_a_running_container_keeps_its_cpus_when_its_namespace_is_no_longer_listed(node):
    db = node.guaranteed(2, {"governor": "performance", "resume-latency": "0", "tuning": "require"})
    assert not node.told(EventKind.COMPROMISE)
    node.reconfigure()
    node.resize(db, 4)
    assert db.cgroup.cpus.bit_count() == 4


def test_a_sidecar_hears_only_of_annotations_that_name_it(node):
    pod = node.pod("db", cpu=2.2, annotations={"governor": "performance", "interrupts.numapin.dev/named": "away"})
    for name, cpu in (("main", 2), ("sidecar", 0.1), ("named", 0.1)):
        node.create(pod, name, demand(cpu))
    assert [each.container for each in node.notices if each.kind is EventKind.COMPROMISE] == ["named"]


async def test_crio_s_annotations_are_left_to_crio(node):
    node.manager.runtime_connected("cri-o")
    node.guaranteed(2, {"cpu-c-states.crio.io": "disable", "cpu-shared.crio.io/main": "enable"})
    await node.tune()
    assert (node.kept.originals, node.told(EventKind.MISTYPED)) == ({}, [])
