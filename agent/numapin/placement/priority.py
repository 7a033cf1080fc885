"""Free CPUs go to the bound pod of highest priority, whichever pod's container the runtime asks about first."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from numapin.model.ledger import Owner
from numapin.model.reasons import Refused, Why
from numapin.model.workloads import Pod, Sandbox
from numapin.placement.allocate import allocate, refuse
from numapin.placement.model import Allocation, ContainerRequest
from numapin.placement.node import NodeState
from numapin.placement.pods import MOST_CONTAINERS, allocate_pod, is_entitled, sandbox_of


class Contender(NamedTuple):
    pod: Pod
    labels: Mapping[str, str]
    annotations: Mapping[str, str]


def allocate_by_priority(
    node: NodeState, request: ContainerRequest, contenders: Callable[[ContainerRequest], Sequence[Contender]]
) -> Allocation:
    """As `allocate`, unless that would take the CPUs of a contender that fits now. They come highest first."""
    allocation = allocate(node, request)
    if not allocation.must_be_stored or not (outranking := contenders(request)):  # new CPUs always must be stored
        return allocation
    crowded, fitting = _with_pods(node, outranking)
    if _with_pods(node.after(allocation), fitting)[1] == fitting:
        return allocation
    kept = Why.KEPT_FOR_PRIORITY(priority=fitting[0].pod.priority)
    if crowded.ledger.instances != node.ledger.instances:  # what it would get beside them depends on their instances
        return refuse(node, request, kept)
    try:
        after_them = allocate(crowded, request)
    except Refused:
        raise Refused(kept) from None
    return after_them._replace(decision=after_them.decision.noting(kept)) if after_them.degraded else after_them


def lacks_cpus(node: NodeState, pod: Pod, sandbox: Sandbox | None) -> bool:
    """Whether a container that is entitled to exclusive CPUs is still to get them.

    A pod's labels and annotations are known only once it has a sandbox.
    """
    if pod.terminating or pod.finished or len(pod.containers) > MOST_CONTAINERS:
        return False
    held = {name: node.held_by(Owner(pod.uid, name)) for name, spec in pod.containers.items() if not spec.finished}
    waiting = [name for name, each in held.items() if (each.allocation.degraded if each.allocation else not each.grant)]
    return bool(waiting) and is_entitled(node, pod, sandbox or sandbox_of(pod, {}, {}), waiting)


def _with_pods(node: NodeState, contenders: Sequence[Contender]) -> tuple[NodeState, list[Contender]]:
    """The node with those that fit it, and those. A pod that the node would refuse anyway holds up nobody."""
    fitting = []
    for each in contenders:
        containers = {name: spec for name, spec in each.pod.containers.items() if not spec.finished}
        with suppress(Refused):
            node = allocate_pod(node, replace(each.pod, containers=containers), each.labels, each.annotations).node
            fitting.append(each)
    return node, fitting
