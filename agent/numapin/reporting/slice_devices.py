"""Devices as a ResourceSlice lists them."""

from collections.abc import Sequence

from numapin.config.plan import Plan
from numapin.kube.client import Json
from numapin.manager.ports import Snapshot
from numapin.model.workloads import CoreKind
from numapin.placement.capacity import booked_on_devices, device_capacities
from numapin.placement.devices import ANY_DRIVER, COMPATIBLE_DRIVER, NO_NODE, Device, claim_step, devices
from numapin.topology.cpuset import lowest
from numapin.topology.machine import Machine

MAPPING_FIELDS = ("nodeAllocatableResourceMappings", "nodeAllocatableResources")  # up to 1.36; from 1.37
_COMPATIBLE_CORE_TYPES = {CoreKind.PERFORMANCE: "p-core", CoreKind.EFFICIENCY: "e-core", None: "standard"}


def render_devices(snapshot: Snapshot, driver: str, *, divisible: bool, roomiest_first: bool = False) -> list[Json]:
    if driver == ANY_DRIVER:
        return _any_cpu_entries(snapshot)
    plan = snapshot.plan
    offered = devices(plan, driver, divisible=divisible)
    capacities = list(device_capacities(plan, snapshot.ledger, snapshot.shared_requests, offered).items())
    if roomiest_first and divisible:
        booked = booked_on_devices(snapshot.ledger)
        capacities.sort(key=lambda pair: booked[pair[0].name] - pair[1])
    compatible = driver == COMPATIBLE_DRIVER
    entries = []
    for device, amount in capacities:
        if compatible and not amount:
            continue  # a claim that names no amount would take all of it, and get no CPU
        entry = (_compatible_entry if compatible else _own_entry)(plan, device, amount)
        if device.divisible:
            entry["allowMultipleAllocations"] = True
        if plan.config.dra.node_allocatable:
            entry |= _node_allocatable(entry, device, amount)
        entries.append(entry)
    return entries


def _any_cpu_entries(snapshot: Snapshot) -> list[Json]:
    """Those that claims hold, and one more for each CPU that could be granted."""
    plan, booked = snapshot.plan, booked_on_devices(snapshot.ledger)
    machine = Device("", NO_NODE, plan.ordinary, isolated=False, divisible=True)
    further = device_capacities(plan, snapshot.ledger, snapshot.shared_requests, [machine])[machine]
    entries: list[Json] = []
    for device in devices(plan, ANY_DRIVER, divisible=False):
        if booked[device.name] or (further := further - 1) >= 0:
            mapping = _node_allocatable({}, device, 1) if plan.config.dra.node_allocatable else {}
            entries.append({"name": device.name} | mapping)
    return entries


def _own_entry(plan: Plan, device: Device, amount: int) -> Json:
    machine = plan.machine
    attributes: Json = {"socket": _index(machine.packages, device), "isolated": device.isolated}
    capacity: Json = {"value": str(amount)}
    if device.divisible:
        capacity = _in_steps(amount, claim_step(plan, device))
    else:
        attributes["cache"] = _index(machine.caches, device)
        attributes["coreKind"] = (_core_kind(machine, device) or CoreKind.PERFORMANCE).value
    return _entry(device, attributes) | {"capacity": {"cpu": capacity}}


def _in_steps(amount: int, step: int) -> Json:
    """The API server refuses a minimum, or a minimum and one step, above the capacity."""
    steps = amount // step
    policy: Json = {"default": str(step)}
    if steps:
        policy["validRange"] = {"min": str(step)} if steps == 1 else {"min": str(step), "step": str(step)}
    return {"value": str(steps * step), "requestPolicy": policy}


def _compatible_entry(plan: Plan, device: Device, amount: int) -> Json:
    machine = plan.machine
    attributes: Json = {
        "dra.cpu/numaNodeID": device.node,
        "dra.cpu/socketID": _index(machine.packages, device),
        "dra.cpu/smtEnabled": len(machine.cores) < machine.online.bit_count(),
    }
    if device.divisible:
        attributes["dra.cpu/numCPUs"] = device.cpus.bit_count()
        return _entry(device, attributes) | {"capacity": {"dra.cpu/cpu": {"value": str(amount)}}}
    attributes |= {
        "dra.cpu/cpuID": lowest(device.cpus),
        "dra.cpu/coreID": _index(machine.cores, device),
        "dra.cpu/cacheL3ID": _index(machine.caches, device),
        "dra.cpu/coreType": _COMPATIBLE_CORE_TYPES[_core_kind(machine, device)],
    }
    return _entry(device, attributes)


def _entry(device: Device, attributes: Json) -> Json:
    # The second name is the one that network drivers published before the first was agreed.
    located = {"resource.kubernetes.io/numaNode": device.node, "dra.net/numaNode": device.node} | attributes
    types = {bool: "bool", int: "int", str: "string"}
    return {"name": device.name, "attributes": {name: {types[type(value)]: value} for name, value in located.items()}}


def _node_allocatable(entry: Json, device: Device, amount: int) -> Json:
    """In both spellings: a server drops the one that it does not know."""
    if device.divisible:
        (key,) = entry["capacity"]
        older, newer = {"capacityKey": key}, {"capacityKey": key, "capacityMultiplier": "1"}
    else:
        older, newer = {"allocationMultiplier": str(amount)}, {"deviceMultiplier": str(amount)}
    return dict(zip(MAPPING_FIELDS, ({"cpu": older}, {"cpu": {"mapping": newer}}), strict=True))


def _index(groups: Sequence[int], device: Device) -> int:
    return next(index for index, cpus in enumerate(groups) if cpus & device.cpus)


def _core_kind(machine: Machine, device: Device) -> CoreKind | None:
    if len(machine.kinds) == 1:
        return None
    return CoreKind.PERFORMANCE if machine.kinds[0] & device.cpus else CoreKind.EFFICIENCY
