"""Whether a pod fits a node with each of its containers inside one zone.

Where the node publishes its state, the answer is that of its agent's own policy. Elsewhere the zones are counted.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from numapin.cluster.needs import CPU, ISOLATED, MEMORY, NEARNESS, Amounts, Needs, PodNeeds, Toleration, is_device
from numapin.cluster.nodes import Node, Taint, Zone
from numapin.placement import Allocation, NodeState, Why
from numapin.placement.eligibility import Pool
from numapin.placement.pods import ContainerRefused, allocate_pod
from numapin.policy.guarantees import Level
from numapin.quantity import format_millis, rounded_bytes
from numapin.text import printable, quoted
from numapin.topology.cpuset import format_cpulist

_MISALIGNED = (Why.SEVERAL_NODES, Why.MEMORY_BEYOND, Why.MEMORY_NOT_PINNED)


class Fit(NamedTuple):
    zones: tuple[Zone, ...]
    """These are alternatives, unless `split`. Where zones are counted, each is as it would be with the pod there."""
    split: bool
    """No zone holds all of the pod's containers, so they take these zones between them."""
    state: NodeState | None = None
    """The node's published state with the pod there."""


class Misfit(NamedTuple):
    reason: str
    """The same for every node with this fault."""
    detail: str = ""


def fit(needs: Needs, node: Node) -> Fit | Misfit:
    if misfit := stock_misfit(needs, node):
        return misfit
    return _by_policy(needs, node, node.state) if node.state else _by_zone_counts(needs, node)


def stock_misfit(needs: Needs, node: Node) -> Misfit | None:
    """What kube-scheduler itself would object to: labels, taints and the sum of the requests."""
    return _barred(needs, node) or _overbooked(needs, node)


def unchecked(pod: PodNeeds, nodes: Sequence[Node]) -> list[str]:
    """What bears on where the pod can run among these nodes, and `fit` does not see."""
    states = [node.state for node in nodes if node.state]
    found = [*pod.unchecked, *(pod.partner_rules if len(states) < len(nodes) else ())]
    has_device = any(is_device(resource) for resource, _ in pod.needs.requests)
    if has_device and NEARNESS not in found and any(each.plan.config.near_device is Level.REQUIRE for each in states):
        found.append(NEARNESS)
    return found


def _by_policy(needs: Needs, node: Node, state: NodeState) -> Fit | Misfit:
    template = needs.template
    pod = replace(template.pod, uid=f"planned {len(state.allocations)}")
    try:
        allocations, after = allocate_pod(state, pod, template.labels, template.annotations)
    except ContainerRefused as refusal:
        return Misfit(f"its agent would refuse the container {printable(refusal.container)}", str(refusal))
    used = 0
    for name, allocation in allocations.items():
        if flaw := misalignment(allocation):
            counted = _by_zone_counts(needs, node)  # these say how much is missing
            return (
                counted if isinstance(counted, Misfit) else Misfit(f"its agent would not align {printable(name)}", flaw)
            )
        used |= state.plan.machine.nodes_of(allocation.own_cpus) | allocation.home_nodes
    zones = tuple(zone for zone in node.zones if (used >> zone.id & 1 if used else zone.allocatable.get(CPU)))
    return Fit(zones, used.bit_count() > 1, after)


def misalignment(allocation: Allocation) -> str | None:
    member = allocation.member
    if member and allocation.pool is Pool.SHARED and member.limit and member.preferred_pool.nodes.bit_count() > 1:
        return f"it would share the CPUs of {member.preferred_pool.name}"
    return next((str(note) for note in allocation.decision.unmet if note.kind in _MISALIGNED), None)


def _by_zone_counts(needs: Needs, node: Node) -> Fit | Misfit:
    zones = [zone for zone in node.zones if needs.allowed_zones >> zone.id & 1 and zone.allocatable.get(CPU)]
    if not zones:
        which = f"zone {format_cpulist(needs.allowed_zones)}" if needs.allowed_zones > 0 else "zone"
        return Misfit(f"it has no {which} with CPUs for pods")
    if whole := tuple(filled[0] for zone in zones if (filled := _packed(needs, [zone]))):
        return Fit(whole, split=False)
    if not needs.one_zone and (filled := _packed(needs, zones)):
        return Fit(filled, split=True)
    return _shortage(needs, zones)


def _barred(needs: Needs, node: Node) -> Misfit | None:
    for key, value in needs.node_selector:
        if node.labels is not None and node.labels.get(key) != value:
            return Misfit(f"it lacks the label {quoted(f'{key}={value}')}")
    for taint in node.taints:
        if not any(_tolerates(toleration, taint) for toleration in needs.tolerations):
            return Misfit(f"it has the taint {quoted(taint.key)}")
    return None


def _tolerates(toleration: Toleration, taint: Taint) -> bool:
    if toleration.effect not in ("", taint.effect):
        return False
    if toleration.operator == "Exists":
        return toleration.key in ("", taint.key)
    return (toleration.key, toleration.value) == (taint.key, taint.value)


def _overbooked(needs: Needs, node: Node) -> Misfit | None:
    for resource, amount in needs.requests:
        # Only a Node object lists every resource, and so shows that an extended one is absent.
        if resource in node.allocatable or (node.labels is not None and "/" in resource):
            free = max(0, node.allocatable.get(resource, 0) - node.booked.get(resource, 0))
            if free < amount:
                return Misfit(
                    f"it has less than {_spelt(resource, amount)} unrequested", f"{_spelt(resource, free)} left"
                )
    return None


def _packed(needs: Needs, zones: Sequence[Zone]) -> tuple[Zone, ...]:
    """The zones that the containers take in turn, each the tightest fit as on the agent. Empty if one finds none."""
    current, used = {zone.id: zone for zone in zones}, set()
    for container in needs.containers:
        roomy = [zone for zone in current.values() if not _lacking(container.room, zone)]
        if not roomy:
            return ()
        zone = min(roomy, key=lambda each: each.available[CPU])
        current[zone.id] = zone._replace(available=_less(zone.available, container.takes))
        used.add(zone.id)
    return tuple(current[zone_id] for zone_id in sorted(used))


def _lacking(room: Amounts, zone: Zone) -> list[str]:
    # A zone that lists no memory has an unknown amount of it. So it is with a device that no zone of the node lists.
    return [
        name
        for name, amount in room
        if zone.available.get(name, amount if name == MEMORY or is_device(name) else 0) < amount
    ]


def _less(available: Mapping[str, int], taken: Amounts) -> dict[str, int]:
    return {**available, **{name: available[name] - amount for name, amount in taken if name in available}}


def _shortage(needs: Needs, zones: Sequence[Zone]) -> Misfit:
    for container in needs.containers:
        lacking = [_lacking(container.room, zone) for zone in zones]
        if not all(lacking):
            continue
        for resource, amount in container.room:
            if all(resource in each for each in lacking):
                most = max(zone.available.get(resource, 0) for zone in zones)
                return Misfit(f"no zone has {_spelt(resource, amount)} free", f"at most {_spelt(resource, most)}")
        return Misfit(f"no one zone has {' and '.join(_spelt(*each) for each in container.room)} free")
    return Misfit(f"its containers fit one by one, but not all {'in one zone' if needs.one_zone else 'at once'}")


def _spelt(resource: str, amount: int) -> str:
    if resource in (CPU, ISOLATED):
        return (
            f"{format_millis(amount)} {'isolated ' if resource == ISOLATED else ''}CPU{'' if amount == 1000 else 's'}"
        )
    return f"{amount if '/' in resource else rounded_bytes(amount)} of {printable(resource)}"
