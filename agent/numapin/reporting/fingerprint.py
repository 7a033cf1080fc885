"""The pod fingerprint, by which the scheduler's reserve cache knows that a node's figures are current.

It must cover exactly the pods that NodeResourceTopologyMatch counts, or the plugin never refreshes the node.
"""

from collections.abc import Iterable
from typing import NamedTuple

from xxhash import xxh64_hexdigest, xxh64_intdigest

from numapin.model.workloads import Pod, PodContainer, Qos, Role


class Fingerprint(NamedTuple):
    value: str
    method: str


def fingerprint(pods: Iterable[Pod], informer_mode: str) -> Fingerprint:
    """Covers the pods with exclusive resources, so that other pods cost no write.

    While the node has a pod on which the plugin's releases disagree, it covers all pods, which they define alike.
    """
    listed = [pod for pod in pods if (pod.phase == "Running" if informer_mode == "Shared" else pod.phase != "Pending")]
    if any(map(_is_disputed, listed)):
        return Fingerprint(digest((pod.namespace, pod.name) for pod in listed), "all")
    return Fingerprint(digest((pod.namespace, pod.name) for pod in listed if _counts(pod)), "with-exclusive-resources")


def digest(names: Iterable[tuple[str, str]]) -> str:
    hashes = sorted(xxh64_intdigest(name.encode(), xxh64_intdigest(namespace.encode())) for namespace, name in names)
    return "pfp0v001" + xxh64_hexdigest(b"".join(value.to_bytes(8, "little") for value in hashes))


def _counts(pod: Pod) -> bool:
    """Whether every release of the plugin takes the pod's resources for exclusive."""
    lasting = (each for each in pod.containers.values() if each.role is not Role.INIT)
    return pod.qos is Qos.GUARANTEED and any(map(_is_exclusive, lasting))


def _is_disputed(pod: Pod) -> bool:
    """v0.34 counts any extended resource. Later releases count only those that a zone lists, and no init container."""
    return not _counts(pod) and any(
        any("/" in name for name in each.requests) or (pod.qos is Qos.GUARANTEED and _is_exclusive(each))
        for each in pod.containers.values()
    )


def _is_exclusive(container: PodContainer) -> bool:
    cpu = container.requests.get("cpu", 0)
    return bool((cpu and cpu % 1000 == 0) or container.requests.get("memory") or container.resources.hugepages)
