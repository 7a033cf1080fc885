"""ResourceClaim objects, once the scheduler has allocated them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple
from urllib.parse import quote

from numapin.config.claim_parameters import asks_for_shared_cpus, read_parameters
from numapin.config.plan import Plan
from numapin.errors import InputError, Refusal
from numapin.kube.client import Json
from numapin.kube.fields import section, sections, text
from numapin.model.workloads import Claim, ClaimPart, Constraints
from numapin.placement.devices import (
    ANY_DRIVER,
    COMPATIBLE_DRIVER,
    DRIVER,
    Device,
    claim_step,
    devices_by_name,
    drivers,
    free_twin,
)
from numapin.quantity import format_millis, parse_millis
from numapin.text import quoted
from numapin.topology.cpuset import union

EXTENDED_RESOURCE_CLAIM = "resource.kubernetes.io/extended-resource-claim"
"""The annotation of the claim that the scheduler makes for a pod's extended resources."""
_CAPACITY_NAMES = {DRIVER: ("cpu", f"{DRIVER}/cpu"), COMPATIBLE_DRIVER: (f"{COMPATIBLE_DRIVER}/cpu",)}


class AllocatedDevice(NamedTuple):
    """One entry of status.allocation.devices.results."""

    driver: str
    pool: str
    device: str
    request: str
    """`main/sub` for one of several alternatives."""
    share_id: str
    admin_access: bool
    consumed: Json

    @property
    def main_request(self) -> str:
        return self.request.partition("/")[0]


def claim_path(namespace: str, name: str) -> str:
    return f"/apis/resource.k8s.io/v1/namespaces/{quote(namespace, '')}/resourceclaims/{quote(name, '')}"


def allocations(document: Json, *wanted_drivers: str) -> Iterator[AllocatedDevice]:
    for result in sections(section(document, "status", "allocation", "devices"), "results"):
        if result.get("driver") in wanted_drivers:
            yield AllocatedDevice(
                driver=result["driver"],
                pool=text(result, "pool"),
                device=text(result, "device"),
                request=text(result, "request"),
                share_id=text(result, "shareID"),
                admin_access=bool(result.get("adminAccess")),
                consumed=section(result, "consumedCapacity"),
            )


def read_claim(document: Json, plan: Plan, held: int = 0) -> Claim:
    """`held` is the CPUs that have an owner. Raises InputError for wrong parameters, Refusal for an unknown device."""
    allocated = _devices(document, plan)
    unavailable = held | union(device.cpus for _, device in allocated)
    is_extended = EXTENDED_RESOURCE_CLAIM in section(document, "metadata", "annotations")
    parts: dict[object, ClaimPart] = {}
    steps: dict[object, int] = {}
    booked: Counter[str] = Counter()
    for position, (allocation, device) in enumerate(allocated):
        count = _count(allocation, device)
        booked[device.name] += count
        if allocation.driver == DRIVER and not device.divisible and device.cpus & held:
            # Someone else got this core first. The claim is tied to it, and would wait for their end.
            device = free_twin(plan, device, unavailable) or device
            unavailable |= device.cpus
        key: object
        if is_extended or allocation.driver == ANY_DRIVER:
            # The amount of an extended resource becomes a count of devices, but means CPUs: the best among theirs.
            key, count = (allocation.request, device.isolated), 1
            steps[key] = claim_step(plan, device)
        else:
            # Whole devices count together, node by node: two single CPUs can make the whole core that is required.
            key = position if device.divisible else (allocation.request, device.node, device.isolated)
        if part := parts.get(key):
            name = f"{part.device}, {device.name}"
            parts[key] = replace(part, device=name, count=part.count + count, among=part.among | device.cpus)
        else:
            parameters = _parameters(document, allocation)
            parts[key] = ClaimPart(
                allocation.main_request, device.name, count, device.cpus, device.isolated, *parameters
            )
    for key, step in steps.items():
        parts[key] = replace(parts[key], count=-(-parts[key].count // step) * step)
    metadata = section(document, "metadata")
    identity = (text(metadata, "uid"), text(metadata, "namespace", "default"), text(metadata, "name"))
    return Claim(*identity, parts=tuple(parts.values()), devices=dict(booked))


def _devices(document: Json, plan: Plan) -> list[tuple[AllocatedDevice, Device]]:
    known = {driver: devices_by_name(plan, driver) for driver in drivers(plan.config)}
    reserving = [allocation for allocation in allocations(document, *known) if not allocation.admin_access]
    for allocation in reserving:
        if allocation.device not in known[allocation.driver]:
            raise Refusal(f"this node no longer offers device {quoted(allocation.device)}; create the claim again")
    return [(allocation, known[allocation.driver][allocation.device]) for allocation in reserving]


def _count(allocation: AllocatedDevice, device: Device) -> int:
    """The CPUs that the scheduler booked."""
    if allocation.driver == ANY_DRIVER:
        return 1
    amounts = [allocation.consumed[name] for name in _CAPACITY_NAMES[allocation.driver] if name in allocation.consumed]
    if not (amounts and device.divisible):
        return device.cpus.bit_count()
    millis = parse_millis(amounts[0])
    if millis < 1000 or millis % 1000:
        raise InputError(
            f"request {quoted(allocation.request)} asks for {format_millis(millis)} CPUs; ask for whole ones"
        )
    return millis // 1000


def _parameters(document: Json, allocation: AllocatedDevice) -> tuple[Constraints, bool]:
    entries = [
        entry
        for entry in sections(section(document, "status", "allocation", "devices"), "config")
        if section(entry, "opaque").get("driver") == allocation.driver and _applies(entry, allocation)
    ]
    entries.sort(key=lambda entry: entry.get("source") != "FromClass")
    layers = [entry["opaque"].get("parameters") for entry in entries]
    try:
        return read_parameters(layers), asks_for_shared_cpus(layers)
    except InputError as error:
        raise InputError(f"request {quoted(allocation.request)}: {error}") from None


def _applies(entry: Json, allocation: AllocatedDevice) -> bool:
    requests = entry.get("requests")
    return not requests or allocation.request in requests or allocation.main_request in requests
