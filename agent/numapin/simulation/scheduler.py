"""Stand-ins for two steps of kube-scheduler: the check of requests, and the claim for extended resources."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from numapin.errors import InputError, Refusal
from numapin.manager.ports import Snapshot
from numapin.model.workloads import ClaimUse, Pod, Role
from numapin.placement.capacity import EXTENDED_RESOURCES, extended_resources
from numapin.placement.devices import ANY_DRIVER, EXTENDED_RESOURCE
from numapin.quantity import format_millis, parse_bytes, rounded_bytes
from numapin.simulation import schema
from numapin.text import quoted

_HUGEPAGES = "hugepages-"
_IMPLICIT_PREFIX = "deviceclass.resource.kubernetes.io/"
_MOST_REQUESTS = 32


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
