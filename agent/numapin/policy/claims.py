"""Turns the devices that the scheduler allocated to a claim into CPUs."""

from collections import defaultdict
from dataclasses import replace

from numapin.errors import Refusal
from numapin.policy.eligibility import closed_to, is_listed
from numapin.policy.exclusive import Need, compromises, find_cpus, required, usable_cpus
from numapin.policy.guarantees import Constraints, Level
from numapin.policy.ledger import ClaimGrant, Decision, Ledger
from numapin.policy.options import OFF, Isolation, Options
from numapin.policy.plan import Plan
from numapin.policy.steering import Steering
from numapin.policy.workloads import Claim, ClaimPart
from numapin.text import counted, printable
from numapin.topology.cpuset import format_cpulist, union


def grant_claim(plan: Plan, ledger: Ledger, claim: Claim, shared_requests: int, token: str) -> ClaimGrant:
    if any(part.isolated for part in claim.parts) and not is_listed(claim.namespace, plan.config.isolated_namespaces):
        raise Refusal(closed_to(claim.namespace, "isolated CPUs", "isolatedNamespaces"))
    by_request: dict[str, list[ClaimPart]] = defaultdict(list)
    for part in claim.parts:
        by_request[part.request].append(part)
    rule = f"claim for {counted(sum(part.count for part in claim.parts), 'CPU')}"
    grant = ClaimGrant(claim.uid, claim.namespace, claim.name, 0, 0, token, tuple(by_request), Decision(rule))
    unmet: list[str] = []
    for parts in by_request.values():
        before, constraints = grant.cpus, parts[0].constraints
        # The devices that leave the least choice go first, so that a wider one cannot take their CPUs.
        for part in sorted(parts, key=lambda each: each.among.bit_count()):
            taken = _take(plan, ledger.changed(add=[grant]), part, shared_requests)
            grant = replace(grant, cpus=grant.cpus | taken)
        cpus = grant.cpus & ~before
        _check_together(plan, cpus, constraints)
        grant = replace(grant, usable=grant.usable | usable_cpus(plan.machine, cpus, constraints))
        unmet += compromises(plan.machine, cpus, constraints, spread=len(parts) > 1)
    allocated = plan.machine.nodes_of(union(part.among for part in claim.parts))
    others = {node.id: "the scheduler allocated no device there" for node in plan.machine.cpu_nodes}
    passed_over = {node: why for node, why in others.items() if not allocated >> node & 1}
    return replace(grant, decision=Decision(rule, tuple(unmet), passed_over), devices=claim.devices)


def mend_claim(plan: Plan, ledger: Ledger, grant: ClaimGrant, shared_requests: int) -> ClaimGrant:
    """Replaces the CPUs that went offline by others of the same nodes, or else leaves the claim smaller."""
    machine = plan.machine
    kept = grant.cpus & (plan.ordinary | plan.isolated)
    lost = f"CPUs {format_cpulist(grant.cpus & ~kept)} are no longer available"
    trimmed = replace(grant, cpus=kept)
    among = machine.cpus_of(machine.nodes_of(kept)) or machine.online
    need = Need(grant.cpus.bit_count(), Constraints(), "", shared_requests, among=among, held=kept)
    try:
        cpus = find_cpus(plan, ledger.changed(remove=[grant], add=[trimmed]), need).cpus
    except Refusal:
        cpus, lost = kept, f"{lost}, and none can replace them"
    usable = usable_cpus(machine, cpus, Constraints(one_thread_per_core=grant.usable != grant.cpus))
    return replace(grant, cpus=cpus, usable=usable, decision=replace(grant.decision, unmet=(lost,)))


def judge_claimed(plan: Plan, cpus: int, options: Options, steering: Steering) -> list[str]:
    """Annotations cannot steer a claim, only refuse its container. Returns the preferences that are not met."""
    machine, nodes = plan.machine, plan.machine.nodes_of(cpus)
    missed = {
        "whole cores": options.whole_cores is Level.REQUIRE and machine.whole_cores_in(cpus) != cpus,
        "one NUMA node": options.single_numa_node is Level.REQUIRE and nodes.bit_count() > 1,
        "one last-level cache": options.single_cache is Level.REQUIRE and len(machine.caches_of(cpus)) > 1,
        "isolated CPUs": options.isolated is Level.REQUIRE and cpus & ~plan.isolated,
        f"another NUMA node ({steering.requirements(machine)})": nodes & ~steering.allowed,
    }
    if required_of_it := ", ".join(what for what, is_missed in missed.items() if is_missed):
        raise Refusal(
            f"its claims have CPUs {format_cpulist(cpus)}, but it requires {required_of_it}; ask for that in the claim"
        )
    is_ordinary = options.isolated is Level.PREFER and cpus & ~plan.isolated
    return steering.unmet(nodes) + (["not on isolated CPUs: its claims are for others"] if is_ordinary else [])


def _take(plan: Plan, ledger: Ledger, part: ClaimPart, shared_requests: int) -> int:
    isolated: Isolation = Level.REQUIRE if part.isolated else OFF
    need = Need(part.count, part.constraints, "", shared_requests, isolated=isolated, among=part.among)
    try:
        return find_cpus(plan, ledger, need).cpus
    except Refusal as refusal:
        raise Refusal(f"device {printable(part.device)}: {refusal}") from None


def _check_together(plan: Plan, cpus: int, constraints: Constraints) -> None:
    """Each device of a request met the requirements alone."""
    machine, requirements = plan.machine, required(cpus.bit_count(), constraints, plan.config)
    if requirements.single_node and machine.nodes_of(cpus).bit_count() > 1:
        raise Refusal(
            f"one NUMA node is required, but the request's devices are on {format_cpulist(machine.nodes_of(cpus))}; "
            "add a matchAttribute constraint on resource.kubernetes.io/numaNode"
        )
    if requirements.single_cache and len(machine.caches_of(cpus)) > 1:
        raise Refusal("one last-level cache is required, but the request's devices are in several")
