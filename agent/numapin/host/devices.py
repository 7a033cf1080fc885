"""Which NUMA nodes a device is attached to, as a node mask. 0 means that it has no locality."""

import os
import re
from pathlib import Path
from typing import Literal

from numapin.topology.cpuset import union
from numapin.topology.reported import HIGHEST_NODE

# Names come from pods. These patterns admit no "/", "." or "..", so a name cannot leave its directory.
_PCI_ADDRESS = re.compile(r"([0-9a-f]{4,8}:)?[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_INTERFACE = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.@+-]{0,14}")
_VFIO_GROUP = re.compile(r".*/vfio/(?:noiommu-)?([0-9]{1,9})")
_DEEPEST_STACK = 4  # a bridge on a VLAN on a bond on a port


class DeviceLocator:
    """Keeps nothing, as device numbers and interface names get reused."""

    def __init__(self, sys: Path) -> None:
        self._sys = os.path.realpath(sys)

    def named(self, name: str) -> int | None:
        """For one of the host's network interfaces, or a PCI address. None if the host has no such device."""
        name = name.strip()
        if address := _PCI_ADDRESS.fullmatch(name.lower()):
            domain = "" if address[1] else "0000:"  # lspci leaves it out
            link = f"{self._sys}/bus/pci/devices/{domain}{address[0]}"
        elif _INTERFACE.fullmatch(name):
            link = f"{self._sys}/class/net/{name}"
        else:
            return None
        return self._nodes(link) if os.path.isdir(link) else None

    def of_device(self, kind: Literal["c", "b"], major: int, minor: int, path: str) -> int:
        """For a device file of a container."""
        link = f"{self._sys}/dev/{'block' if kind == 'b' else 'char'}/{major}:{minor}"
        target = _followed(link)
        if group := _VFIO_GROUP.fullmatch(target or path):
            return union(map(self._nodes, _entries(f"{self._sys}/kernel/iommu_groups/{group[1]}/devices")))
        if target is None or (kind == "c" and "/devices/virtual/" in target):
            return 0  # most of a privileged container's devices end here, at the cost of one system call
        return self._nodes(link)

    def _nodes(self, link: str, depth: int = 0) -> int:
        device = directory = _followed(link) or link
        while directory.startswith(f"{self._sys}/devices/"):
            if (node := _numa_node(directory)) is not None:
                return 1 << node
            directory = os.path.dirname(directory)
        if depth == _DEEPEST_STACK:
            return 0
        # A bond, a VLAN, a RAID or an LVM volume is wherever the devices under it are.
        lower = [entry for entry in _entries(device) if os.path.basename(entry).startswith("lower_")]
        return union(self._nodes(entry, depth + 1) for entry in lower + _entries(f"{device}/slaves"))


def _followed(link: str) -> str | None:
    """Sysfs links point straight at a device's directory, so one step does the work of realpath."""
    try:
        return os.path.normpath(os.path.join(os.path.dirname(link), os.readlink(link)))
    except OSError:
        return None


def _numa_node(directory: str) -> int | None:
    try:
        with open(f"{directory}/numa_node", "rb", buffering=0) as file:
            node = int(file.read(32).strip(b"\0\n "))
    except (OSError, ValueError):
        return None
    return node if 0 <= node <= HIGHEST_NODE else None


def _entries(directory: str) -> list[str]:
    try:
        return [f"{directory}/{name}" for name in os.listdir(directory)]
    except OSError:
        return []
