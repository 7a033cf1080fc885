"""Puts a placement into words."""

from dataclasses import replace

from numapin.manager.books import Books, squeeze
from numapin.manager.ports import EventKind
from numapin.manager.roster import ContainerEntry
from numapin.policy.eligibility import Pool
from numapin.policy.ledger import Decision
from numapin.topology.cpuset import format_cpulist

_OPENINGS = {EventKind.LATE: "started without its CPUs, and now has ", EventKind.MOVED: "moved to "}


def tell_placement(books: Books, entry: ContainerEntry, kind: EventKind = EventKind.PLACED) -> None:
    """An ordinary shared placement is no news."""
    unmet = entry.placement.decision.unmet
    if shortfall := squeeze(entry):
        entry.squeezed = True
        unmet += (shortfall,)
    if kind is EventKind.PLACED:
        if unmet:
            kind = EventKind.COMPROMISE
        elif not entry.own_cpus:
            return
    wanted = entry.desired
    message = f"{_OPENINGS.get(kind, '')}{entry.pool} CPUs {format_cpulist(wanted.cpus)}"
    if entry.pool is Pool.MIXED:
        message += f", of which {format_cpulist(entry.own_cpus)} its own"
    if wanted.mems:
        message += f", memory nodes {format_cpulist(wanted.mems)}"
    books.tell(kind, entry.pod, entry.container.name, "; ".join((message, *unmet)))


def decision_of(books: Books, entry: ContainerEntry) -> Decision:
    """A shared container's pool changes with the grants, so that part is worked out when it is asked for."""
    decision, tenant = entry.placement.decision, entry.placement.tenant
    if tenant is None or entry.pool is Pool.MIXED:
        return decision
    unmet = (*decision.unmet, *filter(None, [squeeze(entry)]))
    if entry.pool is Pool.RESERVED:
        return replace(decision, unmet=unmet)
    where = f"shares the CPUs of {tenant.pool.name}"
    if not tenant.pool.size:
        where = "runs on the reserved CPUs, since no shared CPU is left"
    elif tenant.pool is not tenant.home:
        where += f" while {tenant.home.name} has too few"
    return Decision(f"{decision.rule}; {where}", unmet, books.pools.passed_over(tenant))
