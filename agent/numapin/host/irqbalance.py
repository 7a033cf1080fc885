"""irqbalance's control socket: one command for each connection, and only from uid 0. Commands raise OSError."""

import errno
import re
import socket
from pathlib import Path
from typing import NamedTuple

from numapin.host.kernel_files import cpus_in_mask
from numapin.topology.cpuset import format_cpulist

_TIMEOUT_SECONDS = 2.0
_LONGEST_COMMAND = 499  # 1.9.2 would act on the start of a longer one
_LONGEST_ANSWER = 1 << 20


class Bans(NamedTuple):
    cpus: int
    """It puts no interrupt there. A new ban shows only after its next round, which comes every 10 s."""
    irqs: frozenset[int]
    """It leaves these where they are."""


def sockets(directory: Path) -> list[str]:
    """Each name holds a process id. A process that was killed leaves its socket behind."""
    return sorted(path.name for path in directory.glob("irqbalance*.sock"))


def is_stale(directory: Path) -> bool:
    """systemd deletes the directory when the service stops, and a mount then goes on showing the deleted one."""
    try:
        return directory.stat().st_nlink == 0
    except OSError:
        return False


def read_bans(path: Path) -> Bans:
    answer = _ask(path, "setup")
    if not answer:
        raise PermissionError(errno.EACCES, "it answers only uid 0")
    irqs = frozenset(map(int, re.findall(r"IRQ (\d{1,9}) ", answer)))
    return Bans(cpus_in_mask(answer.rpartition("BANNED ")[2].strip("\0\n ")), irqs)


def ban_cpus(path: Path, cpus: int) -> None:
    _ask(path, f"settings cpus {format_cpulist(cpus) or 'NULL'}")


def ban_irqs(path: Path, numbers: list[str]) -> None:
    _ask(path, f"settings ban irqs {' '.join(numbers) or 'NONE'}")


def _ask(path: Path, command: str) -> str:
    """Waits until irqbalance hangs up, which shows that it has taken the command."""
    if len(command) > _LONGEST_COMMAND:
        raise OSError(errno.E2BIG, f"the list is longer than the {_LONGEST_COMMAND} bytes that it reads")
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_TIMEOUT_SECONDS)
        connection.connect(str(path))
        connection.sendall(command.encode())
        with connection.makefile("rb") as answer:
            return answer.read(_LONGEST_ANSWER).decode(errors="replace")
