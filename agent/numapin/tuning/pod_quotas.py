"""Lifts the CFS quota of a pod's own cgroup along with that of its containers.

NRI reaches only containers' cgroups, and the pod's quota would still throttle their exclusive CPUs. A key is the pod's
cgroup, as the runtime names it.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from numapin.errors import StoreError
from numapin.host.cgroups import Cgroups
from numapin.manager.ports import ExclusiveContainer
from numapin.policy.workloads import NO_QUOTA, QUOTA_PER_MILLICORE, Pod, Qos, Role
from numapin.tuning.driver import Driver, NodeView, Setting
from numapin.tuning.originals import Original

_LIFTED = str(NO_QUOTA)


class PodQuotas(Driver):
    name = "podQuota"

    def __init__(self, cgroup_root: Path) -> None:
        self._root = cgroup_root

    def settings(self, node: NodeView, originals: Mapping[str, Original]) -> Mapping[str, Setting]:
        by_pod: dict[str, list[ExclusiveContainer]] = defaultdict(list)
        for each in node.exclusive_containers:
            by_pod[each.sandbox.uid].append(each)
        # A grant outlasts a restart of its container and a switch to observe mode. The pod's quota then stays as it is.
        running = {(each.sandbox.uid, each.container.name) for each in node.exclusive_containers}
        waiting = {
            owner.pod_uid
            for owner, grant in node.ledger.containers.items()
            if owner not in running and not grant.tentative
        }
        settings = {key: Setting(each.subject, None) for key, each in originals.items() if each.pod_uid in waiting}
        for uid, containers in by_pod.items():
            sandbox, quotas = containers[0].sandbox, {each.pinning.quota for each in containers}
            if quotas == {0}:
                continue
            subject = f"the CFS quota of the pod {sandbox.namespace}/{sandbox.name}"
            likely = _likely_quota(containers, node.pods.get(uid))
            if (earlier := originals.get(sandbox.cgroup_parent)) and earlier.guessed:
                likely = max(likely, int(earlier.value))  # that one may have counted containers that are unknown now
            guess = Original(str(likely), (_LIFTED,), subject, uid, guessed=True) if likely else None
            # A container that is getting its quota back shows that an earlier run lifted the pod's too.
            target = _lifted if NO_QUOTA in quotas else _unchanged
            settings[sandbox.cgroup_parent] = Setting(subject, target, sandbox, guess)
        return settings

    def read(self, key: str) -> str | None:
        cgroups = Cgroups(self._root)
        try:
            return str(cgroups.read_quota(key))
        except OSError:
            if cgroups.is_gone(key):
                return None
            raise

    def write(self, key: str, value: str) -> None:
        Cgroups(self._root).set_quota(key, int(value))

    def explain(self, error: OSError | StoreError) -> str:
        if isinstance(error, StoreError):
            cause = f"numapin lifts it only once it has stored it, and {error}"
        else:
            cause = f"numapin cannot write its cgroup ({error.strerror}); mount {self._root} writable in the agent"
        return f"the pod's own CFS quota can still throttle its exclusive CPUs: {cause}"


def _lifted(_original: str) -> str:
    return _LIFTED


def _unchanged(original: str) -> str:
    return original


def _likely_quota(containers: Sequence[ExclusiveContainer], pod: Pod | None) -> int:
    """The quota of a pod that is found lifted with no stored original; 0 if it had none.

    The sandbox's figure does not follow a resize, and the containers' sum lacks the pod's overhead. The larger one is
    taken, because a quota that is too low would throttle the pod.
    """
    sandbox = containers[0].sandbox
    if not sandbox.quota and sandbox.qos is not Qos.GUARANTEED:
        return 0
    quotas = {
        name: spec.resources.cpu_limit * QUOTA_PER_MILLICORE
        for name, spec in (pod.containers.items() if pod else ())
        if spec.role is not Role.INIT
    }
    quotas |= {each.container.name: each.quota for each in containers}
    return max(sandbox.quota, sum(quotas.values()))
