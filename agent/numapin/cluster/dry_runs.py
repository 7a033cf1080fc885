"""Dry runs on a node's published state: what its agent would say to a pod, and how well the pod would run there."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, cast

from numapin.cluster.claims import ClusterClaim, claim_on
from numapin.cluster.devices import Pick, picks
from numapin.cluster.pods import NUMAPIN, Demand
from numapin.errors import InputError, Refusal
from numapin.model.ledger import ClaimGrant
from numapin.model.reasons import Reason, Refused, Why
from numapin.placement import Allocation, NodeState
from numapin.placement.capacity import headroom
from numapin.placement.choice.choose import Shortage
from numapin.placement.claims import allocate_claim
from numapin.placement.eligibility import Pool
from numapin.placement.locality import confines_shared, nodes_of_own_devices
from numapin.placement.model import Devices
from numapin.placement.pods import ContainerRefused, PodAllocation, allocate_pod
from numapin.placement.published import PublishedNode
from numapin.text import printable

_MOST_ANSWERS = 64  # for one node
_MOST_STATES = 16  # that are kept of a node whose arrivals may get one device or another
_WORST_DEVICE_WEIGHT = 10
_MISALIGNED = (Why.SEVERAL_NODES, Why.MEMORY_BEYOND, Why.MEMORY_NOT_PINNED)

# kube-scheduler counts the nodes that give the same reason. So these stand in for sentences with a node's own figures.
_SUMMARIES = {
    Why.SHARED_HEADROOM: "too few free CPUs beyond those that shared containers request",
    Why.LAST_SHARED_CPU: "too few free CPUs",
    Why.NO_NODE_ALLOWED: "no NUMA node meets all its requirements for CPUs and memory",
    Why.NO_SHARED_CPUS: "no NUMA node that it may use has shared CPUs",
    Why.ABOVE_MAXIMUM: "its instance would have more than maxCPUs",
    Why.INSTANCE_ELSEWHERE: "its instance is on a NUMA node that it may not use",
    Why.CLAIMS_FALL_SHORT: "the CPUs of its claims would not meet its requirements",
    Why.DEVICES_ON_SEVERAL_NODES: "its devices would be on several NUMA nodes, and one is required",
}


class PodFlaws(NamedTuple):
    """What a pod would have to put up with, worst first."""

    starved: bool = False
    """It would wait for its CPUs, or the shared CPUs would not cover the requests."""
    remote: float = 0
    """The share of the kubelet's picks of devices that would leave a container's CPUs away from one of them."""
    misaligned: int = 0
    """Containers whose CPUs or memory would span NUMA nodes."""
    unmet: int = 0
    """Other preferences, such as whole cores and few caches."""


class Slack(NamedTuple):
    """What a grant costs later pods. Less is a tighter fit, and the defaults are for a pod on shared CPUs."""

    beside_devices: float = math.inf
    """How much it takes of the CPUs that are kept for free devices."""
    free_in_zones: float = math.inf
    free_in_caches: float = math.inf
    broken_cores: float = math.inf


class Verdict(NamedTuple):
    refusal: str | None = None
    """The same text on every node with this fault."""
    flaws: PodFlaws = PodFlaws()
    slack: Slack = Slack()

    @property
    def is_clean(self) -> bool:
        return not self.refusal and not any(self.flaws)


CLEAN = Verdict()


class ClaimRefused(Refusal):
    pass


class Arrival(NamedTuple):
    """A pod that is bound, being bound or asked about, and that the node does not count in full yet."""

    uid: str
    """As the node knows it."""
    demand: Demand
    claims: tuple[ClusterClaim, ...]


class ExpectedNode:
    """A node once the pods on their way have started, and the answers that it has given. Like nodes share one."""

    __slots__ = (
        "__weakref__",
        "_answers",
        "_last_run",
        "free_counts",
        "headroom",
        "keeps_cpus",
        "others",
        "selects_pods",
        "state",
    )

    def __init__(self, state: NodeState, others: Sequence[NodeState] = ()) -> None:
        plan = state.plan
        kinds = [cpus & ~state.ledger.exclusive for cpus in (plan.ordinary, plan.isolated) if cpus]
        self.state = state
        self.others = others
        """What it may be instead, depending on the devices that the kubelet picks for those pods."""
        self.keeps_cpus = bool(state.inventory.free and state.inventory.crowding(plan, state.ledger.exclusive))
        self.free_counts = sum(
            {1 << (node.cpus & free).bit_count() for node in plan.machine.cpu_nodes for free in kinds}
        )
        """Bit n is set if a NUMA node has just n free CPUs. Its isolated ones count apart."""
        self.headroom = headroom(plan, state.ledger.exclusive, state.pools.requests)
        self.selects_pods = bool(plan.config.rules or plan.config.pools)
        """Then labels matter, and any pod may be refused."""
        self._answers: dict[object, Verdict] = {}
        self._last_run: tuple[Arrival, PodAllocation] | None = None

    def remembered(self, demand: Demand) -> Verdict | None:
        """Returns an earlier verdict. Only those for pods without claims are kept."""
        return self._answers.get(demand.key if self.selects_pods else demand.unlabelled_key)

    def verdict(self, arrival: Arrival) -> Verdict:
        demand = arrival.demand
        if arrival.claims:
            return self._judge(arrival)
        if (verdict := self.remembered(demand)) is None:
            if len(self._answers) >= _MOST_ANSWERS:
                del self._answers[next(iter(self._answers))]
            verdict = self._judge(arrival)
            self._answers[demand.key if self.selects_pods else demand.unlabelled_key] = verdict
        return verdict

    def run(self, arrival: Arrival, pick: Pick) -> PodAllocation:
        """Keeps the last dry run, since the pod that was just asked about is often the next to arrive."""
        uid, demand, claims = arrival
        if pick.node is not self.state or pick.devices:
            return dry_run(pick.node, demand, claims, uid, pick.devices)
        if self._last_run is None or self._last_run[0] != arrival:
            self._last_run = arrival, dry_run(pick.node, demand, claims, uid)
        return self._last_run[1]

    def _judge(self, arrival: Arrival) -> Verdict:
        """The worst that may come of the devices that the kubelet picks."""
        verdicts, remote, ways, states = [], 0.0, 0, (self.state, *self.others)
        for pick in (pick for state in states for pick in picks(state, arrival.demand, arrival.uid)):
            verdict = self._judge_pick(arrival, pick)
            if verdict.refusal:
                return verdict
            verdicts.append(verdict)
            remote, ways = remote + verdict.flaws.remote * pick.ways, ways + pick.ways
        if len(verdicts) == 1:
            return verdicts[0]
        flaws = max(each.flaws for each in verdicts)._replace(remote=remote / ways)
        return Verdict(None, flaws, max(each.slack for each in verdicts))

    def _judge_pick(self, arrival: Arrival, pick: Pick) -> Verdict:
        try:
            placed = self.run(arrival, pick)
        except ContainerRefused as refusal:
            if refusal.reason.kind is Why.CLAIMS_FALL_SHORT and any(claim.awaits_devices for claim in arrival.claims):
                return Verdict(None, PodFlaws(unmet=1))  # the scheduler may pick better devices than the guess
            return Verdict(f"{NUMAPIN}: container {printable(refusal.container)}: {_summary(refusal.reason)}")
        except ClaimRefused as refusal:
            return Verdict(f"{NUMAPIN}: {refusal}")
        return verdict_on(pick.node, placed)


def dry_run(
    node: NodeState,
    demand: Demand,
    claims: Iterable[ClusterClaim],
    uid: str,
    devices: Mapping[str, Devices] | None = None,
) -> PodAllocation:
    """The claims are prepared, and then the containers start. Raises ContainerRefused or ClaimRefused."""
    tokens = {}
    for claim in claims:
        if claim.document and claim.uid not in node.ledger.claims:
            node = node.after(_prepared(node, claim))
        tokens[claim.name] = claim.uid if claim.document else ""
    return allocate_pod(node, replace(demand.pod, uid=uid), demand.labels, demand.annotations, tokens, devices)


def misalignment(node: NodeState, allocation: Allocation) -> str | None:
    """Returns why the container's CPUs or memory span NUMA nodes, if they do and are not meant to."""
    member = allocation.member
    is_confined = allocation.pool is Pool.SHARED and confines_shared(node, allocation.request)
    if member and is_confined and member.limit and member.preferred_pool.nodes.bit_count() > 1:
        return f"it would share the CPUs of {member.preferred_pool.name}"
    return next((str(note) for note in allocation.decision.unmet if note.kind in _MISALIGNED), None)


def is_remote(node: NodeState, allocation: Allocation) -> bool:
    """Whether the container has CPUs of its own, and a device with none of them beside it."""
    if not (allocation.own_cpus and allocation.request.devices.own):
        return False
    return bool(nodes_of_own_devices(node, allocation.request) & ~node.plan.machine.nodes_of(allocation.own_cpus))


class Replayed(NamedTuple):
    """A published state with some arrivals placed on it."""

    expected: ExpectedNode
    arrivals: tuple[Arrival, ...] = ()
    refused: frozenset[str] = frozenset()
    """The arrivals that do not fit. They take nothing, and get the room first once there is any."""


def replay(published: PublishedNode, arrivals: Sequence[Arrival], without: Collection[str] = ()) -> Replayed:
    """A pod that has started in part is taken out and placed whole. If it is refused, it keeps the part that it has."""
    begun = {each.uid for each in arrivals if published.counts_part_of(each.uid)}
    replayed = with_arrivals(Replayed(ExpectedNode(published.without({*without, *begun}))), arrivals)
    if stuck := begun & replayed.refused:
        replayed = replay(published, [each for each in arrivals if each.uid not in stuck], without)
        return replayed._replace(arrivals=tuple(arrivals), refused=replayed.refused | stuck)
    return replayed


def with_arrivals(replayed: Replayed, arrivals: Sequence[Arrival]) -> Replayed:
    before = states = [replayed.expected.state, *replayed.expected.others]
    refused = set(replayed.refused)
    for arrival in arrivals:
        after = []
        for pick in (pick for state in states for pick in picks(state, arrival.demand, arrival.uid)):
            with suppress(Refusal):
                after.append(replayed.expected.run(arrival, pick).node)
        if len(after) > 1:
            after = list(
                {(each.ledger.exclusive, *sorted(each.inventory.free.items())): each for each in after}.values()
            )
        states = after[:_MOST_STATES] or states
        if not after:
            refused.add(arrival.uid)
    expected = replayed.expected if states is before else ExpectedNode(states[0], states[1:])
    return Replayed(expected, (*replayed.arrivals, *arrivals), frozenset(refused))


def _prepared(node: NodeState, claim: ClusterClaim) -> ClaimGrant:
    try:
        return allocate_claim(node, claim_on(node, claim), claim.uid)
    except (Refusal, InputError) as error:
        cause = _summary(error.reason) if isinstance(error, Refused) else str(error)
        raise ClaimRefused(f"claim {printable(claim.name)}: {cause}") from None


def verdict_on(node: NodeState, placed: PodAllocation) -> Verdict:
    allocations, after = placed
    is_pinned = after.ledger.exclusive != node.ledger.exclusive or any(each.own_cpus for each in allocations.values())
    flaws = _flaws(after, allocations.values())
    # A pod on shared CPUs goes where kube-scheduler would put it, unless its request would not be met there.
    return Verdict(None, flaws, _slack(node, after)) if is_pinned else Verdict(None, PodFlaws(flaws.starved))


def _flaws(after: NodeState, allocations: Collection[Allocation]) -> PodFlaws:
    is_short = headroom(after.plan, after.ledger.exclusive, after.pools.requests) < 0
    return PodFlaws(
        starved=is_short or any(each.degraded for each in allocations),
        remote=any(is_remote(after, each) for each in allocations),
        misaligned=sum(misalignment(after, each) is not None for each in allocations),
        unmet=sum(len(each.decision.unmet) for each in allocations),
    )


def _slack(before: NodeState, after: NodeState) -> Slack:
    plan, machine = after.plan, after.plan.machine
    taken = after.ledger.exclusive & ~before.ledger.exclusive
    free = (plan.isolated if taken & plan.isolated else plan.ordinary) & ~after.ledger.exclusive
    broken = machine.whole_cores_in(free | taken) & machine.with_siblings(taken) & free
    lacking = [_lacking(each) if each.inventory.free else 0 for each in (before, after)]
    return Slack(
        beside_devices=lacking[1] - lacking[0],
        free_in_zones=sum((node.cpus & free).bit_count() for node in machine.cpu_nodes if node.cpus & taken),
        free_in_caches=sum((cache & free).bit_count() for cache in machine.caches if cache & taken),
        broken_cores=broken and (machine.with_siblings(broken) & machine.first_threads).bit_count(),
    )


def _lacking(node: NodeState) -> int:
    """The kubelet may pick any free device, so the worst placed one counts most."""
    lacks = node.inventory.crowding(node.plan, node.ledger.exclusive).values()
    return sum(lacks) + _WORST_DEVICE_WEIGHT * max(lacks, default=0)


def _summary(reason: Reason) -> str:
    facts = reason.facts or {}
    match reason.kind:
        case Why.ALL:
            return _summary(cast(Sequence[Reason], facts["reasons"])[0])
        case Why.ON_DEVICE:
            return _summary(cast(Reason, facts["cause"]))
        case Why.TOO_FEW_ISOLATED:
            return f"{_summary(cast(Reason, facts['cause']))} among the isolated CPUs"
        case Why.TOO_FEW_CPUS:
            shortage = cast(Shortage, facts["shortage"])
            return "no room for its instance to grow" if shortage.request.held else f"no room for {shortage.asked}"
        case Why.IN_NAMED_POOL:
            return f"pool {facts['pool']}: {_summary(cast(Reason, facts['cause']))}"
    return _SUMMARIES.get(reason.kind) or str(reason)
