"""The pods and containers that the runtime has told of, and what each was given."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from numapin.policy.affinity import Advice, RuleBook, read_rules
from numapin.policy.annotations import PodOptions, read_annotations
from numapin.policy.eligibility import Pool
from numapin.policy.ledger import Booking, ClaimGrant, Decision, Owner
from numapin.policy.options import Options
from numapin.policy.plan import Plan
from numapin.policy.shared import Tenant
from numapin.policy.workloads import Container, Pinning, Sandbox

_STOPS_REMEMBERED = 1024


class Placement(NamedTuple):
    pool: Pool
    decision: Decision
    fixed: Pinning | None = None
    """What does not come from a shared pool. None for the usual shared container, which follows its pool wholly."""
    tenant: Tenant | None = None
    claims: tuple[ClaimGrant, ...] = ()
    bookings: tuple[Booking, ...] = ()
    """Memory that a shared container is confined to. That of the others is in the ledger."""
    owed: bool = False
    """It runs with less than it is entitled to, and is placed again when that may have changed."""


UNPLACED = Placement(Pool.UNTOUCHED, Decision("not placed yet"), Pinning())


@dataclass(eq=False, slots=True)
class PodEntry:
    sandbox: Sandbox
    """The current one."""
    options: PodOptions
    cpu_budget: int
    """The pod's CPU request, as resizes have changed it; 0 when unknown."""
    complaints: tuple[str, ...] = ()
    containers: dict[str, "ContainerEntry"] = field(default_factory=dict)
    """Those that have not stopped, by name."""
    refusals: dict[str, str] = field(default_factory=dict)
    """The last refusal of each container that has not been created since."""
    sandbox_ids: set[str] = field(default_factory=set)


@dataclass(eq=False, slots=True)
class ContainerEntry:
    container: Container
    pod: PodEntry
    quota: int
    """The CFS quota that the kubelet means it to have; 0 for none."""
    last_sent: Pinning
    """What the runtime reported or was last sent."""
    started: bool
    unconfirmed_since: float | None = None
    """Set until an event shows that its creation succeeded."""
    carried: Sequence[tuple[str, Pinning]] = ()
    """The updates in the reply to its creation, until that is confirmed. A failed creation may have lost them."""
    placement: Placement = UNPLACED
    resend: bool = False
    squeezed: bool = False
    """Its pod has been told that its cpuset is smaller than its limit."""

    @property
    def sandbox(self) -> Sandbox:
        return self.pod.sandbox

    @property
    def owner(self) -> Owner:
        return Owner(self.pod.sandbox.uid, self.container.name)

    @property
    def options(self) -> Options:
        return self.pod.options.of(self.container.name)

    @property
    def pool(self) -> Pool:
        return self.placement.pool

    @property
    def own_cpus(self) -> int:
        """The exclusive CPUs that it runs on, its claims' included."""
        fixed = self.placement.fixed
        return fixed.cpus if fixed and self.pool is not Pool.UNTOUCHED else 0

    @property
    def home_nodes(self) -> int:
        """The nodes that a shared container is confined to while they have room; 0 when it may run anywhere."""
        tenant = self.placement.tenant
        return tenant.home.nodes if tenant and self.pool is Pool.SHARED and len(tenant.home.chain) > 1 else 0

    @property
    def desired(self) -> Pinning:
        fixed, tenant = self.placement.fixed, self.placement.tenant
        if tenant is None:
            return fixed or Pinning()
        if fixed is None:
            return tenant.pool.pinning
        return fixed._replace(cpus=fixed.cpus | tenant.pool.pinning.cpus)

    @property
    def pending(self) -> bool:
        return any(wanted and wanted != sent for wanted, sent in zip(self.desired, self.last_sent, strict=True))

    @property
    def settled(self) -> bool:
        """Its cgroup should show what is wanted."""
        return self.started and not self.pending


class Roster:
    def __init__(self, plan: Plan) -> None:
        self.pods: dict[str, PodEntry] = {}
        self.containers: dict[str, ContainerEntry] = {}
        self.by_sandbox: dict[str, PodEntry] = {}
        self.stopped_ids: OrderedDict[str, None] = OrderedDict()
        """The latest ones. A short-lived container's stop can overtake its start, which must not revive it."""
        self.follow(plan)

    def follow(self, plan: Plan) -> None:
        """Reads every pod's rules again, as they depend on the configuration and the machine."""
        self._plan = plan
        self._node_ids = plan.machine.nodes_of(plan.machine.online)
        self._rules = RuleBook(self._node_ids)
        for pod in self.pods.values():
            self._read_rules(pod)

    def add_pod(self, sandbox: Sandbox) -> PodEntry:
        """A sandbox that is new for its pod becomes the current one."""
        if pod := self.by_sandbox.get(sandbox.id):
            return pod
        if pod := self.pods.get(sandbox.uid):
            pod.sandbox, pod.cpu_budget = sandbox, sandbox.cpu_request
            pod.options = read_annotations(sandbox.annotations)
        else:
            pod = self.pods[sandbox.uid] = PodEntry(sandbox, read_annotations(sandbox.annotations), sandbox.cpu_request)
        pod.sandbox_ids.add(sandbox.id)
        self.by_sandbox[sandbox.id] = pod
        self._read_rules(pod)
        return pod

    def remove_pod(self, pod: PodEntry) -> None:
        del self.pods[pod.sandbox.uid]
        self._rules.remove(pod.sandbox.uid)
        for sandbox_id in pod.sandbox_ids:
            del self.by_sandbox[sandbox_id]

    def add_container(self, entry: ContainerEntry) -> None:
        self.containers[entry.container.id] = entry.pod.containers[entry.container.name] = entry

    def remove_container(self, entry: ContainerEntry) -> None:
        del self.containers[entry.container.id]
        del entry.pod.containers[entry.container.name]

    def note_stopped(self, container_id: str) -> None:
        self.stopped_ids[container_id] = None
        if len(self.stopped_ids) > _STOPS_REMEMBERED:
            self.stopped_ids.popitem(last=False)

    def advice(self, uid: str, nodes_of: Callable[[PodEntry], int]) -> Advice | None:
        return self._rules.advise(uid, lambda other: nodes_of(self.pods[other]))

    def _read_rules(self, pod: PodEntry) -> None:
        sandbox = pod.sandbox
        configured = self._plan.config.rules
        rules, complaints = read_rules(
            sandbox.namespace, sandbox.labels, sandbox.annotations, configured, self._node_ids
        )
        self._rules.add(sandbox.namespace, sandbox.uid, rules)
        pod.complaints = tuple(dict.fromkeys((*pod.complaints, *pod.options.complaints, *complaints)))
