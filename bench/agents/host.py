"""A node's files and sockets besides sysfs: the kernel's as plain files, and the kubelet's."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

import grpc

from bench.agents.workloads import Workload
from numapin.host.paths import HostPaths
from numapin.topology.cpuset import format_cpulist, members
from numapin.topology.reported import Topology
from tests.support import pod_resources
from tests.support.kubelet import FakeKubelet
from tests.support.sysfs import write_file


def write_ids(paths: HostPaths, topology: Topology) -> None:
    """numapin reads lists of CPUs, and other plugins read these numbers."""
    cpus = paths.sys / "devices/system/cpu"
    groups = {
        "topology/physical_package_id": topology.packages,
        "topology/core_id": topology.cores,
        "cache/index0/id": topology.llc or (),
    }
    for name, masks in groups.items():
        for number, mask in enumerate(masks):
            for cpu in members(mask):
                write_file(cpus / f"cpu{cpu}" / name, number)
    for number, node in topology.numa_nodes.items():
        for cpu in members(node.cpus):
            (cpus / f"cpu{cpu}/node{number}").symlink_to(f"../../node/node{number}")


def write_kernel_files(paths: HostPaths, topology: Topology, interrupts: int, *, isolation: bool) -> None:
    """Without `isolation` the chart mounts neither /proc/irq nor the workqueues."""
    cpus, online = list(members(topology.online)), format_cpulist(topology.online)
    write_file(paths.cgroups / "cgroup.controllers", "cpuset cpu io memory")
    write_file(paths.cgroups / "cpuset.cpus.effective", online)
    write_file(paths.cgroups / "system.slice/cpuset.cpus.exclusive", "")
    write_file(paths.proc / "stat", "\n".join(f"cpu{cpu} 1000 0 1000 90000 0 0 0 0 0 0" for cpu in ("", *cpus)))
    counts = "".join(f"{cpu * 7919 % 100_000:10} " for cpu in cpus)
    rows = (f"{number:4}: {counts} PCI-MSIX {number}-edge eth0-{number}" for number in range(interrupts))
    write_file(paths.proc / "interrupts", "\n".join([" " * 11 + "".join(f"CPU{cpu:<8}" for cpu in cpus), *rows]))
    if not isolation:
        return
    mask = ",".join(f"{topology.online >> shift & 0xFFFFFFFF:08x}" for shift in reversed(range(0, cpus[-1] + 1, 32)))
    write_file(paths.sys / "devices/virtual/workqueue/cpumask", mask)
    write_file(paths.proc / "irq/default_smp_affinity", mask)
    for number in range(interrupts):
        directory, cpu = paths.proc / f"irq/{number}", cpus[number % len(cpus)]
        # Three of four are a device's queues, each on one CPU. The others may fire anywhere.
        write_file(directory / "smp_affinity_list", cpu if number % 4 else online)
        if number % 4:
            (directory / "effective_affinity_list").symlink_to("smp_affinity_list")
        else:
            write_file(directory / "effective_affinity_list", cpu)
        write_file(directory / "node", -1)
        (directory / f"eth0-{number}").mkdir()


def write_kubelet_config(paths: HostPaths, topology: Topology) -> None:
    write_file(
        paths.kubelet_dir / "config.yaml",
        f"kind: KubeletConfiguration\nreservedSystemCPUs: '{format_cpulist(topology.cores[0])}'",
    )


def listing(workloads: list[Workload]) -> bytes:
    """Returns the kubelet's answer to List."""
    return b"".join(
        pod_resources.pod(each.pod["name"], *(pod_resources.container(one["name"]) for one in each.containers))
        for each in workloads
    )


@contextlib.contextmanager
def dra_registered(root: Path) -> Iterator[None]:
    """Registers numapin's driver, and follows its devices' health as the kubelet does."""

    def follow(reports: Iterator[object]) -> None:
        with contextlib.suppress(grpc.RpcError):
            for _ in reports:
                pass

    with FakeKubelet(root).register().health(seconds=None) as reports:
        threading.Thread(target=follow, args=(reports,), daemon=True).start()
        yield
