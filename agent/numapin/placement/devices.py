"""The DRA devices that stand for a node's CPUs. A name means the same CPUs for as long as the plan lasts."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from numapin.config.keys import Config
from numapin.config.plan import Plan
from numapin.model.ledger import Ledger
from numapin.model.workloads import Level
from numapin.topology.cpuset import lowest, members

DRIVER = "cpu.numapin.dev"
COMPATIBLE_DRIVER = "dra.cpu"  # dra-driver-cpu's name, for the claims written for it
ANY_DRIVER = "any-cpu.numapin.dev"
"""Each of its devices is one CPU, which numapin picks. An extended resource can only count devices."""
DRIVERS = (DRIVER, COMPATIBLE_DRIVER, ANY_DRIVER)
EXTENDED_RESOURCE = "numapin.dev/cpus"
NO_NODE = -1
_COMPATIBLE_PREFIX = "cpudev"
_ANY_PREFIX = "any-"
_DIVISIBLE_PREFIXES = ("numa-", "cpudevnuma", "cpudevsocket", "cpudevmachine")  # the last two are dra-driver-cpu's
_SHAPES = {"auto": None, "cores": False, "individual": False, "numa": True, "grouped": True}


class Device(NamedTuple):
    name: str
    node: int
    cpus: int
    isolated: bool
    divisible: bool
    """Claims take amounts of it, and numapin picks the CPUs. Otherwise one claim takes it whole."""


def drivers(config: Config) -> tuple[str, ...]:
    served = {
        DRIVER: True,
        COMPATIBLE_DRIVER: config.dra.dra_cpu_compatibility,
        ANY_DRIVER: config.dra.extended_resource,
    }
    return tuple(driver for driver in DRIVERS if served[driver])


def driver_of(device_name: str) -> str:
    if device_name.startswith(_ANY_PREFIX):
        return ANY_DRIVER
    return COMPATIBLE_DRIVER if is_compatible(device_name) else DRIVER


def held_devices(ledger: Ledger, driver: str) -> list[str]:
    return [name for claim in ledger.claims.values() for name in claim.devices if driver_of(name) == driver]


def configured_shape(config: Config, driver: str) -> bool | None:
    """Whether the driver's devices are to be divisible; None for `auto`."""
    if driver == ANY_DRIVER:
        return False
    return _SHAPES[config.dra.device_shape if driver == DRIVER else config.dra.dra_cpu_mode]


def divisible_among(device_names: Iterable[str]) -> bool | None:
    """None unless they are of one shape."""
    shapes = {name.startswith(_DIVISIBLE_PREFIXES) for name in device_names}
    return shapes.pop() if len(shapes) == 1 else None


def is_compatible(device_name: str) -> bool:
    return device_name.startswith(_COMPATIBLE_PREFIX)


def devices(plan: Plan, driver: str, *, divisible: bool) -> Iterator[Device]:
    """Divisible devices need the cluster's consumable capacity."""
    if driver == COMPATIBLE_DRIVER:
        return _compatible_devices(plan, divisible)
    if driver == ANY_DRIVER:
        numbers = range(plan.ordinary.bit_count())
        return (Device(f"{_ANY_PREFIX}{number}", NO_NODE, plan.ordinary, False, False) for number in numbers)
    return _own_devices(plan, divisible)


def devices_by_name(plan: Plan, driver: str) -> dict[str, Device]:
    """Of both kinds, as a claim may have been allocated before the cluster changed."""
    return {device.name: device for kind in (True, False) for device in devices(plan, driver, divisible=kind)}


def claim_step(plan: Plan, device: Device) -> int:
    """The CPUs that a claim is rounded up to: a core where the node requires whole ones and all are of one size."""
    sizes = {core.bit_count() for core in plan.machine.cores if core & device.cpus == core}
    return sizes.pop() if plan.config.whole_cores is Level.REQUIRE and len(sizes) == 1 else 1


def free_twin(plan: Plan, core: Device, unavailable: int) -> Device | None:
    """A core with the same attributes, which no claim can tell from this one."""
    machine = plan.machine
    alike = machine.node[core.node].cpus & ~unavailable
    for groups in (machine.packages, machine.caches, machine.kinds):
        alike &= next(cpus for cpus in groups if cpus & core.cpus)
    size = core.cpus.bit_count()
    twins = (each for each in _own_devices(plan, divisible=False) if each.isolated == core.isolated)
    return next((each for each in twins if (each.cpus & alike).bit_count() == each.cpus.bit_count() == size), None)


def _own_devices(plan: Plan, divisible: bool) -> Iterator[Device]:
    for node in plan.machine.cpu_nodes:
        for pool, isolated, suffix in ((plan.ordinary, False, ""), (plan.isolated, True, "-isolated")):
            cpus = node.cpus & pool
            if not divisible:
                for core in (core for core in plan.machine.cores if core & cpus == core):
                    yield Device(f"core-{lowest(core)}{suffix}", node.id, core, isolated, divisible)
            elif cpus:
                yield Device(f"numa-{node.id}{suffix}", node.id, cpus, isolated, divisible)


def _compatible_devices(plan: Plan, divisible: bool) -> Iterator[Device]:
    for node in plan.machine.cpu_nodes:
        cpus = node.cpus & plan.ordinary
        if not divisible:
            # The scheduler takes devices in order, so siblings are listed together.
            for cpu in sorted(members(cpus), key=plan.machine.core_of.__getitem__):
                yield Device(f"{_COMPATIBLE_PREFIX}{cpu:03}", node.id, 1 << cpu, False, divisible)
        elif cpus:
            yield Device(f"{_COMPATIBLE_PREFIX}numa{node.id:03}", node.id, cpus, False, divisible)
