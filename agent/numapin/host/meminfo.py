"""How much of each NUMA node's memory and hugepages is in use."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from numapin.host.kernel_files import read_value
from numapin.model.ledger import ORDINARY_PAGES
from numapin.topology.machine import NumaNode

_FIGURE = re.compile(r"^Node \d+ (\S+): +(\d+) kB", re.MULTILINE)
_AVAILABLE = ("MemFree", "Active(file)", "Inactive(file)", "SReclaimable")


def read_memory_used(sys: Path, nodes: Iterable[NumaNode]) -> dict[tuple[int, int], int]:
    """Returns bytes by node and page size, less what the kernel can reclaim. What cannot be read is left out."""
    used = {}
    for node in nodes:
        directory = f"{sys}/devices/system/node/node{node.id}"
        with suppress(OSError):
            kib = {name: int(value) for name, value in _FIGURE.findall(read_value(f"{directory}/meminfo"))}
            if node.memory and "MemTotal" in kib and "MemFree" in kib:
                taken = 1024 * (kib["MemTotal"] - sum(kib.get(name, 0) for name in _AVAILABLE))
                used[node.id, ORDINARY_PAGES] = max(0, taken - sum(node.hugepages.values()))
        for size, total in node.hugepages.items():
            with suppress(OSError, ValueError):
                free = int(read_value(f"{directory}/hugepages/hugepages-{size // 1024}kB/free_hugepages"))
                used[node.id, size] = max(0, total - free * size)
    return used
