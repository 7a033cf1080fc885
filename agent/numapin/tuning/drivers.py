"""The drivers of a running agent."""

from numapin.host.paths import HostPaths
from numapin.tuning.driver import Driver
from numapin.tuning.interrupts import Interrupts
from numapin.tuning.irqbalance import IrqbalanceBans
from numapin.tuning.pod_quotas import PodQuotas
from numapin.tuning.power import Governor, ResumeLatency
from numapin.tuning.workqueues import Workqueues


def drivers(paths: HostPaths) -> list[Driver]:
    interrupts = Interrupts(paths.host_proc)
    return [
        PodQuotas(paths.cgroups),
        ResumeLatency(paths.sys),
        Governor(paths.sys),
        Workqueues(paths.sys),
        interrupts,
        IrqbalanceBans(paths.irqbalance_dir, interrupts),
    ]
