"""The policies of a container's first process. They can be read only by an agent in the host's PID namespace."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from numapin.host.cgroups import Cgroups

_POLICY_FIELD = 38  # the 41st of /proc/PID/stat, counted from 0 after the name


class ProcessPolicies(NamedTuple):
    """None for what cannot be read."""

    default_memory: bool | None = None
    default_scheduling: bool | None = None


class Processes(Cgroups):
    def is_idle(self, path: str) -> bool | None:
        value = self._read(self.levels(path)[-1], "cpu.idle")
        return None if value is None else value == "1"

    def policies(self, path: str, proc: Path) -> ProcessPolicies:
        """A process of another PID namespace is listed as 0."""
        listed = (self._read(self.levels(path)[-1], "cgroup.procs") or "").split()
        pid = min((int(each) for each in listed if each.isdecimal() and int(each)), default=None)
        memory = scheduling = None
        if pid:
            with suppress(OSError, IndexError):
                fields = (proc / f"{pid}/stat").read_bytes().rpartition(b")")[2].split()
                scheduling = fields[_POLICY_FIELD] == b"0"
            # Only the first mapping is read, since the kernel walks the pages of each one that it shows.
            with suppress(OSError, IndexError), (proc / f"{pid}/numa_maps").open("rb", buffering=0) as maps:
                memory = maps.read(64).split()[1] == b"default"
        return ProcessPolicies(memory, scheduling)
