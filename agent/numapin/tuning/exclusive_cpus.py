"""Lists the CPUs of each cpuset partition in `cpuset.cpus.exclusive` of all its ancestors, as the kernel requires.

A key is a cgroup's directory. `isolation` runs this driver on the loop, since a reply may have to wait for it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

from numapin.errors import StoreError
from numapin.host.cpusets import Cpusets, ancestors
from numapin.topology.cpuset import format_cpulist, parse_cpulist
from numapin.tuning.driver import Change, Driver, NodeView, Setting
from numapin.tuning.originals import Original


class ExclusiveCpus(Driver):
    name = "exclusiveCPUs"

    def __init__(self, cgroup_root: Path, partitions: Callable[[], Iterable[tuple[str, int]]]) -> None:
        """`partitions` gives the cgroup and the CPUs of each."""
        self._root = cgroup_root
        self._partitions = partitions

    def settings(self, node: NodeView, originals: Mapping[str, Original]) -> Mapping[str, Setting]:
        needed: dict[str, int] = defaultdict(int)
        for path, cpus in self._partitions():
            for ancestor in ancestors(path):
                needed[ancestor] |= cpus
        settings = {}
        for key, cpus in needed.items():
            subject = f"the exclusive CPUs of the cgroup {key}"
            # A cgroup that lists exactly these CPUs already was written by a run whose store is lost.
            guess = Original("", (format_cpulist(cpus),), subject)
            settings[key] = Setting(subject, partial(_with, cpus), guess=guess)
        return settings

    def read(self, key: str) -> str | None:
        cpus = Cpusets(self._root).exclusive(key)
        return None if cpus is None else format_cpulist(cpus)

    def write(self, key: str, value: str) -> None:
        Cpusets(self._root).set_exclusive(key, parse_cpulist(value))

    def order(self, changes: Sequence[Change]) -> Sequence[Change]:
        """Siblings cannot list the same CPU. So CPUs are first taken out, bottom up, and then added, top down."""
        shrink, grow = [], []
        for key, before, after in sorted(changes, key=lambda change: change.key.count("/")):
            kept = format_cpulist(parse_cpulist(before) & parse_cpulist(after))
            shrink.append(Change(key, before, kept))
            grow.append(Change(key, kept, after))
        return [step for step in (*reversed(shrink), *grow) if step.before != step.after]

    def explain(self, error: OSError | StoreError) -> str:
        if isinstance(error, StoreError):
            return f"cpuset.cpus.exclusive is written only once its original is stored, and {error}"
        return f"cannot write cpuset.cpus.exclusive: {error.strerror}"


def _with(cpus: int, original: str) -> str:
    return format_cpulist(parse_cpulist(original) | cpus)
