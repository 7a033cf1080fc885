"""The containers whose annotations may change host settings."""

from collections.abc import Iterator
from typing import NamedTuple

from numapin.placement.eligibility import is_listed
from numapin.policy.ledger import Owner
from numapin.policy.options import Options
from numapin.policy.workloads import Sandbox
from numapin.tuning.driver import NodeView


class Wish(NamedTuple):
    pod: Sandbox
    options: Options
    cpus: int
    """All that it owns, the idle siblings of `one-thread-per-core` included."""
    running_on: int


def wishes(node: NodeView) -> Iterator[Wish]:
    for each in node.exclusive_containers:
        if each.options.asks_for_tuning and is_listed(each.sandbox.namespace, node.plan.config.isolation.namespaces):
            cpus = each.pinning.cpus
            grant = node.ledger.containers.get(Owner(each.sandbox.uid, each.container.name))
            owned = cpus | ((node.ledger.instance_of(grant) or grant).cpus if grant else 0)
            for claim in node.ledger.claims.values():
                owned |= claim.cpus_for(each.container.claim_tokens) if claim.cpus & cpus else 0
            yield Wish(each.sandbox, each.options, owned, cpus)
