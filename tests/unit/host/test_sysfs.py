import shutil
from dataclasses import replace

import pytest

from numapin.errors import NumapinError
from numapin.host import sysfs
from numapin.host.sysfs import read_online, read_topology
from numapin.topology.cpuset import parse_cpulist as cpus
from numapin.topology.example import synthetic, two_socket
from tests.support.sysfs import write_file, write_sysfs

CPUS = "devices/system/cpu"


@pytest.fixture
def sys(tmp_path):
    return write_sysfs(tmp_path, two_socket()) / "sys"


def test_reads_back_caches_hugepages_kinds_and_isolated_cpus(tmp_path):
    written = synthetic(2, 1, 2, 2, cores_per_cache=1, hugepages_per_node={1 << 30: 4 << 30}, isolated=cpus("3,7"))
    written = replace(written, core_kinds=(cpus("2-3,6-7"), cpus("0-1,4-5")))
    assert read_topology(write_sysfs(tmp_path, written) / "sys") == written


def test_a_cpu_that_goes_offline_leaves_every_set(sys):
    write_file(sys / CPUS / "online", "0-8,10-15")
    topology = read_topology(sys)
    assert read_online(sys) == topology.online == cpus("0-8,10-15")
    assert cpus("1") in topology.cores
    assert topology.llc[0] == topology.packages[0] == topology.numa_nodes[0].cpus == cpus("0-3,8,10-11")


def test_an_instruction_cache_is_never_the_last_level(sys):
    for name, content in {"level": 3, "type": "Instruction", "shared_cpu_list": "0"}.items():
        write_file(sys / CPUS / "cpu0/cache/index1" / name, content)
    assert read_topology(sys).llc == two_socket().llc


def test_hugepages_of_a_kernel_without_numa_belong_to_node_0(sys):
    shutil.rmtree(sys / "devices/system/node")
    write_file(sys / "kernel/mm/hugepages/hugepages-2048kB/nr_hugepages", 8)
    assert read_topology(sys).layout().node[0].hugepages == {2 << 20: 16 << 20}


@pytest.mark.parametrize(
    ("speeds", "kinds"),
    [
        ([5200, 5100, 5000, 4900, 4800, 4700, 4600, 4500], None),
        ([5200, 5000, 3300, 3300, 3300, 3300, 3300, 3300], (cpus("0-1,8-9"), cpus("2-7,10-15"))),
        ([5200, 5000, 3300, 3300, 3300, 3300, 3300, "<unknown>"], None),
    ],
)
def test_only_a_gap_in_top_speed_makes_a_kind(sys, speeds, kinds):
    for cpu, speed in enumerate(speeds):
        write_file(sys / CPUS / f"cpu{cpu}/cpufreq/cpuinfo_max_freq", speed)
    assert read_topology(sys).core_kinds == kinds


def test_reads_each_list_once_for_all_of_its_cpus(sys, monkeypatch):
    paths = []
    read = sysfs._text
    monkeypatch.setattr(sysfs, "_text", lambda path: paths.append(path) or read(path))
    read_topology(sys)
    names = [path.rpartition("/")[2] for path in paths]
    assert [names.count(name) for name in ("thread_siblings_list", "shared_cpu_list", "package_cpus_list")] == [8, 2, 2]


def test_a_missing_sysfs_names_the_file_and_the_flag(tmp_path):
    with pytest.raises(NumapinError, match=r"cpu/online is missing or empty; mount the host's /sys .* --host-root"):
        read_topology(tmp_path)


def test_missing_siblings_are_not_guessed(sys):
    (sys / CPUS / "cpu3/topology/thread_siblings_list").unlink()
    with pytest.raises(NumapinError, match="cpu3/topology/thread_siblings_list is missing"):
        read_topology(sys)


def test_garbage_names_the_file(sys):
    (sys / CPUS / "isolated").write_bytes(b"\xff\x1b")
    with pytest.raises(NumapinError, match=r"cpu/isolated: .* is not a list"):
        read_topology(sys)


def test_a_garbled_mask_names_the_file(sys):
    (sys / "devices/system/node/node1/cpulist").rename(sys / "devices/system/node/node1/cpumap")
    with pytest.raises(NumapinError, match=r"node1/cpumap: .* is not a CPU mask"):
        read_topology(sys)


def test_a_forbidden_file_names_the_fix(sys, monkeypatch):
    def forbidden(*_, **__):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(sysfs, "open", forbidden, raising=False)
    with pytest.raises(NumapinError, match="online: Permission denied; run as a user that may read it"):
        read_topology(sys)
