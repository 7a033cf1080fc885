"""What the scheduler writes about pods, apart from Bindings. Each call blocks, and may raise ApiError."""

import logging
import time
from datetime import UTC, datetime
from http import HTTPStatus

from numapin.kube.client import ApiError, Json, KubeClient
from numapin.kube.fields import section, sections
from numapin.scheduler.pods import ClusterPod
from numapin.text import printable

log = logging.getLogger(__name__)

_ATTEMPTS = 3
_LONGEST_MESSAGE = 1024
_LONGEST_NAME_PART = 200


def set_condition(
    client: KubeClient, pod: ClusterPod, kind: str, reason: str, message: str, nominate: str | None = None
) -> bool:
    """False if the pod is bound or gone. A nomination that kube-scheduler's preemption has made is kept."""
    now = timestamp(time.time())
    condition = {"type": kind, "status": "True", "reason": reason, "message": message, "lastTransitionTime": now}
    attempts = _ATTEMPTS
    while True:
        stored = client.find(_path(pod))
        if stored is None or stored["metadata"]["uid"] != pod.uid or stored["spec"].get("nodeName"):
            return False
        others = [each for each in sections(section(stored, "status"), "conditions") if each.get("type") != kind]
        status: Json = {"conditions": [*others, condition]}
        if nominate and not section(stored, "status").get("nominatedNodeName"):
            status["nominatedNodeName"] = nominate
        try:
            version = {"resourceVersion": stored["metadata"]["resourceVersion"]}
            client.patch(f"{_path(pod)}/status", {"metadata": version, "status": status})
            return True
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT or not (attempts := attempts - 1):
                raise


def is_preempting(client: KubeClient, pod: ClusterPod) -> bool:
    """Whether kube-scheduler has nominated a node for it, and so may be evicting pods there. This only reads."""
    return bool(section(client.find(_path(pod)) or {}, "status").get("nominatedNodeName"))


def evict(client: KubeClient, pod: ClusterPod, *, dry_run: bool = False) -> bool:
    """False if it has gone already. The API server checks its budget, and that no namesake has taken its place."""
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"namespace": pod.namespace, "name": pod.name},
        "deleteOptions": {"preconditions": {"uid": pod.uid}},
    }
    try:
        client.create(f"{_path(pod)}/eviction", eviction, **({"dryRun": "All"} if dry_run else {}))
    except ApiError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
        return False
    return True


def record_event(client: KubeClient, pod: ClusterPod, reason: str, message: str, kind: str = "Warning") -> None:
    """Also logs it. An Event that cannot be stored raises nothing."""
    log.info(reason, extra={"pod": f"{pod.namespace}/{pod.name}", "detail": message})
    now = timestamp(time.time())
    event = {
        "metadata": {"name": f"{pod.name[:_LONGEST_NAME_PART].rstrip('.-')}.{time.time_ns():x}"},
        "involvedObject": {
            "apiVersion": "v1",
            "kind": "Pod",
            "namespace": pod.namespace,
            "name": pod.name,
            "uid": pod.uid,
        },
        "type": kind,
        "reason": reason,
        "message": printable(message)[:_LONGEST_MESSAGE],
        "source": {"component": "numapin-scheduler"},
        "reportingComponent": "numapin-scheduler",
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
    try:
        client.create(f"/api/v1/namespaces/{pod.namespace}/events", event)
    except ApiError as error:
        log.warning("cannot store an Event", extra={"error": str(error)})


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _path(pod: ClusterPod) -> str:
    return f"/api/v1/namespaces/{pod.namespace}/pods/{pod.name}"
