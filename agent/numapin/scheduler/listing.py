"""A fresh listing for a plan of evictions. The scheduler and `numapin rebalance` both plan from one."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

from numapin.cluster.nodes import Node, read_node
from numapin.errors import InputError
from numapin.kube.client import Json, KubeClient
from numapin.kube.nodes import NODES
from numapin.scheduler.budgets import BUDGETS, Budget, read_budget
from numapin.scheduler.pods import ClusterPod, read_cluster_pod
from numapin.scheduler.view import ClusterView
from numapin.scheduler.wire import TOPOLOGIES, read_report

_UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"


class Listing(NamedTuple):
    view: ClusterView
    nodes: list[Node]
    """Those that publish their state."""
    budgets: list[Budget]


def list_pods(client: KubeClient, selector: str) -> Iterator[ClusterPod]:
    for document in client.list("/api/v1/pods", fieldSelector=selector):
        with suppress(InputError):
            yield read_cluster_pod(document)


def list_cluster(client: KubeClient, names: Collection[str] | None = None) -> Listing:
    """Of all nodes, or of the named ones."""
    view, nodes, budgets = ClusterView(), [], []
    for name in [None] if names is None else names:
        by_name = f"metadata.name={name}" if name else ""
        objects = {each["metadata"]["name"]: _trimmed(each) for each in client.list(NODES, fieldSelector=by_name)}
        for topology in client.list(TOPOLOGIES, fieldSelector=by_name):
            report = read_report(topology)
            if report.published and report.node in objects:
                with suppress(InputError):
                    nodes.append(read_node(topology | {"attributes": []}, objects[report.node], (), lambda _: None))
                    view.report_changed(report)
        pods = list_pods(client, f"{_UNFINISHED},spec.nodeName={name}" if name else _UNFINISHED)
        for pod in sorted(pods, key=lambda pod: pod.bound_at):
            view.pod_changed(pod)
    for document in client.list(BUDGETS):
        with suppress(InputError):  # the API server still enforces it
            budgets.append(read_budget(document))
    return Listing(view, nodes, budgets)


def _trimmed(node: Json) -> Json:
    return node | {"status": {"allocatable": node.get("status", {}).get("allocatable")}}
