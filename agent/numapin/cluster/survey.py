"""Lists what `rank` and `rebalance` need from the API server, in pages. Nothing is written."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from http import HTTPStatus

from numapin.cluster.needs import read_needs
from numapin.cluster.nodes import BoundPod, Node, read_node
from numapin.errors import InputError, NumapinError
from numapin.kube.client import ApiError, Json, KubeClient
from numapin.kube.fields import section, sections
from numapin.kube.nodes import NODES
from numapin.text import counted, quoted

_TOPOLOGIES = "/apis/topology.node.k8s.io/v1alpha2/noderesourcetopologies"
_UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"
_REPLACING_KINDS = ("ReplicaSet", "ReplicationController", "StatefulSet")


@dataclass
class Survey:
    nodes: list[Node] = field(default_factory=list)
    unusable: dict[str, str] = field(default_factory=dict)
    """The other nodes, each with the reason."""
    warnings: list[str] = field(default_factory=list)


def survey(client: KubeClient, report: Callable[[str], None], only: str | None = None) -> Survey:
    """Of every node, or `only` one. `report` hears of the progress."""

    def listed(path: str, selector: str) -> Iterator[Json]:
        for count, item in enumerate(client.list(path, fieldSelector=selector)):
            if count % 500 == 0:
                report(f"Listing {path.rpartition('/')[2]}: {count}")
            yield item

    found, by_name = Survey(), f"metadata.name={only}" if only else ""
    topologies = _topologies(listed(_TOPOLOGIES, by_name), only)
    try:
        nodes = {node["metadata"]["name"]: _trimmed(node) for node in listed(NODES, by_name)}
    except ApiError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        nodes = {}
        found.warnings.append("you may not list nodes, so their labels and taints are not checked")
    pods: dict[str, list[BoundPod]] = defaultdict(list)
    for pod in listed("/api/v1/pods", f"{_UNFINISHED},spec.nodeName{f'={only}' if only else '!='}"):
        try:
            pods[pod["spec"]["nodeName"]].append(_bound(pod))
        except InputError as error:
            found.warnings.append(f"the pod {quoted(pod['metadata']['name'])} is not counted: {error}")

    found.unusable = dict.fromkeys(nodes.keys() - topologies.keys(), "it has no NodeResourceTopology")
    unread: list[str] = []
    for name, topology in topologies.items():
        try:
            found.nodes.append(read_node(topology, nodes.get(name), pods[name], unread.append))
        except InputError as error:
            found.unusable[name] = f"its NodeResourceTopology cannot be used: {error}"
    if unread:
        found.warnings.append(f"going by the zones alone on {counted(len(unread), 'node')}: {unread[0]}")
    return found


def _topologies(listing: Iterator[Json], only: str | None) -> dict[str, Json]:
    try:
        topologies = {topology["metadata"]["name"]: topology for topology in listing}
    except ApiError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
        raise NumapinError(
            "the cluster has no NodeResourceTopology CRD; check --context, or install the chart"
        ) from None
    if not topologies:
        subject = f"the node {quoted(only)} has no" if only else "no node has a"
        raise NumapinError(f"{subject} NodeResourceTopology; `numapin status` shows where agents run")
    return topologies


def _trimmed(node: Json) -> Json:
    """Most of a Node is its list of images."""
    return node | {"status": {"allocatable": section(node, "status", "allocatable")}}


def _bound(document: Json) -> BoundPod:
    pod, metadata = read_needs(document), document["metadata"]
    replaced = any(owner.get("kind") in _REPLACING_KINDS for owner in sections(metadata, "ownerReferences"))
    return BoundPod(
        pod, replaced and not pod.unchecked and not pod.partner_rules and "deletionTimestamp" not in metadata
    )
