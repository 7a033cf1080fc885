"""/proc/interrupts and /proc/stat, laid out as the kernel does."""

import os

from tests.support.sysfs import write_file

TICKS = os.sysconf("SC_CLK_TCK")
_DESCRIPTIONS = {"LOC": "Local timer interrupts", "24": "PCI-MSIX-0000:00:03.0   1-edge      virtio0-input.0"}


def write_interrupts(root, rows, online=range(16)):
    """`rows` has each row's counts by CPU."""
    lines = [" " * 11 + "".join(f"CPU{cpu:<8}" for cpu in online)]
    for row, counts in rows.items():
        columns = "".join(f"{counts.get(cpu, 0):10} " for cpu in online)
        lines.append(f"{row:>4}: {columns} {_DESCRIPTIONS.get(row, '')}")
    write_file(root / "proc/interrupts.draft", "\n".join([*lines, " ERR:          7"]))
    (root / "proc/interrupts.draft").replace(root / "proc/interrupts")


def write_stat(root, seconds):
    """`seconds` has the time that tasks ran, by CPU. Idle, interrupt and stolen time grow with it."""
    ticks = {cpu: round(seconds.get(cpu, 0) * TICKS) for cpu in range(16)}
    lines = [f"cpu{cpu} {n - n // 2} 0 {n // 2} {n} {n} {n} {n} {n} 0 0" for cpu, n in ticks.items()]
    write_file(root / "proc/stat.draft", "\n".join(["cpu  1 2 3 4 5 6 7 8 0 0", *lines, "intr 5 0 0", "ctxt 9"]))
    (root / "proc/stat.draft").replace(root / "proc/stat")
