import errno

import pytest

from numapin.host import power
from numapin.manager.ports import EventKind
from tests.support.irqs import TunedNode


@pytest.fixture
def node(root):
    return TunedNode(root)


def changed(node):
    files = {cpu: (node.power.latency(cpu), node.power.governor(cpu)) for cpu in range(16)}
    values = {cpu: " ".join(file.read_text().strip() for file in pair) for cpu, pair in files.items()}
    return {cpu: value for cpu, value in values.items() if value != "0 powersave"}


@pytest.mark.parametrize(
    ("annotations", "value"),
    [
        ({"resume-latency": "10us", "governor": "Performance"}, "10 performance"),
        ({"resume-latency": "0"}, "n/a powersave"),
        ({"cpu-c-states.crio.io": "disable", "cpu-freq-governor.crio.io": "ondemand"}, "n/a ondemand"),
        ({"cpu-c-states.crio.io": "max_latency:25"}, "25 powersave"),
        ({"cpu-c-states.crio.io": "nonsense", "resume-latency": "5"}, "5 powersave"),
    ],
)
async def test_they_are_set_on_the_container_s_cpus_and_come_back(node, annotations, value):
    db = node.guaranteed(2, annotations)
    node.guaranteed(2, annotations, namespace="other")
    await node.tune()
    assert changed(node) == {1: value, 9: value}

    node.restart()
    node.delete(db)
    await node.tune()
    assert (changed(node), node.kept.originals) == ({}, {})


async def test_a_governor_is_not_set_for_the_cpus_of_others(node):
    for cpu in (1, 9):
        node.power.governor(cpu).with_name("related_cpus").write_text("1 2 9 10\n")
    node.guaranteed(2, {"governor": "performance"})
    await node.tune()
    assert changed(node) == {}
    [message] = node.told(EventKind.COMPROMISE)
    assert "CPU 2,10 would get it too" in message


async def test_what_the_kernel_refuses_is_told_once_with_the_cause(node, monkeypatch):
    def busy(*_):
        raise OSError(errno.EBUSY, "Device or resource busy")

    monkeypatch.setattr(power, "write_value", busy)
    node.guaranteed(2, {"governor": "performance"})
    for _ in range(2):
        await node.tune()
    assert node.told(EventKind.COMPROMISE) == ["the frequency governor of its CPUs is not set: Device or resource busy"]


@pytest.mark.parametrize(("original", "target"), [("ffff", "fdfd"), ("0101", "0101"), ("0002", "fdfd")])
async def test_unbound_workqueues_leave_exclusive_cpus_with_partitions(node, original, target):
    file = node.root / "sys/devices/virtual/workqueue/cpumask"
    file.parent.mkdir(parents=True)
    file.write_text(f"{original}\n")
    node.guaranteed(2)
    for partitions, mask in (("off", original), ("auto", target), ("off", original)):
        node.reconfigure(isolation={"partitions": partitions})
        await node.tune()
        assert file.read_text() == f"{mask}\n"
