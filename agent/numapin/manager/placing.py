"""Places one container: decides, stores, and only then changes what it holds."""

from dataclasses import replace
from enum import Enum, auto

from numapin.errors import Refusal
from numapin.manager.asks import check_claims_arrived, claims_of, demand_of, pulls_on
from numapin.manager.books import Books
from numapin.manager.granting import Ask, donors_for, exceeds_pod, exclusive_grant, grant_for
from numapin.manager.roster import ContainerEntry, Placement
from numapin.policy.eligibility import Eligibility, Pool, eligibility
from numapin.policy.exclusive import usable_cpus
from numapin.policy.guarantees import Level
from numapin.policy.ledger import Booking, ClaimGrant, ContainerGrant, Decision
from numapin.policy.memory import share_memory
from numapin.policy.shared import SharedPool, Tenant
from numapin.policy.steering import EVERY_NODE, UNSTEERED, Steering, Towards
from numapin.policy.workloads import NO_QUOTA, Demand, Pinning, Qos
from numapin.quantity import format_millis
from numapin.text import printable
from numapin.topology.cpuset import union


class Occasion(Enum):
    CREATION = auto()
    RESIZE = auto()
    REVIEW = auto()
    """The container is running already, so it cannot be refused: it gets the next best thing."""


def place(books: Books, entry: ContainerEntry, occasion: Occasion) -> None:
    """Raises Refusal, having changed nothing."""
    books.vacate(entry)
    try:
        entry.placement = _Placing(books, entry, occasion).placement()
    finally:
        books.occupy(entry, entry.placement)


def eligible(books: Books, entry: ContainerEntry, demand: Demand) -> Eligibility:
    if entry.sandbox.uid == books.own_pod_uid:
        return Eligibility(Pool.RESERVED, "numapin's own pod")
    return eligibility(entry.sandbox, demand.cpu_request, entry.options, books.plan.config)


def record(books: Books, old: ContainerGrant | None, new: ContainerGrant | None, *donors: ContainerGrant) -> None:
    if new == old and not donors:
        return
    ledger = books.ledger.changed(remove=[old, *donors] if old else donors, add=[new] if new else [])
    if new and new.cpus & ~(old.cpus if old else 0):
        books.promise(ledger)
    else:
        books.commit(ledger, promised=False)


class _Placing:
    def __init__(self, books: Books, entry: ContainerEntry, occasion: Occasion) -> None:
        self.books = books
        self.entry = entry
        self.occasion = occasion
        self.may_refuse = occasion is not Occasion.REVIEW and not books.observing
        self.demand = demand_of(books, entry)
        self.old = books.ledger.containers.get(entry.owner)

    def placement(self) -> Placement:
        books, entry = self.books, self.entry
        if books.released:
            return self._unpinned("numapin has released this node")
        claims = claims_of(books, entry)
        try:
            if books.ledger.claims:
                check_claims_arrived(books, entry, claims)
            if any(claim.cpus for claim in claims):
                return self._on_claims(claims)
            return self._by_request(claims)
        except Refusal as refusal:
            if self.may_refuse:
                raise
            return self._making_do(str(refusal))

    def _by_request(self, claims: tuple[ClaimGrant, ...]) -> Placement:
        entry, old = self.entry, self.old
        if old and old.cpus and old.request == entry.container.demand.cpu_request:
            return self._exclusive(Ask(entry, self.demand._replace(cpu_request=old.request), old.decision.rule))
        pool, rule, unmet = eligible(self.books, entry, self.demand)
        if entry.container.claim_tokens and not claims:
            unmet += ("a claim variable names no claim that is prepared for this namespace, and is ignored",)
        if pool is Pool.EXCLUSIVE:
            count = self.demand.cpu_request // 1000
            donors = donors_for(self.books, entry, count) if self.occasion is Occasion.CREATION and not old else ()
            ask = Ask(entry, self.demand, rule, donors)
            if (old and old.cpus) or not exceeds_pod(self.books, ask):
                return self._exclusive(ask, unmet)
            self.demand = self.demand._replace(cpu_request=0)
            placement = self._shared("its pod's request is granted to other containers", unmet)._replace(owed=True)
        elif pool is Pool.UNTOUCHED:
            placement = self._unpinned(rule)
        elif pool is Pool.RESERVED:
            placement = self._reserved(rule, unmet)
        else:
            self._check_can_share(rule)
            placement = self._shared(rule, unmet)
        record(self.books, old, None)
        return placement

    def _exclusive(self, ask: Ask, unmet: tuple[str, ...] = ()) -> Placement:
        if not self.books.synchronized:
            raise Refusal("numapin has not heard from the container runtime yet")
        grant = exclusive_grant(self.books, ask, self.old)
        if unmet := tuple(note for note in unmet if note not in grant.decision.unmet):
            grant = replace(grant, decision=replace(grant.decision, unmet=unmet + grant.decision.unmet))
        record(self.books, self.old, grant, *ask.donors)
        return self._on_grant(grant)

    def _on_grant(self, grant: ContainerGrant) -> Placement:
        books, plan = self.books, self.books.plan
        cpus = usable_cpus(plan.machine, grant.cpus, self.entry.options)
        if rest := grant.request % 1000:
            tenant = Tenant(self.entry.container.id, rest, rest, 0)
            tenant.at_home_in(books.pools.choose(tenant, was_on=cpus) or books.pools.machine)
            return Placement(Pool.MIXED, grant.decision, self._pinning(cpus, grant.mems), tenant)
        pool = Pool.ISOLATED if cpus & plan.isolated else Pool.EXCLUSIVE
        return Placement(pool, grant.decision, self._pinning(cpus, grant.mems, alone=True))

    def _on_claims(self, claims: tuple[ClaimGrant, ...]) -> Placement:
        """Its request only keeps the scheduler's books, and earns no CPUs besides."""
        books, cpus = self.books, union(claim.usable for claim in claims)
        rule = "runs on " + ", ".join(str(claim) for claim in claims)
        unmet = tuple(note for claim in claims for note in claim.decision.unmet)
        decision = Decision(rule, unmet, claims[0].decision.passed_over if len(claims) == 1 else {})
        grant = grant_for(books, Ask(self.entry, self.demand, rule), self.old, (), decision, cpus)
        record(books, self.old, grant)
        pool = Pool.EXCLUSIVE if cpus & books.plan.ordinary else Pool.ISOLATED
        return Placement(pool, grant.decision, self._pinning(cpus, grant.mems, alone=True), claims=claims)

    def _making_do(self, why: str) -> Placement:
        unmet = (f"{'would be refused' if self.books.observing else 'waiting'}: {why}",)
        if self.old and self.old.cpus:
            placement = self._on_grant(self.old)
            decision = replace(placement.decision, unmet=unmet + placement.decision.unmet)
            return placement._replace(decision=decision, owed=True)
        return self._seated(Pool.SHARED, "what it asks for cannot be given now", unmet, self._tenant())._replace(
            owed=True
        )

    def _check_can_share(self, rule: str) -> None:
        """A pod-wide requirement spares the small containers beside one that can meet it."""
        entry, options = self.entry, self.entry.options
        if not options.requires_exclusive or options.shared:
            return
        pod = self.books.pod_object(entry.pod)
        beside_a_claim = pod is not None and any(spec.claims for spec in pod.containers.values())
        beside_a_grant = entry.sandbox.qos is Qos.GUARANTEED and entry.pod.cpu_budget != self.demand.cpu_request
        if options.named_requirement or not (beside_a_claim or beside_a_grant):
            raise Refusal(
                f"its annotations require exclusive CPUs, which it does not qualify for ({rule}); "
                "give every container equal requests and limits, and this one a whole number of CPUs"
            )

    def _reserved(self, rule: str, unmet: tuple[str, ...]) -> Placement:
        reserved, tenant = self.books.pools.reserved, self._tenant()
        wanted = reserved.requested + tenant.request
        if wanted <= reserved.size or not tenant.request or self.entry.sandbox.uid == self.books.own_pod_uid:
            return self._seated(Pool.RESERVED, rule, unmet, tenant, reserved)
        overflow = (
            f"runs on shared CPUs: with it, containers request {format_millis(wanted)} of the reserved CPUs, "
            f"{format_millis(wanted - reserved.size)} more than there are; add CPUs to reservedCPUs"
        )
        return self._shared(rule, (*unmet, overflow))

    def _shared(self, rule: str, unmet: tuple[str, ...]) -> Placement:
        books, tenant, notes = self.books, self._tenant(), list(unmet)
        pulls = pulls_on(books, self.entry, notes, exclusive=False)
        if one_node := self.entry.options.single_numa_node is Level.REQUIRE:
            pulls.append(Towards.only(books.plan.machine, EVERY_NODE, False, ""))
        one_node |= self.entry.options.same_node is Level.REQUIRE
        tenant.steering = Steering(pulls) if pulls else UNSTEERED
        pool = books.pools.choose(tenant, self._was_on())
        if pool is None or (one_node and pool.nodes.bit_count() > 1):
            why = tenant.steering.requirements(books.plan.machine) or "one NUMA node is required"
            raise Refusal(f"no NUMA node that it may use has the shared CPUs for it: {why}")
        return self._seated(Pool.SHARED, rule, (*notes, *tenant.steering.unmet(pool.nodes)), tenant, pool)

    def _seated(
        self, kind: Pool, rule: str, unmet: tuple[str, ...], tenant: Tenant, pool: SharedPool | None = None
    ) -> Placement:
        books, entry, options = self.books, self.entry, self.entry.options
        tenant.at_home_in(pool or books.pools.machine)
        mems = books.plan.machine.memory_nodes
        bookings: tuple[Booking, ...] = ()
        is_local = (options.memory or books.plan.config.shared_memory) == "local" and len(tenant.home.chain) > 1
        if is_local or options.memory_types or options.memory_nodes:
            room = books.room()
            mems, bookings, notes = share_memory(room, self.demand, options, tenant.home.nodes, keep=entry.sent.mems)
            unmet += notes
            if entry.sandbox.qos is not Qos.GUARANTEED and books.plan.config.shared_memory != "local":
                bookings = ()  # a limit costs a pod nothing, so it must not keep others from a node
        fixed = self._pinning(0, mems)
        is_usual = fixed == (0, books.plan.machine.memory_nodes, 0)
        return Placement(kind, Decision(printable(rule), unmet), None if is_usual else fixed, tenant, (), bookings)

    def _unpinned(self, rule: str) -> Placement:
        """Undoes what was set: an empty cpuset would mean "no change"."""
        machine, was_pinned = self.books.plan.machine, self.entry.placement.fixed != Pinning()
        if not was_pinned:
            return Placement(Pool.UNTOUCHED, Decision(rule), Pinning())
        return Placement(Pool.UNTOUCHED, Decision(rule), self._pinning(machine.online, machine.memory_nodes))

    def _tenant(self) -> Tenant:
        demand = self.demand
        return Tenant(self.entry.container.id, demand.cpu_request, demand.cpu_limit, demand.memory_limit)

    def _was_on(self) -> int:
        tenant = self.entry.placement.tenant
        return tenant.home.span if tenant else self.entry.sent.cpus

    def _pinning(self, cpus: int, mems: int, *, alone: bool = False) -> Pinning:
        entry, options = self.entry, self.entry.options
        lifts = self.books.plan.config.lift_quota if options.lift_quota is None else options.lift_quota
        if alone and lifts:
            quota = NO_QUOTA if entry.quota else 0
        else:
            was_set = entry.sent.quota == NO_QUOTA or entry.wanted.quota
            quota = entry.quota if was_set else 0
        return Pinning(cpus, 0 if options.memory == "untouched" else mems, quota)
