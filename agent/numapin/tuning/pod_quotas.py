"""Lifts the CFS quota of a pod's own cgroup along with that of its containers.

NRI reaches only containers' cgroups, and the pod's quota would still throttle their exclusive CPUs. A key is the pod's
cgroup, as the runtime names it.
"""

import errno
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from numapin.errors import StoreError
from numapin.host.cgroups import Cgroups
from numapin.manager.ports import ExclusiveContainer
from numapin.model.workloads import NO_QUOTA, QUOTA_PER_MILLICORE, Pod, Qos, Role, Sandbox
from numapin.placement import ContainerRequest
from numapin.problems import ProblemKind
from numapin.tuning.driver import Driver, NodeView, Original, Setting, restored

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
        for uid, requests in _found_lifted(node).items():
            if uid not in by_pod:
                sandbox = requests[0].sandbox
                guess = _guess(node, originals, sandbox, requests)
                settings[sandbox.cgroup_parent] = Setting(
                    _subject(sandbox), None if uid in waiting else restored, sandbox, guess
                )
        for containers in by_pod.values():
            sandbox, quotas = containers[0].sandbox, {each.pinning.quota for each in containers}
            if quotas == {0}:
                continue
            guess = _guess(node, originals, sandbox, containers)
            # A container that is getting its quota back shows that an earlier run lifted the pod's too.
            target = _lifted if NO_QUOTA in quotas else restored
            settings[sandbox.cgroup_parent] = Setting(_subject(sandbox), target, sandbox, guess)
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
            cause = f"numapin cannot write its cgroup ({error.strerror})"
        if self.problem_kind(error) is ProblemKind.POD_QUOTA:
            cause += "; set the chart value host.writableCgroups"
        return f"a pod's own CFS quota can still throttle its exclusive CPUs: {cause}"

    def problem_kind(self, error: OSError | StoreError) -> ProblemKind:
        is_read_only = isinstance(error, OSError) and error.errno in (errno.EROFS, errno.EACCES, errno.EPERM)
        return ProblemKind.POD_QUOTA if is_read_only else ProblemKind.HOST_SETTING


def _lifted(_original: str) -> str:
    return _LIFTED


def _subject(sandbox: Sandbox) -> str:
    return f"the CFS quota of the pod {sandbox.namespace}/{sandbox.name}"


def _found_lifted(node: NodeView) -> dict[str, list[ContainerRequest]]:
    """By pod: the containers whose quota an earlier run had lifted. Release 0.1.0 stored no original for their pods."""
    found: dict[str, list[ContainerRequest]] = defaultdict(list)
    for uid, of_pod in node.state.allocations.items():
        for allocation in of_pod.values():
            if allocation.request.quota and allocation.request.container.current.quota == NO_QUOTA:
                found[uid].append(allocation.request)
    return found


def _guess(
    node: NodeView,
    originals: Mapping[str, Original],
    sandbox: Sandbox,
    containers: Sequence[ExclusiveContainer | ContainerRequest],
) -> Original | None:
    likely = _likely_quota(containers, node.pods.get(sandbox.uid))
    if (earlier := originals.get(sandbox.cgroup_parent)) and earlier.guessed:
        likely = max(likely, int(earlier.value))  # that one may have counted containers that are unknown now
    return Original(str(likely), (_LIFTED,), _subject(sandbox), sandbox.uid, guessed=True) if likely else None


def _likely_quota(containers: Sequence[ExclusiveContainer | ContainerRequest], pod: Pod | None) -> int:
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
