"""What keeps this host from making a container's settings. A reply waits for this, so it only looks at a few files."""

import errno
import os
from collections.abc import Callable
from pathlib import Path

from numapin.host.paths import HostPaths
from numapin.host.power import GOVERNOR, RESUME_LATENCY, CpuPower
from numapin.policy.options import HostSetting, Options
from numapin.policy.process_policies import MemoryMode
from numapin.tuning.driver import cause_of


def obstacles(paths: HostPaths, options: Options, cpu: int) -> dict[HostSetting, str]:
    """The cause for each setting that cannot be made. The online CPU `cpu` stands for all."""
    power = CpuPower(paths.sys)

    def check_governor() -> None:
        _check_writable(power.existing_file(cpu, GOVERNOR))
        power.check_governor(cpu, options.governor)

    checks: dict[HostSetting, tuple[Path, Callable[[], None]]] = {
        HostSetting.LOAD_BALANCING: (paths.cgroups, lambda: _check_partitions(paths.cgroups)),
        HostSetting.INTERRUPTS: (
            paths.host_proc / "irq",
            lambda: _check_writable(paths.host_proc / "irq/default_smp_affinity"),
        ),
        HostSetting.RESUME_LATENCY: (
            power.directory,
            lambda: _check_writable(power.existing_file(cpu, RESUME_LATENCY)),
        ),
        HostSetting.GOVERNOR: (power.directory, check_governor),
    }
    found = {}
    for setting in options.host_settings:
        mount, check = checks[setting]
        try:
            check()
        except OSError as error:
            found[setting] = cause_of(error, mount)
    policy, memory = options.memory_policy, paths.sys / "kernel/mm"
    is_weighted = policy and policy.mode is MemoryMode.WEIGHTED_INTERLEAVE
    # The OCI runtime would fail to start the container.
    if is_weighted and memory.is_dir() and not (memory / "mempolicy/weighted_interleave").is_dir():
        found[HostSetting.MEMORY_POLICY] = "weighted-interleave needs Linux 6.9"
    return found


def _check_partitions(cgroups: Path) -> None:
    if not (cgroups / "cgroup.controllers").exists():
        raise OSError(errno.ENOTSUP, "cpuset partitions need cgroup v2")
    if os.statvfs(cgroups).f_flag & os.ST_RDONLY:
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))


def _check_writable(file: str | Path) -> None:
    os.close(os.open(file, os.O_WRONLY))
