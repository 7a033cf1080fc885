import pytest

from numapin.host.devices import DeviceLocator
from tests.support.sysfs import expected_topology, link, unpack_machine, write_pci_device

NODE_0, NODE_1 = 0b01, 0b10


@pytest.fixture
def sys(tmp_path):
    write_pci_device(tmp_path, "0000:18:00.0", 0, "eth0")
    write_pci_device(tmp_path, "0000:af:00.1", 1, "eth1")
    write_pci_device(tmp_path, "0000:00:03.0", -1, "eth2")
    return tmp_path / "sys"


def add_device(sys, directory, alias):
    (sys / "devices" / directory).mkdir(parents=True)
    link(sys / alias, sys / "devices" / directory)
    return sys / "devices" / directory


@pytest.mark.parametrize(
    ("name", "nodes"),
    [("eth0", NODE_0), (" eth1\n", NODE_1), ("0000:af:00.1", NODE_1), ("AF:00.1", NODE_1), ("eth2", 0)],
)
def test_finds_interfaces_and_pci_addresses(sys, name, nodes):
    assert DeviceLocator(sys).named(name) == nodes


@pytest.mark.parametrize("name", ["eth9", "0000:99:00.0", "", ".", "..", "../net/eth0", "eth0/", "eth0\0", "e" * 5000])
def test_any_other_name_is_unknown(sys, name):
    assert DeviceLocator(sys).named(name) is None


def test_a_vlan_on_a_bond_is_where_its_ports_are(sys):
    bond = add_device(sys, "virtual/net/bond0", "class/net/bond0")
    for port in ("eth0", "eth1"):
        link(bond / f"lower_{port}", (sys / "class/net" / port).resolve())
    link(add_device(sys, "virtual/net/bond0.7", "class/net/bond0.7") / "lower_bond0", bond)
    assert DeviceLocator(sys).named("bond0.7") == NODE_0 | NODE_1


def test_device_files_are_found_by_number(sys):
    add_device(sys, "pci0000:00/0000:af:00.1/infiniband_verbs/uverbs0", "dev/char/231:192")
    add_device(sys, "virtual/mem/null", "dev/char/1:3")
    disk = add_device(sys, "pci0000:00/0000:18:00.0/nvme/nvme0/nvme0n1", "dev/block/259:0")
    link(add_device(sys, "virtual/block/dm-0", "dev/block/253:0") / "slaves/nvme0n1", disk)
    locator = DeviceLocator(sys)
    assert locator.of_device("c", 231, 192, "/dev/infiniband/uverbs0") == NODE_1
    assert locator.of_device("b", 259, 0, "/dev/nvme0n1") == NODE_0
    assert locator.of_device("b", 253, 0, "/dev/data") == NODE_0
    assert locator.of_device("c", 1, 3, "/dev/null") == 0
    assert locator.of_device("c", 259, 0, "/dev/absent") == 0


def test_a_vfio_group_is_where_its_devices_are(sys):
    link(sys / "kernel/iommu_groups/42/devices/0000:af:00.1", sys / "devices/pci0000:00/0000:af:00.1")
    assert DeviceLocator(sys).of_device("c", 240, 0, "/dev/vfio/42") == NODE_1
    add_device(sys, "virtual/vfio/42", "dev/char/240:0")
    assert DeviceLocator(sys).of_device("c", 240, 0, "/dev/renamed") == NODE_1
    assert DeviceLocator(sys).of_device("c", 10, 196, "/dev/vfio/vfio") == 0


@pytest.mark.parametrize("machine", ["intel-2s-pci-accel", "vm-wide-pci-domain"])
def test_agrees_with_real_machines(machine, tmp_path):
    locator = DeviceLocator(unpack_machine(machine, tmp_path) / "sys")
    interfaces = expected_topology(machine)["net"]
    assert interfaces
    for name, facts in interfaces.items():
        nodes = 0 if facts["numa_node"] < 0 else 1 << facts["numa_node"]
        assert locator.named(name) == locator.named(facts["pci"]) == nodes


def test_a_pci_domain_may_have_five_digits(tmp_path):
    write_pci_device(tmp_path, "10000:00:04.0", 1)
    assert DeviceLocator(tmp_path / "sys").named("10000:00:04.0") == NODE_1
