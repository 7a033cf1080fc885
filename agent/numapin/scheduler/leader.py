"""Whether this replica leads. It does while the kube-scheduler beside it does, so there is no second election."""

import socket
import time
from datetime import datetime
from typing import NamedTuple

from numapin.kube.client import Json, KubeClient
from numapin.kube.fields import section, text

SCHEDULER_NAME = "numapin"
"""Of the chart's kube-scheduler."""


class Lease(NamedTuple):
    """That of kube-scheduler."""

    namespace: str
    name: str

    def holder(self, client: KubeClient) -> str | None:
        stored = client.find(f"/apis/coordination.k8s.io/v1/namespaces/{self.namespace}/leases/{self.name}")
        return holder_of(stored or {}, time.time())

    def is_ours(self, client: KubeClient) -> bool:
        return self.holder(client) == socket.gethostname()


def holder_of(lease: Json, now: float) -> str | None:
    """The leader's host name; None if the lease is free or has run out. kube-scheduler signs as HOST_UUID."""
    spec = section(lease, "spec")
    host, renewed = text(spec, "holderIdentity").rpartition("_")[0], text(spec, "renewTime")
    is_current = renewed and now < datetime.fromisoformat(renewed).timestamp() + spec.get("leaseDurationSeconds", 0)
    return host if host and is_current else None
