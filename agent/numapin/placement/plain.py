"""Recognises the usual container, which asks for nothing and gets all shared CPUs.

Its creation is answered at once, and `allocate` runs while the runtime goes on. So this may miss a plain container,
but must take no other for one. The model test compares the two at every creation.
"""

from numapin.config.keys import SYSTEM_NAMESPACE
from numapin.model.workloads import Pinning, Qos, Sandbox
from numapin.placement.eligibility import is_listed
from numapin.placement.node import NodeState


def plain_pinning(node: NodeState, sandbox: Sandbox, name: str, request: int) -> Pinning | None:
    """Returns what `allocate` will give a new container that has no cpuset, and a pod with no pod-level request."""
    plan, ledger, pools = node.plan, node.ledger, node.pools
    config, namespace, everywhere = plan.config, sandbox.namespace, pools.layout.machine
    if sandbox.qos is Qos.GUARANTEED or sandbox.annotations or not node.offering or ledger.of_pod(sandbox.uid):
        return None
    if config.shared_scope != "all" or config.shared_memory != "all" or node.rules.has(namespace, sandbox.uid):
        return None
    if namespace == SYSTEM_NAMESPACE or is_listed(namespace, config.reserved_namespaces):
        return None
    if config.pools and plan.named_pools.matching(sandbox, name):
        return None
    if ledger.claims and any(claim.namespace == namespace for claim in ledger.claims.values()):
        return None
    has_room = pools.requests + request < pools.size(everywhere)  # or the shared CPUs may change for it
    return Pinning(pools.cpus(everywhere), plan.machine.memory_nodes) if has_room else None
