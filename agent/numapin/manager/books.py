"""The manager's state, and the few steps that keep its parts in agreement."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from numapin.errors import Refusal, StoreError
from numapin.manager.ports import Event, EventKind, Store
from numapin.manager.roster import ContainerEntry, Placement, PodEntry, Roster
from numapin.manager.updates import Updates
from numapin.policy.affinity import Advice
from numapin.policy.ledger import ContainerGrant, Ledger
from numapin.policy.memory import Room
from numapin.policy.plan import Plan
from numapin.policy.shared import SharedPool, SharedPools
from numapin.policy.workloads import Pod
from numapin.quantity import format_millis
from numapin.text import counted
from numapin.topology.cpuset import union

log = logging.getLogger(__name__)

Locate = Callable[[str], int | None]
"""The NUMA nodes of an interface or PCI address: 0 when it has none, None when there is no such device."""


class Books:
    def __init__(
        self,
        plan: Plan,
        ledger: Ledger,
        store: Store,
        notify: Callable[[Event], None],
        own_pod_uid: str,
        locate: Locate,
    ) -> None:
        self.ledger = ledger
        self.store = store
        self.store_lags = False
        """A write has failed. The store only ever lags by what can be found out again."""
        self.notify = notify
        self.own_pod_uid = own_pod_uid
        self.locate = locate
        self.expects_pod_objects = False
        self.synchronized = False
        self.released = False
        self.undoing = False
        """It is released, and had pinned containers."""
        self.pod_objects: Mapping[str, Pod] | None = None
        self.device_nodes: Mapping[tuple[str, str, str], int] = {}
        self.measured: Mapping[int, tuple[float, int]] = {}
        self.start_over(plan)

    @property
    def observing(self) -> bool:
        return self.plan.config.mode == "observe" and not self.undoing

    def start_over(self, plan: Plan) -> None:
        """Forgets all pods and containers, but no grant."""
        self.roster = Roster(plan)
        self.updates = Updates()
        self.owed: dict[str, ContainerEntry] = {}
        self._confined: Counter[tuple[int, int]] = Counter()
        self.follow(plan)

    def follow(self, plan: Plan) -> None:
        """The pools start empty: every container must be placed again."""
        self.plan = plan
        self.pools = SharedPools(plan)
        self.pools.measured = self.measured
        self.pools.resize(self.ledger.exclusive)
        self.roster.follow(plan)

    def commit(self, ledger: Ledger, *, promised: bool) -> None:
        """What is `promised` is refused unless it can be stored. The rest is stored as soon as that is possible."""
        try:
            self.store.save(ledger)
            self.store_lags = False
        except StoreError as error:
            self._note_failure(error)
            if promised:
                raise
        self.ledger = ledger
        changed, moved = self.pools.resize(ledger.exclusive)
        self.updates.suspect(tenant.id for tenant in moved)
        for tenant in moved:
            if not tenant.accepts(tenant.pool):
                entry = self.roster.containers[tenant.id]
                message = "has left the NUMA nodes that it requires, since grants took all their shared CPUs"
                self.tell(EventKind.COMPROMISE, entry.pod, entry.container.name, message)
        for pool in changed:
            self.updates.suspect(pool.tenants)
            self._tell_the_squeezed(pool)

    def store_all(self) -> None:
        try:
            self.store.save_config(None if self.released else self.plan.config)
        except StoreError as error:
            self._note_failure(error)
        else:
            self.commit(self.ledger, promised=False)

    def promise(self, ledger: Ledger) -> None:
        try:
            self.commit(ledger, promised=True)
        except StoreError as error:
            raise Refusal(f"the grant cannot be stored: {error}") from error

    def end_grants(self, grants: Iterable[ContainerGrant]) -> bool:
        if ended := list(grants):
            self.commit(self.ledger.changed(remove=ended), promised=False)
        return bool(ended)

    def occupy(self, entry: ContainerEntry, placement: Placement) -> None:
        entry.placement = placement
        if placement.tenant:
            self.pools.join(placement.tenant)
        for node, page_size, amount in placement.bookings:
            self._confined[node, page_size] += amount
        if placement.owed:
            self.owed[entry.container.id] = entry

    def vacate(self, entry: ContainerEntry) -> None:
        placement = entry.placement
        if placement.tenant:
            self.pools.leave(placement.tenant)
        for node, page_size, amount in placement.bookings:
            self._confined[node, page_size] -= amount
        self.owed.pop(entry.container.id, None)

    def retire(self, entry: ContainerEntry) -> None:
        """Its grant stays, for when the container restarts."""
        self.vacate(entry)
        self.updates.drop(entry.container.id)
        self.roster.remove_container(entry)
        self.updates.settle(self.roster.containers, entry.carried, applied=False)

    def room(self) -> Room:
        booked = self._confined + Counter(self.ledger.booked) if self._confined else self.ledger.booked
        return Room(self.plan.machine, booked, {node: used for node, (_, used) in self.measured.items()})

    def pod_object(self, pod: PodEntry) -> Pod | None:
        return self.pod_objects.get(pod.sandbox.uid) if self.pod_objects else None

    def grants_of(self, pod: PodEntry) -> list[ContainerGrant]:
        uid = pod.sandbox.uid
        return [grant for owner, grant in self.ledger.containers.items() if owner.pod_uid == uid]

    def nodes_of(self, pod: PodEntry, besides: str = "") -> int:
        """Where the pod is at home, leaving out the container named `besides`."""
        placed = [entry for name, entry in pod.containers.items() if name != besides]
        granted = union(grant.cpus for grant in self.grants_of(pod) if grant.owner.container != besides)
        own = granted | union(entry.own_cpus for entry in placed)
        return self.plan.machine.nodes_of(own) | union(entry.home_nodes for entry in placed)

    def advice(self, pod_uid: str) -> Advice | None:
        return self.roster.advice(pod_uid, self.nodes_of)

    def tell(self, kind: EventKind, pod: PodEntry, container: str, message: str) -> None:
        if kind is EventKind.MISTYPED or not (self.observing or self.released):
            sandbox = pod.sandbox
            self.notify(Event(kind, message, sandbox.namespace, sandbox.name, sandbox.uid, container))

    def _note_failure(self, error: StoreError) -> None:
        if not self.store_lags:
            log.error("no CPUs can be granted until the store can be written", extra={"cause": str(error)})
        self.store_lags = True

    def _tell_the_squeezed(self, pool: SharedPool) -> None:
        if max(pool.limits, default=0) <= pool.size:
            return
        for tenant in pool.tenants.values():
            entry = self.roster.containers[tenant.id]
            if not entry.squeezed and (shortfall := squeeze(entry)):
                entry.squeezed = True
                self.tell(EventKind.COMPROMISE, entry.pod, entry.container.name, shortfall)


def squeeze(entry: ContainerEntry) -> str | None:
    """No throttling counter shows a cpuset that is smaller than the limit, so it has to be said."""
    tenant = entry.placement.tenant
    if tenant is None or tenant.limit <= (count := tenant.pool.pinning.cpus.bit_count()) * 1000:
        return None
    return f"its limit of {format_millis(tenant.limit)} is more than the {counted(count, 'CPU')} it runs on"
