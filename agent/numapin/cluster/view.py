"""The cluster as numapin knows it: each node's published state, the pods and the claims.

A pod counts against its node from the moment that it is assumed or seen bound. It is replayed there until the node
lists it, and so it never counts twice. Nothing is stored: after a restart the API server's lists give the same view.
"""

import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakValueDictionary

from numapin.cluster.claims import ClusterClaim
from numapin.cluster.dry_runs import CLEAN, Arrival, ExpectedNode, Replayed, Verdict, replay, with_arrivals
from numapin.cluster.pods import ClusterPod
from numapin.errors import InputError
from numapin.kube.client import Json
from numapin.kube.fields import section, sections, text
from numapin.placement import NodeState
from numapin.placement.published import ATTRIBUTE, PublishedNode, decode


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
        self._clock = clock
        self._nodes: dict[str, _NodeEntry] = {}
        self._expected: dict[str, ExpectedNode] = {}
        """The result of each node's last replay, while its pods and claims have not changed."""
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

    def pods_on(self, name: str) -> Collection[ClusterPod]:
        """Includes the pods that are being bound."""
        return self._nodes[name].pods.values() if name in self._nodes else ()

    def assumed_pod(self, uid: str) -> ClusterPod | None:
        return self._nodes[self.assumed[uid].node].pods[uid] if uid in self.assumed else None

    def expected(self, name: str) -> ExpectedNode | None:
        """Returns None for a node that publishes no state."""
        node = self._nodes.get(name)
        if node is None or node.published is None:
            return None
        if name not in self._expected:
            node.replayed = self._replay(node, node.published)
            self._expected[name] = node.replayed.expected
        return self._expected[name]

    def all_expected(self, names: Iterable[str]) -> dict[str, ExpectedNode]:
        """Leaves out the nodes that publish no state."""
        known = self._expected.get
        return {name: expected for name in names if (expected := known(name) or self.expected(name))}

    def state(self, name: str, without: Collection[str] = ()) -> NodeState | None:
        """Returns the node with the pods on their way to it, once the pods of these uids are gone."""
        expected = self._expected_without(name, without)
        return expected.state if expected else None

    def verdict(self, pod: ClusterPod, name: str, without: Collection[str] = ()) -> Verdict:
        """A pod that is booked on the node already does not stand in its own way."""
        if name in self._nodes and pod.uid in self._nodes[name].pods:
            without = {*without, pod.uid}
        expected = self._expected_without(name, without)
        if expected is None:
            return CLEAN
        return expected.verdict(pod.demand, self._unheld_claims(pod, self._nodes[name].published, without))

    def refusal(self, pod: ClusterPod, name: str, without: Collection[str] = ()) -> str | None:
        return self.verdict(pod, name, without).refusal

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
            self._remove(pod.uid, known.node)
        _tell(self.pod_listeners, pod.uid)

    def claims_listed(self, claims: Iterable[ClusterClaim]) -> None:
        self._claims = {(claim.namespace, claim.name): claim for claim in claims}
        for name in set(self._claim_users.values()):
            self._changed(name)

    def claim_changed(self, claim: ClusterClaim) -> None:
        self._claims[claim.namespace, claim.name] = claim
        self._changed_for_users(claim)

    def claim_deleted(self, claim: ClusterClaim) -> None:
        self._claims.pop((claim.namespace, claim.name), None)
        self._changed_for_users(claim)

    def _changed_for_users(self, claim: ClusterClaim) -> None:
        for name in {self._claim_users[uid] for uid in (*claim.users, *self.assumed) if uid in self._claim_users}:
            self._changed(name)

    def _publish(self, name: str, published: PublishedNode | None) -> None:
        node = self._nodes.setdefault(name, _NodeEntry())
        if not (published and node.published and published.text and published.text == node.published.text):
            node.published, node.replayed = published, None
            self._changed(name)

    def _add(self, pod: ClusterPod, name: str) -> None:
        self._nodes.setdefault(name, _NodeEntry()).pods[pod.uid] = pod
        if pod.demand.claims:
            self._claim_users[pod.uid] = name
        self._changed(name)

    def _remove(self, uid: str, name: str) -> None:
        del self._nodes[name].pods[uid]
        self._claim_users.pop(uid, None)
        self._changed(name)

    def _changed(self, name: str) -> None:
        node = self._nodes[name]
        self._expected.pop(name, None)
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
        if not uids or node is None or node.published is None:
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


def _tell(listeners: Iterable[Callable[[str], None]], subject: str) -> None:
    for listener in listeners:
        listener(subject)
