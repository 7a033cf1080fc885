"""The extender's deciding code in one process, fed by real managers through the objects that they publish."""

from numapin.cluster.claims import read_cluster_claim
from numapin.cluster.pods import read_cluster_pod
from numapin.cluster.view import ClusterView, read_report
from numapin.extender.steering import BEST, Extender
from numapin.kube.pods import read_pod
from numapin.placement.pods import container_of, sandbox_of
from numapin.reporting.topology import render
from tests.support.builders import Node


class Steering:
    """Pods are documents, as `cluster_objects.pod` makes them. A pod's uid is "default/" and its name."""

    def __init__(self):
        self.now = 0.0
        self.view = ClusterView(lambda: self.now)
        self.extender = Extender(self.view)
        self.nodes = {}

    def add_node(self, name, *taken, topology=None, **config):
        """By default with 6 and 8 usable CPUs on its two NUMA nodes. `taken` is how many each has given to claims."""
        self.nodes[name] = node = Node(topology, **config)
        for zone, count in enumerate(taken):
            if count:
                node.claim(f"{name}-{zone}", {zone: count})
        self.publish(name)
        return node

    def publish(self, name, of=None):
        self.view.report_changed(read_report(render(self.nodes[of or name].snapshots[-1], name)))

    def filter(self, document, names=None):
        """Leaves no booking behind."""
        pod = read_cluster_pod(document)
        filtered = self.extender.filter(pod, names or list(self.nodes))
        self.view.forget(pod.uid)
        return filtered

    def best(self, document, names=None):
        """The nodes with the top score. Leaves no booking behind."""
        pod = read_cluster_pod(document)
        scores = self.extender.prioritize(pod, self.extender.filter(pod, names or list(self.nodes)).passed)
        self.view.forget(pod.uid)
        return [name for name, score in scores.items() if score == BEST]

    def bound(self, document, name):
        """As the watch shows it."""
        pod = read_cluster_pod(document | {"spec": document["spec"] | {"nodeName": name}})
        self.view.pod_changed(pod)
        return pod

    def start(self, document, name, containers=None):
        """Creates its containers, or only the named ones, and publishes the node. Returns them."""
        node, pod = self.nodes[name], read_pod(document)
        sandbox = sandbox_of(pod, document["metadata"].get("labels", {}), document["metadata"]["annotations"])
        node.manager.pod_changed(pod)
        node.sandboxes[sandbox.id] = sandbox
        node.manager.sandbox_started(sandbox)
        started = [
            node.create(sandbox, each, container_of(pod, each).resources) for each in containers or pod.containers
        ]
        self.publish(name)
        return started

    def add_claim(self, document):
        self.view.claim_changed(read_cluster_claim(document))

    @staticmethod
    def using(claim, document):
        """The pod, with the claim in its first container."""
        document["spec"]["resourceClaims"] = [{"name": "own", "resourceClaimName": claim}]
        document["spec"]["containers"][0]["resources"]["claims"] = [{"name": "own"}]
        return document

    def free(self, name, without=()):
        """The free ordinary CPUs of each NUMA node, as the extender counts them."""
        state = self.view.state(name, without)
        free = state.plan.shared(state.ledger.exclusive)
        return [(zone.cpus & free).bit_count() for zone in state.plan.machine.cpu_nodes]
