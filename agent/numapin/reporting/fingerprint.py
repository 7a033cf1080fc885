"""The pod fingerprint, by which the scheduler's reserve cache knows that a node's figures are current."""

from collections.abc import Iterable

from xxhash import xxh64_hexdigest, xxh64_intdigest

from numapin.policy.workloads import Pod, PodContainer, Qos, Role

METHOD = "with-exclusive-resources"


def fingerprint(pods: Iterable[Pod]) -> str:
    return digest((pod.namespace, pod.name) for pod in pods if _counts(pod))


def digest(names: Iterable[tuple[str, str]]) -> str:
    hashes = sorted(xxh64_intdigest(name.encode(), xxh64_intdigest(namespace.encode())) for namespace, name in names)
    return "pfp0v001" + xxh64_hexdigest(b"".join(value.to_bytes(8, "little") for value in hashes))


def _counts(pod: Pod) -> bool:
    """The scheduler's rule, not numapin's. It also counts extended resources that a zone lists, but none does."""
    if pod.phase != "Running" or pod.qos is not Qos.GUARANTEED:
        return False
    return any(_is_exclusive(each) for each in pod.containers.values() if each.role is not Role.INIT)


def _is_exclusive(container: PodContainer) -> bool:
    cpu = container.requests.get("cpu", 0)
    return bool((cpu and cpu % 1000 == 0) or container.requests.get("memory") or container.resources.hugepages)
