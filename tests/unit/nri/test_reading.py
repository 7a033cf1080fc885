import pytest
from google.protobuf.json_format import ParseDict

from numapin.model.workloads import Pinning, Qos, Resources
from numapin.nri import reading
from numapin.nri.wire import nri_pb2 as wire
from tests.support import cgroup_values


class NodeIsMinor:
    def of_device(self, kind, major, minor, path):
        return 1 << minor


def resources(*arguments, **details):
    return ParseDict(cgroup_values.resources(*arguments, **details), wire.LinuxResources())


def read(**fields):
    return reading.read_container(wire.Container(**fields), Qos.GUARANTEED, NodeIsMinor())


@pytest.mark.parametrize(
    ("parent", "qos"),
    [
        ("/kubepods/pod1", Qos.GUARANTEED),
        ("/kubepods/burstable/pod1", Qos.BURSTABLE),
        ("/kubepods/besteffort/pod1", Qos.BEST_EFFORT),
        ("/kubepods.slice/kubepods-pod1.slice", Qos.GUARANTEED),
        ("kubepods-burstable-pod1.slice", Qos.BURSTABLE),
        ("/made/by/crictl", Qos.BEST_EFFORT),
        ("", Qos.BEST_EFFORT),
    ],
)
def test_qos_comes_from_the_cgroup_parent(parent, qos):
    assert reading.read_sandbox(wire.PodSandbox(linux={"cgroup_parent": parent})).qos is qos


def test_a_sandbox_has_the_pods_request_and_its_quota_includes_the_overhead():
    linux = {"pod_resources": resources(3, limit=3), "pod_overhead": resources(0.25, limit=0.25)}
    sandbox = reading.read_sandbox(wire.PodSandbox(linux=linux))
    assert (sandbox.cpu_request, sandbox.quota) == (3000, 325_000)


def test_requests_are_recovered_exactly_from_shares():
    for millis in [*range(3, 2100), 255_999, 256_000]:
        shares = wire.LinuxResources(cpu={"shares": {"value": millis * 1024 // 1000}})
        assert reading.read_demand(shares, Qos.BURSTABLE).cpu_request == millis
    assert reading.read_demand(resources(0), Qos.BEST_EFFORT) == Resources()


def test_above_256_cpus_only_a_guaranteed_containers_quota_tells_its_request():
    assert reading.read_demand(resources(300, limit=300), Qos.GUARANTEED).cpu_request == 300_000
    assert reading.read_demand(resources(260, limit=300), Qos.BURSTABLE).cpu_request == 256_000


def test_minus_one_is_no_limit_and_the_period_counts():
    assert reading.read_demand(resources(1, limit=-1e-5, memory=-1), Qos.BURSTABLE) == Resources(1000)
    halved = wire.LinuxResources(cpu={"quota": {"value": 75_000}, "period": {"value": 50_000}})
    assert reading.read_demand(halved, Qos.BURSTABLE).cpu_limit == 1500


def test_hugepage_sizes_are_binary_and_unused_ones_are_left_out():
    pages = resources(hugepages={"2MB": 1 << 26, "1GB": 0, "64KB": 1 << 16})
    assert reading.read_demand(pages, Qos.GUARANTEED).hugepages == {2 << 20: 1 << 26, 64 << 10: 1 << 16}


def test_a_resize_keeps_what_it_leaves_at_zero():
    present = resources(2, limit=2, memory=1 << 30, hugepages={"2MB": 1 << 21})
    requested = wire.LinuxResources(cpu={"shares": {}, "quota": {}, "cpus": "1"}, memory={"limit": {"value": 1 << 31}})
    assert reading.read_resized_demand(present, requested, Qos.GUARANTEED) == (2000, 2000, 1 << 31, {1 << 21: 1 << 21})
    assert not reading.changes_nothing(requested)
    assert reading.changes_nothing(wire.LinuxResources(cpu={"shares": {}, "quota": {}}, memory={"limit": {}}))


def test_of_two_variables_with_one_name_the_one_from_cdi_counts():
    container = read(env=[b"NUMAPIN_CLAIM_a=forged", b"NUMAPIN_CLAIM_b=two", b"PATH=/", b"NUMAPIN_CLAIM_a=one"])
    assert container.claim_tokens == ("one", "two")


@pytest.mark.parametrize("variable", [b"NUMAPIN_CPUS=0-99999999999", b"NUMAPIN_CPUS=\xff", b"NUMAPIN_CPUS", b"\xff=1"])
def test_a_garbled_variable_is_ignored(variable):
    assert read(env=[variable]).announced_cpus == 0


def test_the_present_pinning_is_read():
    container = read(linux={"resources": {"cpu": {"cpus": "1-2", "mems": "1", "quota": {"value": -1}}}})
    assert container.current == Pinning(0b110, 0b10, -1)


def test_devices_give_their_nodes_unless_the_container_has_them_all():
    devices = [{"path": "/dev/vfio/7", "type": "c", "minor": 1}, {"path": "/dev/sda", "type": "b", "minor": 3}]
    assert read(linux={"devices": devices}).device_nodes == 0b1010
    privileged = read(linux={"devices": [*devices, {"path": "/dev/null", "type": "c"}]})
    assert (privileged.has_devices, privileged.device_nodes) == (False, 0)
