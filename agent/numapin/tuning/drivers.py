"""The drivers of a running agent."""

from numapin.host.paths import HostPaths
from numapin.tuning.driver import Driver
from numapin.tuning.pod_quotas import PodQuotas


def drivers(paths: HostPaths) -> list[Driver]:
    return [PodQuotas(paths.cgroups)]
