"""A stand-in for the scheduler's allocation of a claim: like it, it takes the first devices that fit."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

from numapin.errors import Refusal
from numapin.kube.client import Json
from numapin.manager.ports import Snapshot
from numapin.policy.devices import COMPATIBLE_DRIVER, DRIVER, drivers
from numapin.quantity import parse_millis
from numapin.reporting.slice_devices import render_devices
from numapin.simulation.schema import Alternative, ClaimSpec, Constraint, DeviceClassSpec, DeviceRequest
from numapin.simulation.selectors import Device, qualified, selects
from numapin.text import counted, quoted, suggestion

_MOST_ATTEMPTS = 20_000
_CHART_CLASSES: Mapping[str, Callable[[Device], bool]] = {
    DRIVER: lambda device: device.attributes.get(f"{DRIVER}/isolated") is False,
    f"isolated-{DRIVER}": lambda device: device.attributes.get(f"{DRIVER}/isolated") is True,
    COMPATIBLE_DRIVER: lambda device: device.driver == COMPATIBLE_DRIVER,
}


class _Share(NamedTuple):
    request: str
    """Its name, followed by a slash and the alternative's where there are several."""
    asked: Alternative
    device: Device
    cpus: int


class Allocator:
    def __init__(self, snapshot: Snapshot, classes: Mapping[str, DeviceClassSpec], node_name: str) -> None:
        self._classes = classes
        self._node_name = node_name
        self._devices = [
            Device.from_slice(driver, entry)
            for driver in drivers(snapshot.plan.config)
            for entry in render_devices(snapshot, driver, divisible=True)
        ]
        self._free = Counter({device.name: device.cpus for device in self._devices})
        for claim in snapshot.ledger.claims.values():
            self._free.subtract(claim.devices)
        self._attempts = 0

    def allocate(self, claim: ClaimSpec) -> Json | None:
        """Its `status.allocation`; None if it asks only other drivers, which are taken to have what it wants."""
        requests = [request for request in claim.devices.requests if self._is_for_cpus(request)]
        if not requests:
            return None
        shares = self._search(requests, claim.devices.constraints, ())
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
        if name == COMPATIBLE_DRIVER and not any(device.driver == name for device in self._devices):
            raise Refusal(f"the class {name} needs `dra.draCPUCompatibility: true` in the configuration")
        if name not in _CHART_CLASSES and ("numapin" in name.lower() or name.lower().startswith("cpu.")):
            raise Refusal(f"there is no DeviceClass {quoted(name)}; {suggestion(name, _CHART_CLASSES)}")
        return name in _CHART_CLASSES

    def _search(
        self, requests: Sequence[DeviceRequest], constraints: Sequence[Constraint], taken: tuple[_Share, ...]
    ) -> tuple[_Share, ...] | None:
        if not requests:
            return taken
        for shares in self._options(requests[0], taken):
            self._attempts += 1
            if self._attempts > _MOST_ATTEMPTS:
                raise Refusal(f"no allocation was found in {_MOST_ATTEMPTS} attempts; simplify the claim")
            if all(_holds(constraint, taken + shares) for constraint in constraints):
                found = self._search(requests[1:], constraints, taken + shares)
                if found is not None:
                    return found
        return None

    def _options(self, request: DeviceRequest, taken: Sequence[_Share]) -> Iterator[tuple[_Share, ...]]:
        for name, asked in request.alternatives.items():
            if not self._is_cpu_class(asked.device_class_name):
                yield ()
                continue
            selected = [_Share(name, asked, device, _cpus_asked(asked, device)) for device in self._selected(asked)]
            fitting = [share for share in selected if self._fits(share, taken)]
            count = asked.count if asked.allocation_mode == "ExactCount" else max(len(selected), 1)
            yield from combinations(fitting, count)

    def _selected(self, asked: Alternative) -> list[Device]:
        if device_class := self._classes.get(asked.device_class_name):
            devices, selectors = self._devices, device_class.selectors + asked.selectors
        else:
            devices, selectors = list(filter(_CHART_CLASSES[asked.device_class_name], self._devices)), asked.selectors
        return [device for device in devices if all(selects(each.cel.expression, device) for each in selectors)]

    def _fits(self, share: _Share, taken: Sequence[_Share]) -> bool:
        used = sum(other.cpus for other in taken if other.device is share.device and not other.asked.admin_access)
        return share.asked.admin_access or share.cpus <= self._free[share.device.name] - used

    def _result(self, share: _Share) -> Json:
        return {
            "request": share.request,
            "driver": share.device.driver,
            "pool": self._node_name,
            "device": share.device.name,
            "consumedCapacity": {share.device.capacity_name: str(share.cpus)},
            "adminAccess": share.asked.admin_access,
        }

    def _why_not(self, requests: Sequence[DeviceRequest]) -> str:
        for request in requests:
            if next(self._options(request, ()), None) is None:
                return "; ".join(self._shortage(name, asked) for name, asked in request.alternatives.items())
        free = ", ".join(f"{name} has {max(cpus, 0)}" for name, cpus in self._free.items())
        return f"its requests cannot all be met together with its constraints; of free CPUs, {free}"

    def _shortage(self, name: str, asked: Alternative) -> str:
        devices = self._selected(asked)
        if not devices:
            return f"the request {quoted(name)} matches no device of the class {asked.device_class_name} on this node"
        where = "one device" if asked.count == 1 and asked.allocation_mode != "All" else "each of several devices"
        free = ", ".join(f"{device.name} has {max(self._free[device.name], 0)} free" for device in devices)
        return (
            f"the request {quoted(name)} needs {counted(_cpus_asked(asked, devices[0]), 'CPU')} of {where}, but {free}"
        )


def _cpus_asked(asked: Alternative, device: Device) -> int:
    for name in asked.capacity.requests:
        if qualified(name, device.driver) != qualified(device.capacity_name, device.driver):
            raise Refusal(f'{device.name} has no capacity {quoted(name)}; ask for "{device.capacity_name}"')
    amount = next(iter(asked.capacity.requests.values()), None)
    if amount is None:
        return device.default_cpus
    return max(math.ceil(parse_millis(amount) / 1000 / device.step), 1) * device.step


def _holds(constraint: Constraint, shares: Sequence[_Share]) -> bool:
    named = set(constraint.requests)
    bound = [share for share in shares if not named or named & {share.request, share.request.partition("/")[0]}]
    attribute = constraint.match_attribute or constraint.distinct_attribute
    values = {share.device.attributes.get(attribute) for share in bound}
    if None in values:
        return False
    return len(values) <= 1 if constraint.match_attribute else len(values) == len(bound)
