"""What one NRI message shows with no state and no configuration. The guard uses it, so keep its imports light."""

from numapin.model.workloads import CLAIM_VARIABLE, Qos
from numapin.nri.wire import nri_pb2 as wire

MOST_SHARES = 262144  # stands for 256 CPUs or more
_FEWEST_SHARES = 2  # stands for a request of 0 to 2 millicores


def qos_of(cgroup_parent: str) -> Qos:
    if "besteffort" in cgroup_parent or "kubepods" not in cgroup_parent:
        return Qos.BEST_EFFORT
    return Qos.BURSTABLE if "burstable" in cgroup_parent else Qos.GUARANTEED


def request_of(shares: int) -> int:
    """In millicores. Rounding up undoes the kubelet's floor."""
    return -(-shares * 1000 // 1024) if shares > _FEWEST_SHARES else 0


def shares_of(request: int) -> int:
    """As the kubelet works them out."""
    return min(max(request * 1024 // 1000, _FEWEST_SHARES), MOST_SHARES)


def may_want_own_cpus(pod: wire.PodSandbox, container: wire.Container) -> bool:
    """A rough answer, for when the manager has failed or is away."""
    if any(variable.startswith(CLAIM_VARIABLE.encode()) for variable in container.env):
        return True
    shares = container.linux.resources.cpu.shares.value
    return qos_of(pod.linux.cgroup_parent) is Qos.GUARANTEED and shares >= 1024 and shares % 1024 == 0
