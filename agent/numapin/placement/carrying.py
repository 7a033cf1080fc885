"""Carries ordinary containers over to a plan that has other CPUs, without deciding anything about them.

On a large node they are nearly all containers, and the runtime would wait while each is placed again. That can follow
a few at a time, since the machine's pool or their own CPUs are the right place for them until then.
"""

from typing import NamedTuple

from numapin.config.plan import Plan
from numapin.placement.eligibility import Pool
from numapin.placement.model import Allocation
from numapin.placement.node import NodeState
from numapin.placement.pools import PoolMember, SharedPools

_FEWEST_SHARING = 100  # fewer are soon placed
_WITNESSES = 4  # these are not carried, and show adoption which CPUs are shared


class Carried(NamedTuple):
    container_ids: dict[str, None]
    pools: SharedPools
    """Those of the new plan, with no other members."""

    def onto(self, node: NodeState) -> NodeState:
        """For a node whose new plan has just emptied the pools."""
        return node._replace(pools=self.pools.resized(node.ledger.exclusive).with_unplaced(node.pools.unplaced))


def to_carry(node: NodeState, plan: Plan) -> Carried | None:
    """None unless only the reservation or the online CPUs change."""
    old, new, everywhere = node.plan.machine, plan.machine, node.pools.layout.machine
    same_nodes = (new.cpu_node_ids, new.memory_nodes) == (old.cpu_node_ids, old.memory_nodes)
    if not (node.offering and same_nodes and plan.config.reserving_as(node.plan.config) == node.plan.config):
        return None
    changed = old.online ^ new.online | node.plan.usable ^ plan.usable
    changed_cores = old.with_siblings(changed & old.online) | new.with_siblings(changed & new.online)
    sharing, leaving, owning = list[PoolMember](), list[PoolMember](), list[str]()
    for each in (each for of_pod in node.allocations.values() for each in of_pod.values()):
        if (member := each.member) is None:
            owning += [each.request.container.id] if _keeps_its_cpus(each, changed_cores) else []
        elif each.grant or each.degraded or member.hints.each or member.one_node:
            leaving.append(member)
        else:
            (sharing if each.pool is Pool.SHARED and member.preferred_pool is everywhere else leaving).append(member)
    if len(sharing) < _FEWEST_SHARING:
        return None
    carried = dict.fromkeys([*owning, *(member.id for member in sharing[_WITNESSES:])])
    return Carried(carried, node.pools.carried_to(plan, leaving + sharing[:_WITNESSES]))


def _keeps_its_cpus(allocation: Allocation, changed_cores: int) -> bool:
    grant = allocation.grant
    if not (grant and grant.cpus and allocation.pool is Pool.EXCLUSIVE) or allocation.degraded:
        return False
    return not (grant.cpus & changed_cores or grant.cpus_before or grant.tentative or allocation.claims)
