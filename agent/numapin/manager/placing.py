"""Places one container: decides, stores, and only then changes what it holds."""

from dataclasses import replace
from enum import Enum, auto

from numapin.errors import Refusal
from numapin.manager.asks import check_can_share, check_claims_arrived, claims_of, demand_of, pulls_on
from numapin.manager.books import Books
from numapin.manager.granting import Ask, check_memory_fits, donors_for, exceeds_pod, exclusive_grant, grant_for
from numapin.manager.roster import ContainerEntry, Placement
from numapin.manager.seating import Notes, Seating, pinning_for, tenant_beside, unpinned
from numapin.policy.claims import judge_claimed
from numapin.policy.eligibility import Eligibility, Pool, eligibility
from numapin.policy.exclusive import usable_cpus
from numapin.policy.ledger import ClaimGrant, ContainerGrant, Decision
from numapin.policy.steering import Steering
from numapin.policy.workloads import Resources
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


def eligible(books: Books, entry: ContainerEntry, resources: Resources) -> Eligibility:
    if entry.sandbox.uid == books.own_pod_uid:
        return Eligibility(Pool.RESERVED, "numapin's own pod")
    return eligibility(entry.sandbox, resources.cpu_request, entry.options, books.plan.config)


class _Placing:
    def __init__(self, books: Books, entry: ContainerEntry, occasion: Occasion) -> None:
        self.books = books
        self.entry = entry
        self.occasion = occasion
        self.may_refuse = occasion is not Occasion.REVIEW and not books.observing
        self.resources = demand_of(books, entry)
        self.old = books.ledger.containers.get(entry.owner)

    def placement(self) -> Placement:
        books, entry = self.books, self.entry
        if books.released:
            return unpinned(books, entry, "numapin has released this node")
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
        books, entry, old, resources = self.books, self.entry, self.old, self.resources
        if old and old.cpus and old.request == resources.cpu_request:
            return self._exclusive(Ask(entry, resources, old.decision.rule))
        pool, rule, unmet = eligible(books, entry, resources)
        if entry.container.claim_tokens and not claims:
            unmet += ("a claim variable names no claim that is prepared for this namespace, and is ignored",)
        if pool is Pool.EXCLUSIVE:
            return self._entitled(rule, unmet)
        if pool is Pool.UNTOUCHED:
            return self._without_grant(unpinned(books, entry, rule))
        if pool is Pool.RESERVED:
            return self._without_grant(Seating(books, entry, resources).reserved(rule, unmet))
        check_can_share(books, entry, rule)
        return self._without_grant(Seating(books, entry, resources).shared(rule, unmet))

    def _entitled(self, rule: str, unmet: Notes) -> Placement:
        books, entry, resources = self.books, self.entry, self.resources
        holds_cpus = bool(self.old and self.old.cpus)
        ask = Ask(entry, resources, rule, () if holds_cpus else donors_for(books, entry, resources.cpu_request // 1000))
        if not holds_cpus and (doubt := self._doubt_about_request(ask)):
            seating = Seating(books, entry, resources._replace(cpu_request=0))
            return self._without_grant(seating.shared(doubt, unmet)._replace(owed=True))
        try:
            return self._exclusive(ask, unmet)
        except Refusal as refusal:
            if not resources.cpu_request % 1000 or entry.options.opts_in:
                raise
            # Being mixed is numapin's idea, not the pod's, so it must not keep the container from starting.
            return self._without_grant(Seating(books, entry, resources).shared(rule, (*unmet, f"not mixed: {refusal}")))

    def _doubt_about_request(self, ask: Ask) -> str | None:
        """The request that the runtime shows may be the pod's, which earns nothing."""
        books = self.books
        if exceeds_pod(books, ask):
            return "its pod's request is granted to other containers"
        was_sharing = self.occasion is Occasion.REVIEW and self.entry.last_sent.cpus and not self.old
        if was_sharing and books.expects_pod_objects and books.pod_objects is None:
            return "it was not on CPUs of its own, and stays off them until its Pod object is known"
        return None

    def _record(self, new: ContainerGrant | None, *donors: ContainerGrant) -> None:
        books, old = self.books, self.old
        if new == old and not donors:
            return
        ledger = books.ledger.changed(remove=[old, *donors] if old else donors, add=[new] if new else [])
        before, after = (grant.cpus if grant else 0 for grant in (old, new))
        if after & ~before or (before and self.occasion is Occasion.RESIZE):
            books.promise(ledger)
        else:
            books.commit(ledger, promised=False)

    def _without_grant(self, placement: Placement) -> Placement:
        self._record(None)
        return placement

    def _exclusive(self, ask: Ask, unmet: Notes = ()) -> Placement:
        if not self.books.synchronized:
            raise Refusal("numapin has not heard from the container runtime yet")
        if self.old and self.occasion is Occasion.RESIZE:
            check_memory_fits(self.books, ask, self.old)
        grant = exclusive_grant(self.books, ask, self.old)
        if unmet := tuple(note for note in unmet if note not in grant.decision.unmet):
            grant = replace(grant, decision=replace(grant.decision, unmet=unmet + grant.decision.unmet))
        self._record(grant, *ask.donors)
        return self._on_grant(grant)

    def _on_grant(self, grant: ContainerGrant) -> Placement:
        books, entry = self.books, self.entry
        cpus = usable_cpus(books.plan.machine, grant.cpus, entry.options)
        if rest := grant.request % 1000:
            tenant = tenant_beside(books, entry, cpus, rest)
            return Placement(Pool.MIXED, grant.decision, pinning_for(books, entry, cpus, grant.mems), tenant)
        pool = Pool.ISOLATED if cpus & books.plan.isolated else Pool.EXCLUSIVE
        return Placement(pool, grant.decision, pinning_for(books, entry, cpus, grant.mems, alone=True))

    def _on_claims(self, claims: tuple[ClaimGrant, ...]) -> Placement:
        """Its request only keeps the scheduler's books, and earns no CPUs besides."""
        books, entry, old = self.books, self.entry, self.old
        cpus = usable_cpus(books.plan.machine, union(claim.usable for claim in claims), entry.options)
        rule = "runs on " + ", ".join(str(claim) for claim in claims)
        unmet = [note for claim in claims for note in claim.decision.unmet]
        if self.occasion is Occasion.CREATION:
            steering = Steering(pulls_on(books, entry, unmet, exclusive=True))
            unmet += judge_claimed(books.plan, union(claim.cpus for claim in claims), entry.options, steering)
        elif old and old.decision.rule == rule:
            unmet += old.decision.unmet
        passed_over = claims[0].decision.passed_over if len(claims) == 1 else {}
        decision = Decision(rule, tuple(dict.fromkeys(unmet)), passed_over)
        grant = grant_for(books, Ask(entry, self.resources, rule), old, (), decision, cpus)
        self._record(grant)
        pool = Pool.EXCLUSIVE if cpus & books.plan.ordinary else Pool.ISOLATED
        return Placement(pool, grant.decision, pinning_for(books, entry, cpus, grant.mems, alone=True), claims=claims)

    def _making_do(self, why: str) -> Placement:
        unmet = (f"{'would be refused' if self.books.observing else 'waiting'}: {why}",)
        if self.old and self.old.cpus:
            placement = self._on_grant(self.old)
            placement = placement._replace(decision=replace(placement.decision, unmet=unmet + placement.decision.unmet))
        else:
            seating = Seating(self.books, self.entry, self.resources)
            placement = seating.anywhere("what it asks for cannot be given now", unmet)
        return placement._replace(owed=True)
