"""The metadata that fences a write: the version that it replaces, and a sequence number that makes it a change."""

from http import HTTPStatus

from numapin.kube.client import ApiError, Json, KubeClient
from numapin.kube.nodes import NODES
from numapin.text import quoted

SEQUENCE = "numapin.dev/write-sequence"
_MOST_DIGITS = 18

Objects = dict[str, Json]
"""By name."""
Versions = dict[str, str]
"""Object name to resourceVersion."""


def versions_of(objects: Objects) -> Versions:
    return {name: stored["metadata"]["resourceVersion"] for name, stored in objects.items()}


def is_stamped(stored: Json) -> bool:
    return SEQUENCE in stored["metadata"].get("annotations", {})


def sequence_of(stored: Json) -> int:
    text = stored["metadata"].get("annotations", {}).get(SEQUENCE, "")
    return int(text) if text.isdecimal() and len(text) <= _MOST_DIGITS else 0


def preconditions(stored: Json) -> Json:
    return {key: stored["metadata"][key] for key in ("uid", "resourceVersion")}


class NodeOwned:
    """Fenced writes of the objects of one kind that belong to a node, and go when the Node does."""

    def __init__(self, client: KubeClient, node_name: str, path: str) -> None:
        self._client = client
        self._node_name = node_name
        self._path = path

    def store(self, name: str, body: Json, stored: Json | None, sequence: int) -> Json:
        """Create or replace. Labels and annotations that others have added are kept."""
        metadata: Json = (stored["metadata"] | preconditions(stored)) if stored else {"name": name}
        metadata["annotations"] = metadata.get("annotations", {}) | {SEQUENCE: str(sequence)}
        metadata["ownerReferences"] = metadata.get("ownerReferences") or self._owners()
        if labels := body.get("metadata", {}).get("labels"):
            metadata["labels"] = metadata.get("labels", {}) | labels
        body = body | {"metadata": metadata}
        return self._client.put(f"{self._path}/{name}", body) if stored else self._client.create(self._path, body)

    def delete(self, stored: Json) -> None:
        self._client.delete(f"{self._path}/{stored['metadata']['name']}", preconditions(stored))

    def _owners(self) -> list[Json]:
        node = self._client.find(f"{NODES}/{self._node_name}")
        if node is None:  # an object without an owner would stay for ever
            raise ApiError(
                f"there is no Node {quoted(self._node_name)}; check --node-name", HTTPStatus.FAILED_DEPENDENCY
            )
        uid = node["metadata"]["uid"]
        return [{"apiVersion": "v1", "kind": "Node", "name": self._node_name, "uid": uid, "controller": True}]
