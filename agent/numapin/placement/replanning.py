"""Whether a node can take a new configuration."""

from collections.abc import Iterable

from numapin.errors import InputError
from numapin.placement.model import ContainerRequest
from numapin.placement.node import NodeState
from numapin.placement.reallocate import reallocate
from numapin.policy.capacity import headroom
from numapin.policy.config import Config
from numapin.policy.ledger import Ledger
from numapin.policy.plan import Plan, check_config, make_plan
from numapin.quantity import format_millis


def replan(node: NodeState, config: Config, running: Iterable[ContainerRequest]) -> tuple[Plan, Ledger]:
    """Raises InputError for a configuration that does not suit the machine, or would take CPUs that are in use."""
    machine = node.plan.machine
    check_config(machine, config)
    # Grants that observe mode never applied evict nobody. They are made again under the new plan.
    tentative = [grant for grant in node.ledger.containers.values() if grant.tentative]
    ledger = node.ledger.changed(remove=tentative) if tentative else node.ledger
    plan = make_plan(machine, config, ledger.exclusive if config == config.reserving_as(node.plan.config) else 0)
    if evicted := ledger.exclusive & node.plan.usable & ~plan.usable:
        key = "reservedCPUs" if evicted & plan.reserved else "availableCPUs"
        raise InputError(f"{key} would take CPUs that are granted: {ledger.holders(evicted)}; remove those pods first")
    before, after = (each.shared(ledger.exclusive).bit_count() for each in (node.plan, plan))
    if after >= before:
        return plan, ledger
    # The new plan may also send other containers to the shared CPUs, which only a dry run shows.
    then = reallocate(node.after(plan).after(ledger), list(running)).node
    if headroom(plan, then.ledger.exclusive, requests := then.pools.requests) < 0:
        raise InputError(
            f"reservedCPUs and availableCPUs would leave {after} shared CPUs, "
            f"but shared containers request {format_millis(requests)}"
        )
    return plan, ledger
