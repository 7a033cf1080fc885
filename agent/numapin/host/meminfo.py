"""How much of each NUMA node's ordinary memory is in use."""

import re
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
