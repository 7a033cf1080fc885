"""The extender protocol's requests and replies."""

from collections.abc import Mapping
from typing import NamedTuple

from numapin.cluster.pods import UNREAD, ClusterPod, read_cluster_pod
from numapin.errors import InputError
from numapin.extender.steering import Filtered
from numapin.kube.client import Json
from numapin.kube.fields import section, sections, text
from numapin.kube.parsing import parse
from numapin.placement.pods import MOST_CONTAINERS
from numapin.text import OBJECT_NAME, quoted

MOST_NODES = 100_000


class Question(NamedTuple):
    """A request to filter or to prioritize."""

    pod: ClusterPod
    names: list[str]
    nodes: list[Json] | None
    """The Node objects, which a scheduler sends unless `nodeCacheCapable` is set."""

    def filter_reply(self, filtered: Filtered) -> Json:
        if self.nodes is None:
            return {"NodeNames": filtered.passed, "FailedNodes": filtered.refused}
        by_name = dict(zip(self.names, self.nodes, strict=True))
        return {"Nodes": {"items": [by_name[name] for name in filtered.passed]}, "FailedNodes": filtered.refused}


class BindRequest(NamedTuple):
    name: str
    namespace: str
    uid: str
    node: str

    @property
    def path(self) -> str:
        return f"/api/v1/namespaces/{self.namespace}/pods/{self.name}/binding"

    @property
    def binding(self) -> Json:
        """With the uid, the API server binds no later pod of the same name."""
        metadata = {"name": self.name, "namespace": self.namespace, "uid": self.uid}
        return {
            "apiVersion": "v1",
            "kind": "Binding",
            "metadata": metadata,
            "target": {"kind": "Node", "name": self.node},
        }


def read_question(body: bytes) -> Question:
    """Raises InputError."""
    request = _parsed(body)
    document = section(request, "Pod")
    if not document:
        raise InputError("Pod is required")
    try:
        count = sum(len(sections(section(document, "spec"), key)) for key in ("initContainers", "containers"))
        if not 0 < count <= MOST_CONTAINERS:
            raise InputError(f"it has {count} containers, and a pod with 1 to {MOST_CONTAINERS} can be steered")
        pod = read_cluster_pod(document)
    except InputError as error:
        raise InputError(f"Pod: {error}") from None
    names, nodes = request.get("NodeNames"), None
    if names is None:
        if request.get("Nodes") is None:
            raise InputError("either NodeNames or Nodes is required")
        nodes = sections(section(request, "Nodes"), "items")
        names = [text(section(node, "metadata"), "name") for node in nodes]
    if not isinstance(names, list) or not {*map(type, names)} <= {str}:
        raise InputError(f"NodeNames: a list of names belongs here, not {quoted(names)}")
    if len(names) > MOST_NODES:
        raise InputError(f"the request has {len(names)} nodes, and the limit is {MOST_NODES}")
    return Question(pod, names, nodes)


def read_bind_request(body: bytes) -> BindRequest:
    """Raises InputError."""
    request = _parsed(body)
    values = {key: text(request, key) for key in ("PodName", "PodNamespace", "PodUID", "Node")}
    for key, value in values.items():
        if not value:
            raise InputError(f"{key} is required")
        if key != "PodUID" and not OBJECT_NAME.fullmatch(value):
            raise InputError(f"{key}: {quoted(value)} is not a name")
    return BindRequest(*values.values())


def priorities(scores: Mapping[str, int]) -> list[Json]:
    """kube-scheduler adds these to its own scores, so only the lead over the lowest matters."""
    lowest = min(scores.values(), default=0)
    return [{"Host": name, "Score": score - lowest} for name, score in scores.items() if score > lowest]


def _parsed(body: bytes) -> Json:
    try:
        return parse(body, UNREAD)
    except ValueError as error:
        raise InputError(f"the request is not a JSON object: {error}") from None
