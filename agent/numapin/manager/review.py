"""Brings all containers in line after a Synchronize, a new configuration or a changed machine.

The order keeps CPUs where they are: stored grants first, then cpusets that are already right, then the shared
containers, whose requests must stay covered, and last the containers that need CPUs of their own.
"""

from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum, auto

from numapin.manager.asks import claims_of, demand_of
from numapin.manager.books import Books
from numapin.manager.granting import Ask, grant_for
from numapin.manager.placing import Occasion, eligible, place
from numapin.manager.ports import EventKind
from numapin.manager.roster import ContainerEntry
from numapin.manager.telling import tell_placement
from numapin.policy.adoption import Candidate, adopt
from numapin.policy.claims import mend_claim
from numapin.policy.eligibility import Pool, is_listed
from numapin.policy.exclusive import compromises
from numapin.policy.ledger import ClaimGrant, Decision, Ledger
from numapin.topology.cpuset import union


class _Turn(IntEnum):
    AGENT = auto()
    GRANTED = auto()
    ON_RESERVED = auto()
    """Before others that may want those CPUs, so that a restart does not swap the two."""
    SHARING = auto()
    GROWING = auto()
    UNGRANTED = auto()


def review(books: Books, newcomers: bool = False) -> None:
    """With `newcomers`, the containers come fresh from the runtime, and those it started alone are reported as late."""
    entries = list(books.roster.containers.values())
    if not (books.ledger.has_pinned or books.observing or books.released):
        books.commit(Ledger(has_pinned=True).changed(add=books.ledger), promised=False)
    _give_up_lost_cpus(books)
    adopt_cpusets(books, entries)
    _keep_memory_nodes(books, entries)
    for entry in sorted(entries, key=lambda each: _turn(books, each)):
        held = books.ledger.containers.get(entry.owner)
        before = entry.own_cpus if not newcomers else entry.last_sent.cpus
        place(books, entry, Occasion.REVIEW)
        if entry.sandbox.uid == books.own_pod_uid:
            continue  # it always starts before there is an agent, which is no news
        if newcomers and entry.desired.cpus and (not entry.last_sent.cpus or (entry.own_cpus and not held)):
            tell_placement(books, entry, EventKind.LATE)
        elif not newcomers and entry.own_cpus != before:
            tell_placement(books, entry, EventKind.MOVED)
    books.updates.suspect(books.roster.containers)


def review_some(books: Books, entries: Sequence[ContainerEntry]) -> None:
    for entry in entries:
        before = entry.own_cpus
        place(books, entry, Occasion.REVIEW)
        books.updates.suspect([entry.container.id])
        if entry.own_cpus & ~before:
            tell_placement(books, entry, EventKind.LATE)
        elif entry.own_cpus != before:
            tell_placement(books, entry, EventKind.MOVED)


def adopt_cpusets(books: Books, entries: Sequence[ContainerEntry]) -> None:
    if books.released:
        return
    strangers = [entry for entry in entries if entry.last_sent.cpus and entry.owner not in books.ledger.containers]
    candidates = {entry.container.id: candidate for entry in strangers if (candidate := _candidate(books, entry))}
    others = {entry.last_sent.cpus for name, entry in books.roster.containers.items() if name not in candidates}
    adopted = adopt(books.plan, books.ledger.exclusive, candidates, others)
    for entry in strangers:
        cpus = adopted.get(entry.container.id, 0)
        claimed = union(claim.usable for claim in claims_of(books, entry))
        if cpus or not entry.last_sent.cpus & ~claimed:
            _adopt(books, entry, cpus)


def _adopt(books: Books, entry: ContainerEntry, cpus: int) -> None:
    machine, resources = books.plan.machine, demand_of(books, entry)
    rule = f"{eligible(books, entry, resources).rule}; adopted on the CPUs it was running on"
    decision = Decision(rule, tuple(compromises(machine, cpus, entry.options, spread=bool(entry.options.spread))))
    grant = grant_for(
        books, Ask(entry, resources, rule), None, (cpus,) if cpus else (), decision, cpus or entry.last_sent.cpus
    )
    grant = replace(grant, mems=grant.mems | entry.last_sent.mems & machine.memory_nodes)
    # Not a promise: the container has these CPUs whether or not the store takes them, and would be adopted again.
    books.commit(books.ledger.changed(add=[grant]), promised=False)


def _keep_memory_nodes(books: Books, entries: Sequence[ContainerEntry]) -> None:
    """The store may have missed a widening, and the container's pages may be there already."""
    for entry in entries:
        grant = books.ledger.containers.get(entry.owner)
        more = entry.last_sent.mems & books.plan.machine.memory_nodes & ~grant.mems if grant else 0
        if grant and more and entry.last_sent.cpus and (entry.last_sent.cpus & grant.cpus or not grant.cpus):
            widened = replace(grant, mems=grant.mems | more)
            books.commit(books.ledger.changed(remove=[grant], add=[widened]), promised=False)


def _candidate(books: Books, entry: ContainerEntry) -> Candidate | None:
    resources = demand_of(books, entry)
    if eligible(books, entry, resources).pool is not Pool.EXCLUSIVE or claims_of(books, entry):
        return None
    return Candidate(
        cpuset=entry.last_sent.cpus,
        size=resources.cpu_request // 1000,
        announced=entry.container.announced_cpus,
        mixed=bool(resources.cpu_request % 1000),
        one_thread_per_core=entry.options.one_thread_per_core,
        may_use_isolated=is_listed(entry.sandbox.namespace, books.plan.config.isolated_namespaces),
    )


def _turn(books: Books, entry: ContainerEntry) -> _Turn:
    if entry.sandbox.uid == books.own_pod_uid:
        return _Turn.AGENT
    grant, resources = books.ledger.containers.get(entry.owner), demand_of(books, entry)
    if grant and grant.cpus.bit_count() >= resources.cpu_request // 1000:
        return _Turn.GRANTED
    if eligible(books, entry, resources).pool is Pool.EXCLUSIVE:
        return _Turn.GROWING if grant else _Turn.UNGRANTED
    return _Turn.ON_RESERVED if entry.last_sent.cpus == books.plan.reserved else _Turn.SHARING


def _give_up_lost_cpus(books: Books) -> None:
    """A container's grant keeps the rest of its CPUs, and grows back when the container is placed."""
    plan = books.plan
    usable = plan.ordinary | plan.isolated
    for grant in list(books.ledger):
        if isinstance(grant, ClaimGrant):
            if grant.cpus & ~usable:
                mended = mend_claim(plan, books.ledger, grant, books.pools.requests)
                books.commit(books.ledger.changed(remove=[grant], add=[mended]), promised=False)
        elif grant.cpus & ~usable or grant.mems & ~plan.machine.memory_nodes:
            portions = tuple(portion & usable for portion in grant.portions if portion & usable)
            mems = grant.mems & plan.machine.memory_nodes or plan.machine.memory_nodes
            trimmed = replace(grant, portions=portions, mems=mems, bookings=())
            books.commit(books.ledger.changed(remove=[grant], add=[trimmed]), promised=False)
