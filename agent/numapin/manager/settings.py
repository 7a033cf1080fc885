"""Changes to the ground that the grants stand on: the configuration, the machine, and the release of the node."""

from numapin.errors import InputError
from numapin.manager.books import Books
from numapin.manager.review import review
from numapin.policy.config import Config
from numapin.policy.ledger import Ledger
from numapin.policy.plan import Plan, check_config, make_plan
from numapin.quantity import format_millis
from numapin.topology.machine import Machine


def reconfigure(books: Books, config: Config) -> None:
    machine = books.plan.machine
    check_config(machine, config)
    # What observe mode only imagined evicts nobody, and is imagined again or made real by the review.
    imagined = [grant for grant in books.ledger.containers.values() if grant.tentative]
    ledger = books.ledger.changed(remove=imagined)
    plan = make_plan(machine, config, ledger.exclusive if config == config.reserving_as(books.plan.config) else 0)
    _check_grants_fit(books, ledger, plan)
    books.store.save_config(config)
    books.end_grants(imagined)
    _follow(books, plan)


def change_machine(books: Books, machine: Machine) -> None:
    _follow(books, make_plan(machine, books.plan.config, books.ledger.exclusive))


def release(books: Books) -> None:
    books.store.save_config(None)  # a later install, perhaps to observe, must not start out with it
    undoing = books.undoing or books.ledger.has_pinned
    books.commit(Ledger(), promised=True)
    books.released, books.undoing = True, undoing
    review(books)


def _follow(books: Books, plan: Plan) -> None:
    books.follow(plan)
    if books.synchronized:
        review(books)


def _check_grants_fit(books: Books, ledger: Ledger, plan: Plan) -> None:
    was_usable = books.plan.ordinary | books.plan.isolated
    if evicted := ledger.exclusive & was_usable & ~(plan.ordinary | plan.isolated):
        key = "reservedCPUs" if evicted & plan.reserved else "availableCPUs"
        raise InputError(f"{key} would take CPUs that are granted: {ledger.holders(evicted)}; remove those pods first")
    before, after = ((each.ordinary & ~ledger.exclusive).bit_count() for each in (books.plan, plan))
    if after < before and after * 1000 < books.pools.requests:
        raise InputError(
            f"reservedCPUs and availableCPUs would leave {after} shared CPUs, "
            f"but shared containers request {format_millis(books.pools.requests)}"
        )
