"""A stand-in for the scheduler's check that a node has room for a pod's requests."""

from collections import Counter

from numapin.errors import Refusal
from numapin.manager.ports import Snapshot
from numapin.policy.capacity import EXTENDED_RESOURCES, extended_resources
from numapin.policy.workloads import Pod
from numapin.quantity import format_millis, parse_bytes, rounded_bytes

_HUGEPAGES = "hugepages-"


class Bookings:
    """What the kubelet sets aside is not known, so the whole machine counts. Other programs' devices never run out."""

    def __init__(self) -> None:
        self._booked: Counter[str] = Counter()

    def add(self, pod: Pod) -> None:
        if not pod.finished:
            self._booked.update(_requests(pod))

    def check(self, pod: Pod, node: Snapshot) -> None:
        for resource, asked in _requests(pod).items():
            capacity = _capacity(resource, node)
            if asked and capacity is not None and asked > (left := max(capacity - self._booked[resource], 0)):
                spell = format_millis if resource == "cpu" else str if "/" in resource else rounded_bytes
                raise Refusal(
                    f"the pod stays Pending: it requests {spell(asked)} of {resource}, "
                    f"but the node has {spell(left)} of {spell(capacity)} left"
                )


def _requests(pod: Pod) -> dict[str, int]:
    names = {"cpu", *(name for container in pod.containers.values() for name in container.requests)}
    return {name: pod.request(name) for name in sorted(names)}


def _capacity(resource: str, node: Snapshot) -> int | None:
    machine = node.plan.machine
    if resource == "cpu":
        return machine.online.bit_count() * 1000
    if resource == "memory" and all(each.memory is not None for each in machine.nodes):
        return sum((each.memory or 0) - sum(each.hugepages.values()) for each in machine.nodes)
    if resource.startswith(_HUGEPAGES):
        return sum(each.hugepages.get(parse_bytes(resource.removeprefix(_HUGEPAGES)), 0) for each in machine.nodes)
    if resource in EXTENDED_RESOURCES:
        return extended_resources(node.plan, node.ledger, (node.pods or {}).values(), node.shared_requests).get(
            resource, 0
        )
    return None
