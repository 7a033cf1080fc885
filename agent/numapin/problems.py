"""The one way to say that something is wrong on the node.

To report a new bad state, add its kind here and to docs/troubleshooting.md, and return it from the `problems()` of the
part that knows. That method runs on the loop at every scrape and probe, so it reads no file.
"""

from collections.abc import Iterable
from enum import StrEnum
from typing import Literal, NamedTuple, Protocol, Self

Severity = Literal["critical", "warning", "info"]


class ProblemKind(StrEnum):
    """Each has its public name, its severity and a fix, unless its messages include one."""

    severity: Severity
    fix: str

    def __new__(cls, name: str, severity: Severity = "warning", fix: str = "") -> Self:
        kind = str.__new__(cls, name)
        kind._value_, kind.severity, kind.fix = name, severity, fix
        return kind

    def cases(self, *messages: str | None) -> list["Problem"]:
        """Returns a problem for each message that is not empty."""
        return [Problem(self, message) for message in messages if message]

    # The checks of /readyz. It shows the message of a critical one to any pod, so that message must name none.
    NRI = "nri", "critical"
    STORE = "store", "critical"
    CONFIG = "config"
    KUBELET = "kubelet", "critical"
    DRA = "dra"
    PODS = "pods"
    NODE_RESOURCE_TOPOLOGY = "noderesourcetopology"
    NODE = "node"
    RESOURCE_SLICE = "resourceslice"

    RELEASED = "released", "critical", "delete the agent's pod to pin again, or finish the uninstall"
    UPDATES = "updates"
    OUTSIDE_A_POD = "outside-a-pod", "info"
    NOT_RESTARTED = "not-restarted"
    BOOT_GUARD = (
        "boot-guard",
        "warning",
        "after a reboot, containers start unpinned and those with exclusive CPUs are restarted; see docs/guard.md",
    )
    DEVICES = "devices"
    RESERVATION = (
        "reservation",
        "warning",
        "give the chart the platform's values file, or host.kubeletConfig, host.kubeletConfigDir and "
        "host.kubeletFlags; or set reservedCPUs in numapin's configuration",
    )
    POD_RESOURCES = "pod-resources", "warning", "give the agent a writable --state-dir with a short path"
    TOPOLOGY = "topology"
    MONITOR = "monitor", "warning", "the agent's log has the details"
    HOST_SETTING = "host-setting"
    POD_QUOTA = "pod-quota", "info"
    NOT_MOUNTED = "not-mounted", "info"
    NOT_RESTORED = "not-restored"
    RETURNING_INTERRUPTS = "returning-interrupts"
    UNMOVABLE_INTERRUPTS = "unmovable-interrupts", "info", "`numapin doctor` gives the boot argument that helps"
    PENDING_INTERRUPTS = "pending-interrupts", "info"  # only `explain` shows it, since it passes when they next fire
    PARTITION = "partition", "warning", "see docs/isolation.md"
    NO_PARTITIONS = "no-partitions", "info", "see docs/isolation.md"
    REFUSED = "refused", "warning", "make room or relax the requirement; the kubelet retries"
    WAITING = "waiting", "warning", "make room; numapin then places it again"
    STARVED = (
        "starved",
        "warning",
        "move pods to other nodes, and see whether `numapin doctor` agrees with the reservation",
    )
    LATE = "late", "info", "restart such a container if it sizes or pins its threads when it starts"
    CONFINED = (
        "confined",
        "warning",
        "widen the cpuset of the kubepods cgroup, or restart the kubelet if CPUs were added after its start",
    )
    NOT_APPLIED = "not-applied"
    DRIFT = "drift", "warning", "`numapin doctor` looks for another program that sets cpusets"
    THROTTLED = "throttled", "info", "`numapin explain` shows the quota"
    ANNOTATIONS = "annotations", "info", "`numapin explain` lists a pod's"


class Problem(NamedTuple):
    kind: ProblemKind
    message: str
    pod_uids: frozenset[str] = frozenset()
    """For a host setting: the pods that lack it."""
    cpus: int = 0
    """For an interrupt: the exclusive CPUs on which it may fire."""


class ProblemSource(Protocol):
    def problems(self) -> Iterable[Problem]: ...


def by_kind(problems: Iterable[Problem]) -> dict[ProblemKind, list[str]]:
    """Returns the messages of each kind that has any."""
    messages: dict[ProblemKind, list[str]] = {}
    for problem in problems:
        messages.setdefault(problem.kind, []).append(problem.message)
    return messages
