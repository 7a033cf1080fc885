"""Containers' and pods' cgroups, v1 or v2, by the paths that the runtime gives.

A cgroup can vanish at any moment, so a read that fails gives None, unless the method says that it raises.

With the systemd driver, crun runs a container's processes in a child of the cgroup that the runtime names. Both then
have a cpuset and a quota, and both count.
"""

import errno
import math
import os
import re
from functools import lru_cache, partial
from pathlib import Path

from numapin.policy.workloads import DEFAULT_PERIOD, NO_QUOTA, Pinning, is_unreachable_quota, unreachable_quota
from numapin.topology.cpuset import parse_cpulist

_CRUN_CHILD = "container"
_CPUSETS = ("cpuset.cpus", "cpuset.mems")
_PAGE = os.sysconf("SC_PAGE_SIZE")
_LONGEST_FILE = 64 * 1024
_USAGE_V2 = re.compile(r"^usage_usec (\d+)", re.MULTILINE)
# What follows a change of cpuset.mems: pages that are mapped, and not the rest of the page cache.
_MAPPED_V2 = re.compile(r"^(?:anon|file_mapped) .*", re.MULTILINE)
_MAPPED_V1 = re.compile(r"^(?:hierarchical_)?anon=.*", re.MULTILINE)
_PER_NODE = re.compile(r"N(\d+)=(\d+)")


@lru_cache(maxsize=2048)
def cgroup_directory(path: str) -> str | None:
    """Where a cgroup is below the root. `path` is a directory, a systemd slice, or systemd's "slice:prefix:name"."""
    if path.count(":") == 2 and "/" not in path:
        parent, prefix, name = path.split(":")
        unit = name if name.endswith(".slice") else f"{prefix}-{name}.scope"
        steps = [*_slices(parent or "system.slice"), unit]
    elif path.endswith(".slice") and "/" not in path:
        steps = _slices(path)
    else:
        steps = [step for step in path.split("/") if step not in ("", ".")]
    return "/".join(steps) if steps and ".." not in steps and "\0" not in path else None


def _slices(name: str) -> list[str]:
    """The slice a-b.slice is inside a.slice, and -.slice is the root."""
    words = [word for word in name.removesuffix(".slice").split("-") if word]
    return ["-".join(words[:count]) + ".slice" for count in range(1, len(words) + 1)]


class Cgroups:
    """The tree as it is mounted now."""

    def __init__(self, root: Path) -> None:
        self._root = str(root)
        self._unified = os.path.exists(root / "cgroup.controllers")
        # On v1 the short names are links to the joint mount, and a pod's view may lack them.
        joint = "cpu,cpuacct" if os.path.isdir(root / "cpu,cpuacct") else None
        self._mounts = {"cpu": joint or "cpu", "cpuacct": joint or "cpuacct", "cpuset": "cpuset", "memory": "memory"}

    @property
    def is_v1(self) -> bool:
        return not self._unified and os.path.isdir(f"{self._root}/{self._mounts['cpu']}")

    @property
    def lacks_cpu_idle(self) -> bool:
        """It came with Linux 5.15, and NRI can set it only on v2. The root cgroup has no file of the CPU controller."""
        root = Path(self._root)
        return self.is_v1 or (any(root.glob("*/cpu.weight")) and not any(root.glob("*/cpu.idle")))

    def levels(self, path: str) -> list[str]:
        """A container's cgroup, and then crun's child if it has one. The processes are in the last."""
        directory = cgroup_directory(path)
        child = f"/{directory}/{_CRUN_CHILD}"
        mount = self._root if self._unified else f"{self._root}/cpuset"
        return [path, child] if directory and os.path.isdir(mount + child) else [path]

    def has_children(self, path: str) -> bool:
        """crun's child can be given another name. A cgroup that cannot be listed may have one too."""
        try:
            with os.scandir(os.path.dirname(self._path(path, self._quota_file))) as entries:
                return any(entry.is_dir() for entry in entries)
        except OSError:
            return True

    def cpu_seconds(self, path: str) -> float | None:
        """Used since the cgroup was made."""
        if self._unified:
            usage = _USAGE_V2.search(self._read(path, "cpu.stat") or "")
            return int(usage[1]) / 1e6 if usage else None
        nanoseconds = self._read(path, "cpuacct.usage") or ""
        return int(nanoseconds) / 1e9 if nanoseconds.isdecimal() else None

    def mapped_memory(self, path: str) -> dict[int, int] | None:
        """Bytes by NUMA node."""
        text = self._read(path, "memory.numa_stat")
        if text is None:
            return None
        lines, unit = (_MAPPED_V2.findall(text), 1) if self._unified else (_MAPPED_V1.findall(text)[-1:], _PAGE)
        by_node: dict[int, int] = {}
        for node, amount in _PER_NODE.findall(" ".join(lines)):
            by_node[int(node)] = by_node.get(int(node), 0) + int(amount) * unit
        return by_node

    def cpus(self, path: str) -> int | None:
        return self._cpuset(path, "cpuset.cpus")

    def pinning(self, path: str, *, with_quota: bool = True) -> Pinning | None:
        """Of a container: what all its levels allow. Its ancestors and others' partitions may allow less."""
        levels = self.pinnings(path, with_quota=with_quota)
        if not levels:
            return None
        outer, inner = levels[0], levels[-1]
        return outer.updated(Pinning(outer.cpus & inner.cpus, outer.mems & inner.mems))

    def pinnings(self, path: str, *, with_quota: bool = True) -> list[Pinning]:
        """Of each level of a container. Each has the tightest quota, which counts as lifted if it is out of reach."""
        cpus = self.cpus(path)
        if cpus is None:
            return []
        quota = self._tightest_quota(path, cpus) if with_quota else 0
        outer = Pinning(cpus, self._cpuset(path, "cpuset.mems") or 0, quota)
        children = self.levels(path)[1:]
        return [outer, *(outer.updated(Pinning(*map(partial(self._listed, each), _CPUSETS))) for each in children)]

    def given(self, path: str) -> Pinning | None:
        """Like `pinning`, but a cpuset that the container only inherits is not set."""
        found = self.pinning(path)
        if found is None:
            return None
        has_cpus, has_mems = (self._listed(path, name) for name in _CPUSETS)
        return Pinning(has_cpus and found.cpus, has_mems and found.mems, found.quota)

    def effective_pinning(self, path: str) -> Pinning:
        """Where a container's processes can really run. Nothing is set on v1, whose cpusets never exceed a parent's."""
        leaf = self.levels(path)[-1]
        return Pinning(*(self._listed(leaf, f"{name}.effective") for name in _CPUSETS))

    def memory_limit(self, path: str) -> int | None:
        """None also for no limit."""
        limit = self._read(path, "memory.max" if self._unified else "memory.limit_in_bytes") or ""
        return int(limit) if limit.isdecimal() else None

    def has_shares(self, path: str, shares: int) -> bool:
        """On v2 they become a weight: by a line in older OCI runtimes, and by a curve from runc 1.3.2 and crun 1.23."""
        found = self._read(path, "cpu.weight" if self._unified else "cpu.shares") or ""
        if not (self._unified and found.isdecimal()):
            return found == str(shares)
        bits = math.log2(shares)
        line, curve = 1 + (shares - 2) * 9999 / 262142, 10 ** ((bits**2 + 125 * bits) / 612 - 7 / 34)
        return min(abs(int(found) - line), abs(int(found) - curve)) <= 1

    def quotas(self, path: str) -> list[int]:
        """Of each level of a container that can be read."""
        return list(filter(None, map(self.quota, self.levels(path))))

    def quota(self, path: str) -> int | None:
        try:
            return self.read_quota(path)
        except OSError:
            return None

    def read_quota(self, path: str) -> int:
        """Microseconds per period, or NO_QUOTA. Raises OSError."""
        value = read_file(self._path(path, self._quota_file)).partition(" ")[0]
        if value in ("max", "-1"):
            return NO_QUOTA
        if not value.isdecimal():
            raise OSError(errno.EINVAL, f"{self._quota_file} holds no quota")
        return int(value)

    def set_quota(self, path: str, quota: int) -> None:
        """Keeps the period. Raises OSError."""
        file = self._path(path, self._quota_file)
        value = "max" if self._unified and quota == NO_QUOTA else str(quota)
        period = (self._read(path, self._quota_file) or "").split()[1:]
        write_file(file, " ".join([value, *period]))

    def is_gone(self, path: str) -> bool:
        """True only if its parent is there to show that this is the right tree."""
        file = self._file(path, self._quota_file)
        if file is None:
            return False
        directory = Path(file).parent
        below_root = "/" in (cgroup_directory(path) or "")
        try:
            return below_root and directory.name not in os.listdir(directory.parent)
        except OSError:
            return False

    def _tightest_quota(self, path: str, cpus: int) -> int:
        quotas = self.quotas(path)
        if set(quotas) <= {NO_QUOTA}:
            return NO_QUOTA if quotas else 0
        quota = min(each for each in quotas if each != NO_QUOTA)
        listed = (self._read(path, "cpu.max" if self._unified else "cpu.cfs_period_us") or "").rpartition(" ")[2]
        period = int(listed) if listed.isdecimal() else DEFAULT_PERIOD
        is_lifted = is_unreachable_quota(quota, period) and quota >= unreachable_quota(cpus.bit_count(), period)
        return NO_QUOTA if is_lifted else quota

    @property
    def _quota_file(self) -> str:
        return "cpu.max" if self._unified else "cpu.cfs_quota_us"

    def _path(self, path: str, name: str) -> str:
        file = self._file(path, name)
        if file is None:
            raise FileNotFoundError(errno.ENOENT, "the runtime gave no path")
        return file

    def _cpuset(self, path: str, name: str) -> int | None:
        listed = self._read(path, name)
        if listed == "":  # on v2 it inherits its parent's
            listed = self._read(path, f"{name}.effective")
        try:
            return parse_cpulist(listed or "") or None
        except ValueError:
            return None

    def _listed(self, path: str, name: str) -> int:
        try:
            return parse_cpulist(self._read(path, name) or "")
        except ValueError:
            return 0

    def _file(self, path: str, name: str) -> str | None:
        directory = cgroup_directory(path)
        if directory is None:
            return None
        mount = self._root if self._unified else f"{self._root}/{self._mounts[name.partition('.')[0]]}"
        return f"{mount}/{directory}/{name}"

    def _read(self, path: str, name: str) -> str | None:
        file = self._file(path, name)
        try:
            return None if file is None else read_file(file)
        except OSError:
            return None


def read_file(file: str) -> str:
    """Without Python's file objects, which would dominate the cost of a pass over every container."""
    descriptor = os.open(file, os.O_RDONLY)
    try:
        return os.read(descriptor, _LONGEST_FILE).decode(errors="replace").strip()
    finally:
        os.close(descriptor)


def write_file(file: str, line: str) -> None:
    """It never creates the file. The newline lets an empty line clear a list."""
    descriptor = os.open(file, os.O_WRONLY | os.O_TRUNC)
    try:
        os.write(descriptor, f"{line}\n".encode())
    finally:
        os.close(descriptor)
