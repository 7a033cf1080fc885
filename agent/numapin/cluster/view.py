"""The cluster as numapin knows it: each node's published state and agent, the pods, and their claims and budgets.

A pod counts against its node from the moment that it is assumed or seen bound. It is replayed there until the node
lists it, and so it never counts twice. Nothing is stored: after a restart the API server's lists give the same view.
"""

import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar, cast
from weakref import WeakValueDictionary

from numapin.cluster.budgets import Budget
from numapin.cluster.claims import ClusterClaim, VolumeClaim
from numapin.cluster.dry_runs import CLEAN, Arrival, ExpectedNode, Replayed, Verdict, replay, with_arrivals
from numapin.cluster.node_objects import NodeObject, Taint
from numapin.cluster.pods import NUMAPIN, ClusterPod, Demand, selects
from numapin.errors import InputError
from numapin.kube.client import Json
from numapin.kube.fields import section, sections, text
from numapin.placement import NodeState
from numapin.placement.published import ATTRIBUTE, PublishedNode, decode

T = TypeVar("T")

AGENT_AWAY = Verdict(f"{NUMAPIN}: the node's agent is not ready")
NO_AGENT = Verdict(f"{NUMAPIN}: the node has no agent that could meet the pod's requirements")


class NodeReport(NamedTuple):
    """A node's NodeResourceTopology."""

    node: str
    published: PublishedNode | None
    """None if it has no state that this version can read."""
    error: str = ""


def read_report(topology: Json) -> NodeReport:
    name = text(section(topology, "metadata"), "name")
    for attribute in sections(topology, "attributes"):
        if attribute.get("name") == ATTRIBUTE:
            try:
                return NodeReport(name, decode(text(attribute, "value")))
            except InputError as error:
                return NodeReport(name, None, str(error))
    return NodeReport(name, None)


class Assumption(NamedTuple):
    node: str
    until: float


@dataclass(slots=True)
class _NodeEntry:
    published: PublishedNode | None = None
    pods: dict[str, ClusterPod] = field(default_factory=dict)
    """Bound or assumed, oldest first."""
    replayed: Replayed | None = None
    """The last replay on this published state."""
    departed: frozenset[str] = frozenset()
    """The uids of the pods and claims that are gone, and that the published state still counts."""


class ClusterView:
    """All methods run on one thread."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.pods: dict[str, ClusterPod] = {}
        self.waiting: dict[str, ClusterPod] = {}
        """The pods that are not bound."""
        self.node_listeners: list[Callable[[str], None]] = []
        """Hear the name of a node whose answers may have changed."""
        self.pod_listeners: list[Callable[[str], None]] = []
        """Hear the uid of a pod that has come, changed or gone."""
        self.choice_listeners: list[Callable[[tuple[str, str]], None]] = []
        """Hear the namespace and name of a claim, for a volume or for devices, that has come to name a node."""
        self.node_objects: dict[str, NodeObject] = {}
        self.soft_taints: dict[str, tuple[Taint, ...]] = {}
        """Of the nodes that have any."""
        self.budgets: dict[tuple[str, str], Budget] = {}
        self.replicas: dict[str, Counter[str]] = {}
        """By group and node, the pods that are bound or assumed, and not terminating."""
        self._label_values: dict[str, dict[str, str]] = {}
        self._repelling = Counter[Demand]()
        self._agents: dict[str, dict[str, bool]] = {}
        """By node and uid, the pods of the agent and the guard, and whether each is a ready agent."""
        self._volume_nodes: dict[tuple[str, str], str] = {}
        self._clock = clock
        self._nodes: dict[str, _NodeEntry] = {}
        self._expected: dict[str, ExpectedNode] = {}
        """The result of each node's last replay, while its pods and claims have not changed."""
        self._config_ids: dict[str, int] = {}
        self._reports: dict[str, bool] = {}
        self._claims: dict[tuple[str, str], ClusterClaim] = {}
        self._claim_users: dict[str, str] = {}
        """The node of each bound or assumed pod that has claims."""
        self.assumed: dict[str, Assumption] = {}
        """The pods that are booked on a node, and not yet seen bound."""
        self._by_text: WeakValueDictionary[str, ExpectedNode] = WeakValueDictionary()

    # Questions

    def node_names(self) -> list[str]:
        """Returns the nodes that publish their state."""
        return [name for name, is_readable in self._reports.items() if is_readable]

    def unreadable_nodes(self) -> list[str]:
        """Returns the nodes whose object is from another exporter or another version."""
        return [name for name, is_readable in self._reports.items() if not is_readable]

    def label_values(self, key: str) -> Mapping[str, str]:
        """Returns the label's value on each node that has it."""
        if key not in self._label_values:
            nodes = self.node_objects.items()
            if not (values := {name: node.labels[key] for name, node in nodes if key in node.labels}):
                return values  # pods can name any number of labels that no node has
            self._label_values[key] = values
        return self._label_values[key]

    def is_away(self, name: str) -> bool:
        """Whether the node should have an agent, and has no ready one."""
        return name in self._agents and not any(self._agents[name].values())

    def away_nodes(self) -> list[str]:
        return list(filter(self.is_away, self._agents))

    def leaving(self, name: str) -> set[str]:
        """Returns the uids of what is terminating or has departed."""
        return {pod.uid for pod in self.pods_on(name) if pod.terminating} | self.departed(name)

    def departed(self, name: str) -> frozenset[str]:
        return self._nodes[name].departed if name in self._nodes else frozenset()

    def can_be_foretold(self, pod: ClusterPod) -> bool:
        """Whether only labels, taints and totals decide where kube-scheduler's filters let its replacement go."""
        selectors = (selector for demand in self._repelling for selector in demand.repels)
        return not (pod.demand.unchecked or any(selects(each, pod.demand.labels) for each in selectors))

    def chosen_node(self, pod: ClusterPod) -> str | None:
        """Returns the node that kube-scheduler has written into an unbound pod's volume claims or claims."""
        of_volumes = (self._volume_nodes.get((pod.namespace, name)) for name in pod.volume_claims)
        of_claims = (claim.node for claim in self._claims_of(pod) if pod.uid in claim.users)
        return next(filter(None, (*of_volumes, *of_claims)), None)

    def pods_on(self, name: str) -> Collection[ClusterPod]:
        """Includes the pods that are being bound."""
        return self._nodes[name].pods.values() if name in self._nodes else ()

    def assumed_pod(self, uid: str) -> ClusterPod | None:
        return self._nodes[self.assumed[uid].node].pods[uid] if uid in self.assumed else None

    def expected(self, name: str) -> ExpectedNode | None:
        """Returns None for a node that publishes no state, or whose state no ready agent stands behind."""
        if name not in self._expected:
            if (published := self._trusted(name)) is None:
                return None
            node = self._nodes[name]
            node.replayed = self._replay(node, published)
            self._expected[name] = node.replayed.expected
        return self._expected[name]

    def all_expected(self, names: Sequence[str]) -> list[ExpectedNode]:
        """For nodes that have a state."""
        known = zip(names, map(self._expected.get, names), strict=True)
        return cast(list[ExpectedNode], [expected or self.expected(name) for name, expected in known])

    def survey(self, names: Sequence[str]) -> tuple[list[NodeState], list[str]]:
        """Returns a state for each configuration that these nodes have, and the nodes without a state.

        It reads no node's own objects. In a large cluster those are not in the CPU's caches.
        """
        known = zip(names, map(self._config_ids.get, names), strict=True)
        ids = [each or self._config_id(name) for name, each in known]
        examples = map(self._trusted, dict(zip(ids, names, strict=True)).values())
        unknown = [] if all(ids) else [name for name, each in zip(names, ids, strict=True) if not each]
        return [each.state for each in examples if each], unknown

    def state(self, name: str, without: Collection[str] = ()) -> NodeState | None:
        """Returns the node with the pods on their way to it, once the pods of these uids are gone."""
        expected = self._expected_without(name, without)
        return expected.state if expected else None

    def verdict(self, pod: ClusterPod, name: str, without: Collection[str] = ()) -> Verdict:
        """A pod that is booked on the node already does not stand in its own way."""
        if name in self._nodes and pod.uid in self._nodes[name].pods:
            without = {*without, pod.uid}
        expected = None if pod.demand.is_too_large else self._expected_without(name, without)
        if expected is None:
            return self._verdict_without_state(pod, name)
        return expected.verdict(
            Arrival(pod.uid, pod.demand, self._unheld_claims(pod, self._nodes[name].published, without))
        )

    def refusal(self, pod: ClusterPod, name: str, without: Collection[str] = ()) -> str | None:
        return self.verdict(pod, name, without).refusal

    def may_refuse(self, pod: ClusterPod, name: str) -> bool:
        """False if the node takes the pod, whatever else runs there."""
        expected = None if pod.demand.is_too_large else self.expected(name)
        return pod.demand.may_be_refused_on(expected.state) if expected else bool(self.refusal(pod, name))

    def holds_cpus(self, pod: ClusterPod) -> bool:
        """Whether a bound pod has exclusive CPUs or a place on a pool's instance, or will once it has started."""
        published = self._nodes[pod.node].published if pod.node in self._nodes else None
        if published is None:
            return False
        if published.counts(pod.uid_on_node):
            return published.holds_cpus(pod.uid_on_node)
        return not pod.demand.is_too_large and pod.demand.is_exclusive_on(published.state)

    def refused_on(self, name: str) -> list[str]:
        """Returns the uids of the pods that are bound to the node, and that it has no room for."""
        replayed = self._nodes[name].replayed if self.expected(name) else None
        return [pod.uid for pod in self.pods_on(name) if replayed and pod.uid_on_node in replayed.refused]

    # Bookings

    def assume(self, pod: ClusterPod, name: str, seconds: float) -> None:
        """Books the pod on the node until the API server shows it bound or gone, or else for this long."""
        if pod.uid in self.pods and self.pods[pod.uid].node:
            return
        if pod.uid in self.assumed and self.assumed[pod.uid].node != name:
            self.forget(pod.uid)
        self.assumed[pod.uid] = Assumption(name, self._clock() + seconds)
        self._add(pod, name)

    def forget(self, uid: str) -> None:
        if assumption := self.assumed.pop(uid, None):
            self._remove(uid, assumption.node)

    def expire(self) -> None:
        now = self._clock()
        for uid in [uid for uid, assumption in self.assumed.items() if assumption.until <= now]:
            self.forget(uid)

    # What the API server says

    def reports_listed(self, reports: Collection[NodeReport]) -> None:
        for name in self._reports.keys() - {report.node for report in reports}:
            self.report_deleted(NodeReport(name, None))
        for report in reports:
            self.report_changed(report)

    def report_changed(self, report: NodeReport) -> None:
        self._reports[report.node] = report.published is not None
        self._publish(report.node, report.published)

    def report_deleted(self, report: NodeReport) -> None:
        self._reports.pop(report.node, None)
        self._publish(report.node, None)

    def pods_listed(self, pods: Collection[ClusterPod]) -> None:
        for uid in self.pods.keys() - {pod.uid for pod in pods}:
            self.pod_deleted(self.pods[uid])
        for pod in sorted(pods, key=lambda pod: pod.bound_at):
            self.pod_changed(pod)

    def pod_changed(self, pod: ClusterPod) -> None:
        before = self.pods.get(pod.uid)
        if pod == before:
            return
        if before and before.node and before.node != pod.node:  # etcd was restored
            self._remove(pod.uid, before.node)
        self.pods[pod.uid] = pod
        if pod.node:
            self.waiting.pop(pod.uid, None)
            if (assumption := self.assumed.pop(pod.uid, None)) and assumption.node != pod.node:
                self._remove(pod.uid, assumption.node)
            self._add(pod, pod.node)
        else:
            self.waiting[pod.uid] = pod
        _tell(self.pod_listeners, pod.uid)

    def pod_deleted(self, pod: ClusterPod) -> None:
        self.forget(pod.uid)
        self.waiting.pop(pod.uid, None)
        if (known := self.pods.pop(pod.uid, None)) and known.node:
            node = self._nodes[known.node]
            ending = (each.uid for each in self._claims_of(known) if _ends_with(each, [pod.uid]))
            if node.published:
                node.departed |= set(filter(node.published.mentions, (known.uid_on_node, *ending)))
            self._remove(pod.uid, known.node)
        _tell(self.pod_listeners, pod.uid)

    def claims_listed(self, claims: Iterable[ClusterClaim]) -> None:
        self._claims = {(claim.namespace, claim.name): claim for claim in claims}
        for name in set(self._claim_users.values()):
            self._changed(name)

    def claim_changed(self, claim: ClusterClaim) -> None:
        before, self._claims[key] = self._claims.get(key := (claim.namespace, claim.name)), claim
        self._changed_for_users(claim)
        if claim.node and claim.users - (before.users if before and before.node else set()):
            _tell(self.choice_listeners, key)

    def claim_deleted(self, claim: ClusterClaim) -> None:
        self._claims.pop((claim.namespace, claim.name), None)
        self._changed_for_users(claim)

    def volumes_listed(self, claims: Iterable[VolumeClaim]) -> None:
        self._volume_nodes = {(claim.namespace, claim.name): claim.node for claim in claims if claim.node}

    def volume_changed(self, claim: VolumeClaim) -> None:
        before = self._volume_nodes.pop(key := (claim.namespace, claim.name), None)
        if claim.node:
            self._volume_nodes[key] = claim.node
            if claim.node != before:
                _tell(self.choice_listeners, key)

    def volume_deleted(self, claim: VolumeClaim) -> None:
        self.volume_changed(claim._replace(node=""))

    def nodes_listed(self, nodes: Collection[NodeObject]) -> None:
        self._label_values.clear()
        self.node_objects = {node.name: node for node in nodes}
        self.soft_taints = {node.name: node.soft_taints for node in nodes if node.soft_taints}

    def node_changed(self, node: NodeObject) -> None:
        if node == self.node_objects.get(node.name):
            return
        self.node_deleted(node)
        self.node_objects[node.name] = node
        if node.soft_taints:
            self.soft_taints[node.name] = node.soft_taints

    def node_deleted(self, node: NodeObject) -> None:
        self._label_values.clear()
        self.node_objects.pop(node.name, None)
        self.soft_taints.pop(node.name, None)

    def budgets_listed(self, budgets: Iterable[Budget]) -> None:
        self.budgets = {(budget.namespace, budget.name): budget for budget in budgets}

    def budget_changed(self, budget: Budget) -> None:
        self.budgets[budget.namespace, budget.name] = budget

    def budget_deleted(self, budget: Budget) -> None:
        self.budgets.pop((budget.namespace, budget.name), None)

    def _trusted(self, name: str) -> PublishedNode | None:
        """Where no agent runs in a pod, nothing tells whether one is alive."""
        is_alive = not self._agents or any(self._agents.get(name, {}).values())
        return self._nodes[name].published if is_alive and name in self._nodes else None

    def _config_id(self, name: str) -> int:
        """0 for a node without a state."""
        if (published := self._trusted(name)) is None:
            return 0
        return self._config_ids.setdefault(name, id(published.state.plan.config))

    def _verdict_without_state(self, pod: ClusterPod, name: str) -> Verdict:
        published = self._nodes[name].published if name in self._nodes else None
        if self.is_away(name):  # a DaemonSet's pod has no other node to go to
            needs_it = pod.controller != "DaemonSet" and pod.demand.needs_agent(published.state if published else None)
            return AGENT_AWAY if needs_it else CLEAN
        return NO_AGENT if pod.demand.requires and not self.expected(name) else CLEAN

    def _changed_for_users(self, claim: ClusterClaim) -> None:
        for name in {self._claim_users[uid] for uid in (*claim.users, *self.assumed) if uid in self._claim_users}:
            self._changed(name)

    def _publish(self, name: str, published: PublishedNode | None) -> None:
        node = self._nodes.setdefault(name, _NodeEntry())
        if not (published and node.published and published.text and published.text == node.published.text):
            node.published, node.replayed = published, None
            node.departed = frozenset(filter(published.mentions, node.departed) if published else ())
            self._changed(name)

    def _add(self, pod: ClusterPod, name: str) -> None:
        pods, had_agents = self._nodes.setdefault(name, _NodeEntry()).pods, bool(self._agents)
        if pod.uid in pods:
            self._count(pods[pod.uid], name, -1)
        pods[pod.uid] = pod
        self._count(pod, name, 1)
        self._agents_changed(had_agents)
        if pod.demand.claims:
            self._claim_users[pod.uid] = name
        self._changed(name)

    def _remove(self, uid: str, name: str) -> None:
        had_agents = bool(self._agents)
        self._count(self._nodes[name].pods.pop(uid), name, -1)
        self._claim_users.pop(uid, None)
        self._changed(name)
        self._agents_changed(had_agents)

    def _count(self, pod: ClusterPod, name: str, step: int) -> None:
        if pod.group and not pod.terminating:
            _tally(self.replicas.get(pod.group) or self.replicas.setdefault(pod.group, Counter()), name, step)
            if not self.replicas[pod.group]:
                del self.replicas[pod.group]
        if pod.demand.repels:
            _tally(self._repelling, pod.demand, step)
        if pod.ready_agent is not None and step > 0:
            self._agents.setdefault(name, {})[pod.uid] = pod.ready_agent
        elif pod.ready_agent is not None:
            del self._agents[name][pod.uid]
            if not self._agents[name]:
                del self._agents[name]

    def _agents_changed(self, had_agents: bool) -> None:
        """With the first agent's pod and the last, the states of the nodes without one lose or regain their trust."""
        if had_agents != bool(self._agents):
            for name in list(self._nodes):
                self._changed(name)

    def _changed(self, name: str) -> None:
        node = self._nodes[name]
        self._expected.pop(name, None)
        self._config_ids.pop(name, None)
        if not node.pods and not node.published:
            del self._nodes[name]
        _tell(self.node_listeners, name)

    def _replay(self, node: _NodeEntry, published: PublishedNode) -> Replayed:
        """Carries on from the last replay where it can, which also keeps the answers while only a status changes."""
        arrivals, last = self._arrivals(published, node.pods.values()), node.replayed
        if last is None or arrivals[: len(last.arrivals)] != last.arrivals:
            last = Replayed(self._as_published(published))
        new = arrivals[len(last.arrivals) :]
        if any(published.counts_part_of(each.uid) for each in new):
            return replay(published, arrivals)
        return with_arrivals(last, new)

    def _as_published(self, published: PublishedNode) -> ExpectedNode:
        expected = ExpectedNode(published.state)
        return self._by_text.setdefault(published.text, expected) if published.text else expected

    def _expected_without(self, name: str, uids: Collection[str]) -> ExpectedNode | None:
        node = self._nodes.get(name)
        if not uids or node is None or node.published is None or not self.expected(name):
            return self.expected(name)
        leaving = [pod for pod in node.pods.values() if pod.uid in uids]
        ending = (claim.uid for pod in leaving for claim in self._claims_of(pod) if _ends_with(claim, uids))
        gone = {*uids, *(pod.uid_on_node for pod in leaving), *ending}
        staying = [pod for pod in node.pods.values() if pod.uid not in uids]
        return replay(node.published, self._arrivals(node.published, staying), gone).expected

    def _arrivals(self, published: PublishedNode, pods: Iterable[ClusterPod]) -> tuple[Arrival, ...]:
        return tuple(
            Arrival(pod.uid_on_node, pod.demand, self._unheld_claims(pod, published, ()))
            for pod in pods
            if not (published.counts(pod.uid_on_node) or pod.terminating)
            and not (pod.demand.is_too_large or pod.demand.takes_nothing_on(published.state))
        )

    def _unheld_claims(
        self, pod: ClusterPod, published: PublishedNode | None, without: Collection[str]
    ) -> tuple[ClusterClaim, ...]:
        if not pod.demand.claims or published is None:
            return ()
        return tuple(
            each for each in self._claims_of(pod) if not published.counts(each.uid) or _ends_with(each, without)
        )

    def _claims_of(self, pod: ClusterPod) -> Iterable[ClusterClaim]:
        return filter(None, (self._claims.get((pod.namespace, name)) for name in pod.demand.claims))


def _ends_with(claim: ClusterClaim, uids: Collection[str]) -> bool:
    """Whether only these pods use it."""
    return bool(claim.users) and claim.users.issubset(uids)


def _tally(counts: Counter[T], key: T, step: int) -> None:
    counts[key] += step
    if not counts[key]:
        del counts[key]


def _tell(listeners: Iterable[Callable[[T], None]], subject: T) -> None:
    for listener in listeners:
        listener(subject)
