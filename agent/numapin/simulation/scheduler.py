"""Stand-ins for kube-scheduler: the check of requests, the claim for extended resources, and the allocator."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from numapin.errors import InputError, Refusal
from numapin.kube.client import Json
from numapin.manager.ports import Snapshot
from numapin.model.workloads import ClaimUse, Pod, Role
from numapin.placement.capacity import EXTENDED_RESOURCES, extended_resources
from numapin.placement.devices import (
    ANY_DRIVER,
    COMPATIBLE_DRIVER,
    DRIVER,
    EXTENDED_RESOURCE,
    configured_shape,
    divisible_among,
    drivers,
    held_devices,
)
from numapin.quantity import format_millis, parse_bytes, parse_millis, rounded_bytes
from numapin.reporting.slice_devices import render_devices
from numapin.simulation import schema
from numapin.simulation.schema import Alternative, ClaimSpec, Constraint, DeviceClassSpec, DeviceRequest
from numapin.simulation.selectors import SliceDevice, selects
from numapin.text import counted, quoted, suggestion

_HUGEPAGES = "hugepages-"
_IMPLICIT_PREFIX = "deviceclass.resource.kubernetes.io/"
_MOST_REQUESTS = 32

_MOST_ATTEMPTS = 20_000
_MOST_RESULTS = 32
_OPTIONS = {COMPATIBLE_DRIVER: "draCPUCompatibility", ANY_DRIVER: "extendedResource"}
_CHART_CLASSES: Mapping[str, Callable[[SliceDevice], bool]] = {
    DRIVER: lambda device: device.attributes.get(f"{DRIVER}/isolated") is False,
    f"isolated-{DRIVER}": lambda device: device.attributes.get(f"{DRIVER}/isolated") is True,
    COMPATIBLE_DRIVER: lambda device: device.driver == COMPATIBLE_DRIVER,
    ANY_DRIVER: lambda device: device.driver == ANY_DRIVER,
}


def check_requests(pod: Pod, booked: Counter[str], node: Snapshot) -> None:
    """What the kubelet sets aside is not known, so the whole machine counts. Other programs' devices never run out."""
    for resource, asked in pod.requests().items():
        capacity = _capacity(resource, node)
        if capacity is not None and asked > (left := max(capacity - booked[resource], 0)):
            spell = format_millis if resource == "cpu" else str if "/" in resource else rounded_bytes
            raise Refusal(
                f"the pod stays Pending: it requests {spell(asked)} of {resource}, "
                f"but the node has {spell(left)} of {spell(capacity)} left"
            )


def _capacity(resource: str, node: Snapshot) -> int | None:
    machine = node.plan.machine
    if resource == "cpu":
        return machine.online.bit_count() * 1000
    if resource == "memory" and all(each.memory is not None for each in machine.nodes):
        return sum((each.memory or 0) - sum(each.hugepages.values()) for each in machine.nodes)
    if resource.startswith(_HUGEPAGES):
        return sum(each.hugepages.get(parse_bytes(resource.removeprefix(_HUGEPAGES)), 0) for each in machine.nodes)
    if resource in EXTENDED_RESOURCES:
        pods = (node.pods or {}).values()
        return extended_resources(node.plan, node.ledger, pods, node.shared_requests).get(resource, 0)
    return None


class ExtendedClaimSpec(schema.ClaimSpec):
    """A claim whose counts mean CPUs."""


def with_extended_claim(
    pod: Pod, claim: str, classes: Mapping[str, schema.DeviceClassSpec]
) -> tuple[Pod, ExtendedClaimSpec | None]:
    """Returns the pod as a user of this claim, and the claim, if a container requests a DeviceClass as a resource."""
    class_of = {EXTENDED_RESOURCE: ANY_DRIVER} | {spec.extended_resource_name: name for name, spec in classes.items()}
    requests: dict[str, schema.Alternative] = {}
    containers = dict(pod.containers)
    # From the last container on, because a plain init container reuses a later one's request if that is large enough.
    for number, (name, container) in reversed(list(enumerate(pod.containers.items()))):
        uses: list[ClaimUse] = []
        for resource, count in sorted(container.requests.items()):
            kind = resource.removeprefix(_IMPLICIT_PREFIX) if _IMPLICIT_PREFIX in resource else class_of.get(resource)
            if not (kind and count):
                continue
            large = [key for key, each in requests.items() if each.device_class_name == kind and each.count >= count]
            request = large[-1] if large and container.role is Role.INIT else f"container-{number}-request-{len(uses)}"
            requests.setdefault(request, schema.Alternative.model_construct(device_class_name=kind, count=count))
            uses.append(ClaimUse(claim, request))
        if uses:
            containers[name] = replace(container, claims=(*container.claims, *uses))
    if not requests:
        return pod, None
    if len(requests) > _MOST_REQUESTS:
        raise InputError(f"pod {quoted(pod.name)} asks for DRA extended resources more than {_MOST_REQUESTS} times")
    in_order = tuple(schema.DeviceRequest(name=name, exactly=each) for name, each in reversed(requests.items()))
    return replace(pod, containers=containers), ExtendedClaimSpec(devices=schema.ClaimDevices(requests=in_order))


class _Share(NamedTuple):
    request: str
    """Its name, followed by a slash and the alternative's where there are several."""
    asked: Alternative
    device: SliceDevice
    cpus: int


class Allocator:
    """Like the scheduler's allocator, this takes the first devices that fit."""

    def __init__(
        self,
        snapshot: Snapshot,
        classes: Mapping[str, DeviceClassSpec],
        node_name: str,
        shapes: Mapping[str, bool] = {},
    ) -> None:
        """`shapes` tells, by driver, whether the real node's devices were divisible."""
        self._classes = classes
        self._drivers = drivers(snapshot.plan.config)
        self._node_name = node_name
        self._devices = [
            SliceDevice.from_slice(driver, entry)
            for driver in self._drivers
            for entry in render_devices(snapshot, driver, divisible=_is_divisible(snapshot, driver, shapes))
        ]
        self._free = Counter({device.name: device.cpus for device in self._devices})
        for claim in snapshot.ledger.claims.values():
            self._free.subtract(claim.devices)
        self._attempts = 0
        self._constraints: Sequence[Constraint] = ()

    def allocate(self, claim: ClaimSpec) -> Json | None:
        """Its `status.allocation`; None if it asks only other drivers, which are taken to have what it wants."""
        requests = [request for request in claim.devices.requests if self._is_for_cpus(request)]
        if not requests:
            return None
        self._constraints = claim.devices.constraints
        shares = self._search(requests, ())
        if shares is None:
            raise Refusal(self._why_not(requests))
        classes = {share.request: self._classes.get(share.asked.device_class_name) for share in shares}
        from_classes = [
            config.to_json() | {"source": "FromClass", "requests": [request]}
            for request, device_class in classes.items()
            for config in (device_class.config if device_class else ())
        ]
        from_claim = [config.to_json() | {"source": "FromClaim"} for config in claim.devices.config]
        return {"devices": {"results": list(map(self._result, shares)), "config": from_classes + from_claim}}

    def _is_for_cpus(self, request: DeviceRequest) -> bool:
        return any(self._is_cpu_class(asked.device_class_name) for asked in request.alternatives.values())

    def _is_cpu_class(self, name: str) -> bool:
        if name in self._classes:
            expressions = " ".join(selector.cel.expression for selector in self._classes[name].selectors)
            return DRIVER in expressions or COMPATIBLE_DRIVER in expressions
        if name in _OPTIONS and name not in self._drivers:
            raise Refusal(f"the class {name} needs `dra.{_OPTIONS[name]}: true` in the configuration")
        if name not in _CHART_CLASSES and ("numapin" in name.lower() or name.lower().startswith("cpu.")):
            raise Refusal(f"there is no DeviceClass {quoted(name)}; {suggestion(name, _CHART_CLASSES)}")
        return name in _CHART_CLASSES

    def _search(self, requests: Sequence[DeviceRequest], taken: tuple[_Share, ...]) -> tuple[_Share, ...] | None:
        if not requests:
            return taken
        for shares in self._options(requests[0], taken):
            if (found := self._search(requests[1:], shares)) is not None:
                return found
        return None

    def _options(self, request: DeviceRequest, taken: tuple[_Share, ...]) -> Iterator[tuple[_Share, ...]]:
        """Each begins with what is `taken`."""
        for name, asked in request.alternatives.items():
            if not self._is_cpu_class(asked.device_class_name):
                yield taken
                continue
            selected = [_Share(name, asked, device, _cpus_asked(asked, device)) for device in self._selected(asked)]
            fitting = [share for share in selected if self._fits(share, taken)]
            count = asked.count if asked.allocation_mode == "ExactCount" else max(len(selected), 1)
            if len(taken) + count <= _MOST_RESULTS:
                yield from self._choices(fitting, count, taken)

    def _choices(
        self, fitting: Sequence[_Share], count: int, taken: tuple[_Share, ...]
    ) -> Iterator[tuple[_Share, ...]]:
        self._attempts += 1
        if self._attempts > _MOST_ATTEMPTS:
            raise Refusal(f"no allocation was found in {_MOST_ATTEMPTS} attempts; simplify the claim")
        if not count:
            yield taken
            return
        allowed = [share for share in fitting if all(_holds(each, (*taken, share)) for each in self._constraints)]
        tried = []
        for index, share in enumerate(allowed[: max(len(allowed) - count + 1, 0)]):
            # Where one core has failed, another that no claim can tell from it fails too.
            if share.device.divisible or (look := (share.device.attributes, share.cpus)) not in tried:
                yield from self._choices(allowed[index + 1 :], count - 1, (*taken, share))
                tried += [] if share.device.divisible else [look]

    def _selected(self, asked: Alternative) -> list[SliceDevice]:
        if device_class := self._classes.get(asked.device_class_name):
            devices, selectors = self._devices, device_class.selectors + asked.selectors
        else:
            devices, selectors = list(filter(_CHART_CLASSES[asked.device_class_name], self._devices)), asked.selectors
        return [device for device in devices if all(selects(each.cel.expression, device) for each in selectors)]

    def _fits(self, share: _Share, taken: Sequence[_Share]) -> bool:
        used = sum(other.cpus for other in taken if other.device is share.device and not other.asked.admin_access)
        return share.asked.admin_access or share.cpus <= self._free[share.device.name] - used

    def _result(self, share: _Share) -> Json:
        consumed = {share.device.capacity_name: str(share.cpus)} if share.device.divisible else {}
        return {
            "request": share.request,
            "driver": share.device.driver,
            "pool": self._node_name,
            "device": share.device.name,
            "consumedCapacity": consumed,
            "adminAccess": share.asked.admin_access,
        }

    def _why_not(self, requests: Sequence[DeviceRequest]) -> str:
        self._constraints, self._attempts = (), 0
        for request in requests:
            if next(self._options(request, ()), None) is None:
                return "; ".join(self._shortage(name, asked) for name, asked in request.alternatives.items())
        cause = "its requests cannot all be met together with its constraints"
        if not all(device.divisible for device in self._devices):
            return f"{cause}, in at most {_MOST_RESULTS} of the devices that are free"
        free = ", ".join(f"{name} has {max(cpus, 0)}" for name, cpus in self._free.items())
        return f"{cause}; of free CPUs, {free}"

    def _shortage(self, name: str, asked: Alternative) -> str:
        devices = self._selected(asked)
        if not devices:
            return f"the request {quoted(name)} matches no device of the class {asked.device_class_name} on this node"
        if not devices[0].divisible:
            return f"the request {quoted(name)} {self._too_few_whole(asked, devices)}"
        where = "one device" if asked.count == 1 and asked.allocation_mode != "All" else "each of several devices"
        free = ", ".join(f"{device.name} has {max(self._free[device.name], 0)} free" for device in devices)
        return (
            f"the request {quoted(name)} needs {counted(_cpus_asked(asked, devices[0]), 'CPU')} of {where}, but {free}"
        )

    def _too_few_whole(self, asked: Alternative, devices: Sequence[SliceDevice]) -> str:
        if all(_cpus_asked(asked, device) > device.cpus for device in devices):
            return "asks for more capacity than one core has; this node offers cores, so ask for a count of them"
        count = asked.count if asked.allocation_mode == "ExactCount" else len(devices)
        if count > _MOST_RESULTS:
            return f"needs {count} devices, and a claim can have {_MOST_RESULTS}"
        free = sum(self._free[device.name] > 0 for device in devices)
        return f"needs {counted(count, 'device')} such as {devices[0].name}, but the node has {free} free"


def _is_divisible(snapshot: Snapshot, driver: str, shapes: Mapping[str, bool]) -> bool:
    """`auto` is as on the real node, or else as on a new cluster."""
    held = divisible_among(held_devices(snapshot.ledger, driver))
    known = (configured_shape(snapshot.plan.config, driver), shapes.get(driver), held)
    return next((shape for shape in known if shape is not None), True)


def _cpus_asked(asked: Alternative, device: SliceDevice) -> int:
    for name in asked.capacity.requests:
        if name != device.capacity_name:  # the scheduler does not add the driver's domain
            remedy = f'"{device.capacity_name}"' if device.capacity_name else "a count"
            raise Refusal(f"{device.name} has no capacity {quoted(name)}; ask for {remedy}")
    amount = next(iter(asked.capacity.requests.values()), None)
    if amount is None:
        return device.default_cpus
    cpus = max(math.ceil(parse_millis(amount) / 1000 / device.step), 1) * device.step
    return cpus if device.divisible else max(cpus, device.cpus)


def _holds(constraint: Constraint, shares: Sequence[_Share]) -> bool:
    named = set(constraint.requests)
    bound = [share for share in shares if not named or named & {share.request, share.request.partition("/")[0]}]
    attribute = constraint.match_attribute or constraint.distinct_attribute
    values = {share.device.attributes.get(attribute) for share in bound}
    if None in values:
        return False
    return len(values) <= 1 if constraint.match_attribute else len(values) == len(bound)
