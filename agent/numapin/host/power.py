"""A CPU's resume latency and frequency governor in sysfs. The methods raise OSError."""

import errno
import os
from pathlib import Path

from numapin.host.kernel_files import cpus_in_list, read_value, write_value
from numapin.text import quoted

RESUME_LATENCY = "power/pm_qos_resume_latency_us"
GOVERNOR = "cpufreq/scaling_governor"


class CpuPower:
    def __init__(self, sys: Path) -> None:
        self.directory = sys / "devices/system/cpu"

    def file(self, cpu: int, name: str) -> str:
        return f"{self.directory}/cpu{cpu}/{name}"

    def existing_file(self, cpu: int, name: str) -> str:
        if not os.path.exists(file := self.file(cpu, name)):
            raise OSError(errno.ENOTSUP, f"the node's CPUs have no {name}")
        return file

    def related_cpus(self, cpu: int) -> int:
        """The CPUs that have one governor with this one, itself included."""
        try:
            return cpus_in_list(",".join(read_value(self.file(cpu, "cpufreq/related_cpus")).split())) | 1 << cpu
        except FileNotFoundError:
            return 1 << cpu

    def check_governor(self, cpu: int, governor: str) -> None:
        """The kernel's own answer to an unknown name is a bare EINVAL."""
        governors = read_value(self.existing_file(cpu, "cpufreq/scaling_available_governors")).split()
        if governor not in governors:
            raise OSError(errno.EINVAL, f"{quoted(governor)} is not one of {', '.join(governors)}")

    def set_governor(self, cpu: int, governor: str) -> None:
        self.check_governor(cpu, governor)
        write_value(self.file(cpu, GOVERNOR), governor)
