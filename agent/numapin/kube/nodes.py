"""This node's Node object."""

from collections.abc import Callable, Mapping

from numapin.kube.client import KubeClient
from numapin.kube.watch import Watch

NODES = "/api/v1/nodes"

Labels = Mapping[str, str]


class NodeWatch(Watch[Labels]):
    """Reports the labels when they are first known, and whenever they change. A deleted Node keeps its last ones."""

    def __init__(self, client: KubeClient, node_name: str, on_labels: Callable[[Labels], None]) -> None:
        super().__init__(
            client,
            NODES,
            f"metadata.name={node_name}",
            read=lambda node: node["metadata"].get("labels") or {},
            on_list=lambda nodes: self._seen(nodes[0] if nodes else self._labels or {}),
            on_change=self._seen,
            on_delete=self._seen,
        )
        self._on_labels = on_labels
        self._labels: Labels | None = None

    def _seen(self, labels: Labels) -> None:
        if labels != self._labels:
            self._labels = labels
            self._on_labels(labels)
