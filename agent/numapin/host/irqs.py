"""Device interrupts, as /proc/irq and /proc/interrupts show them. Every function raises OSError."""

import errno
import os
from pathlib import Path
from typing import NamedTuple

from numapin.host.kernel_files import read_cpulist, read_value, write_value

# Any other entry of /proc/irq/N is a directory with the name of one of its actions.
_FILES = frozenset(
    "affinity_hint effective_affinity effective_affinity_list node smp_affinity smp_affinity_list spurious".split()  # noqa: SIM905
)


class Irq(NamedTuple):
    number: int
    actions: tuple[str, ...]
    """The names of its handlers. It has none while its device is down."""

    def __str__(self) -> str:
        return f"IRQ {self.number} ({', '.join(self.actions)})" if self.actions else f"IRQ {self.number}"


class Irqs:
    def __init__(self, proc: Path) -> None:
        self._proc = proc
        self.directory = str(proc / "irq")

    def scan(self) -> list[Irq]:
        found = []
        for name in filter(str.isdecimal, os.listdir(self.directory)):
            try:
                entries = os.listdir(f"{self.directory}/{name}")
            except FileNotFoundError:  # its device has just gone
                continue
            found.append(Irq(int(name), tuple(sorted(set(entries) - _FILES))))
        return sorted(found)

    def affinity(self, number: int) -> str:
        return read_value(f"{self.directory}/{number}/smp_affinity_list")

    def affinities(self) -> dict[int, str]:
        numbers = map(int, filter(str.isdecimal, os.listdir(self.directory)))
        return {number: self.affinity(number) for number in numbers}

    def set_affinity(self, number: int, cpulist: str) -> None:
        file = f"{self.directory}/{number}/smp_affinity_list"
        if not os.stat(file).st_mode & 0o200:  # the kernel's mark on a managed or per-CPU interrupt
            raise PermissionError(errno.EPERM, os.strerror(errno.EPERM))
        write_value(file, cpulist)

    def effective_cpus(self, number: int) -> int:
        """Where it fires. Some architectures do not say, and then it may be anywhere in its affinity."""
        try:
            return read_cpulist(f"{self.directory}/{number}/effective_affinity_list")
        except FileNotFoundError:
            return read_cpulist(f"{self.directory}/{number}/smp_affinity_list")

    def numa_node(self, number: int) -> int | None:
        try:
            text = read_value(f"{self.directory}/{number}/node")
        except FileNotFoundError:
            return None
        return int(text) if text.isdecimal() else None

    def default_affinity(self) -> str:
        return read_value(f"{self.directory}/default_smp_affinity")

    def set_default_affinity(self, mask: str) -> None:
        write_value(f"{self.directory}/default_smp_affinity", mask)

    def descriptions(self) -> dict[int, str]:
        """The words after each interrupt's counters, joined by single spaces."""
        with open(self._proc / "interrupts", errors="replace") as file:
            columns = len(file.readline().split())
            rows = (line.replace(":", " ", 1).split() for line in file)
            return {int(row[0]): " ".join(row[1 + columns :]) for row in rows if row and row[0].isdecimal()}
