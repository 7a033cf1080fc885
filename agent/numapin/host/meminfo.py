"""How much of each NUMA node's memory and hugepages is in use."""

import re
from contextlib import suppress
from pathlib import Path

from numapin.topology.machine import NumaNode

_FIGURE = re.compile(r"^Node \d+ (\S+): +(\d+) kB", re.MULTILINE)
_AVAILABLE = ("MemFree", "Active(file)", "Inactive(file)", "SReclaimable")


def read_memory_used(sys: Path, node: NumaNode) -> int | None:
    """Bytes, without hugepages and what the kernel can reclaim. None if the node has no meminfo."""
    try:
        text = (sys / f"devices/system/node/node{node.id}/meminfo").read_text(errors="replace")
    except OSError:
        return None
    figures = {name: int(kibibytes) * 1024 for name, kibibytes in _FIGURE.findall(text)}
    if "MemTotal" not in figures or "MemFree" not in figures:
        return None
    available = sum(figures.get(name, 0) for name in _AVAILABLE)
    return max(0, figures["MemTotal"] - sum(node.hugepages.values()) - available)


def read_hugepages_used(sys: Path, node: NumaNode) -> dict[int, int]:
    """Bytes by page size, whoever uses them. A size that cannot be read is left out."""
    used = {}
    for size, total in node.hugepages.items():
        path = sys / f"devices/system/node/node{node.id}/hugepages/hugepages-{size // 1024}kB/free_hugepages"
        with suppress(OSError, ValueError):
            used[size] = max(0, total - int(path.read_bytes()) * size)
    return used
