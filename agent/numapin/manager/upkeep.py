"""Repairs that no event asks for."""

from dataclasses import replace

from numapin.manager.books import Books
from numapin.manager.ports import EventKind
from numapin.manager.review import review_some
from numapin.manager.roster import ContainerEntry
from numapin.policy.memory import widened
from numapin.policy.workloads import NO_QUOTA, Pinning
from numapin.topology.cpuset import format_cpulist

CREATION_TIMEOUT = 600
"""Seconds. CRI-O sends no event after a failed creation."""


def catch_up(books: Books, now: float) -> bool:
    """True if anything may have changed."""
    if books.store_lags:
        books.store_all()
    abandoned = [
        entry
        for entry in books.roster.containers.values()
        if entry.unconfirmed_since is not None and now - entry.unconfirmed_since > CREATION_TIMEOUT
    ]
    for entry in abandoned:
        books.retire(entry)
    owed = list(books.owed.values())
    review_some(books, owed)
    return bool(abandoned or owed)


def relieve_memory(books: Books, pressed: int) -> bool:
    """Others may use a container's memory nodes too. When they fill them all, it needs one more to stay alive."""
    relieved = False
    for entry in books.roster.containers.values():
        fixed = entry.placement.fixed
        if fixed is None or not fixed.mems or fixed.mems & ~pressed:
            continue
        mems = widened(books.plan.machine, fixed.mems, pressed)
        if mems == fixed.mems:
            continue
        if grant := books.ledger.containers.get(entry.owner):
            books.commit(books.ledger.changed(remove=[grant], add=[replace(grant, mems=mems)]), promised=False)
        entry.placement = entry.placement._replace(fixed=fixed._replace(mems=mems))
        books.updates.suspect([entry.container.id])
        message = f"memory widened to nodes {format_cpulist(mems)}: {format_cpulist(fixed.mems)} ran short of memory"
        books.tell(EventKind.COMPROMISE, entry.pod, entry.container.name, message)
        relieved = True
    return relieved


def undo_drift(books: Books, entry: ContainerEntry, actual: Pinning) -> None:
    if books.observing:
        entry.last_sent = actual
        return
    wanted = entry.desired
    changes = [
        f"{what} {format_cpulist(found)} instead of {format_cpulist(meant)}"
        for what, found, meant in (("CPUs", actual.cpus, wanted.cpus), ("memory nodes", actual.mems, wanted.mems))
        if found and meant and found != meant
    ]
    if wanted.quota == NO_QUOTA and actual.quota > 0:
        changes.append("a CFS quota")
    if changes:
        books.updates.forget(entry)
        message = f"someone else gave it {' and '.join(changes)}; putting that back"
        books.tell(EventKind.DRIFT, entry.pod, entry.container.name, message)
