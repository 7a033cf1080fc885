"""Kubernetes Events from the manager's notices. They are a courtesy: when in doubt, one is dropped."""

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import quote

from numapin.backoff import Backoff
from numapin.kube.client import ApiError, Json, KubeClient, in_thread
from numapin.kube.fields import timestamp
from numapin.manager.ports import Event, EventKind
from numapin.periodic import periodic
from numapin.text import printable

log = logging.getLogger(__name__)

PAUSE_SECONDS = 0.2
MOST_WAITING = 256
MOST_PER_SUBJECT = 20
WINDOW_SECONDS = 600.0
_MOST_SUBJECTS = 1024
_ATTEMPTS = 5
_LONGEST_MESSAGE = 1024
_LONGEST_NAME_PART = 200
_NORMAL = (EventKind.PLACED, EventKind.MOVED)
_API_VERSIONS = {"Pod": "v1", "ResourceClaim": "resource.k8s.io/v1"}


class _Window(NamedTuple):
    opened: float
    heard: set[int]
    """Hashes of the notices."""


class EventSender:
    def __init__(self, client: KubeClient, node_name: str, clock: Callable[[], float] = time.time) -> None:
        self._client = client
        self._node_name = node_name
        self._clock = clock
        self._waiting: asyncio.Queue[tuple[Event, float]] = asyncio.Queue(MOST_WAITING)
        self._windows: OrderedDict[str, _Window] = OrderedDict()
        self._last_serial = 0
        self._refused_before = False

    def notice(self, notice: Event) -> None:
        """Returns at once. Within a window a pod hears each thing once, and only so many things."""
        if not (notice.namespace and notice.name):
            return  # a sandbox that the kubelet did not make
        now = self._clock()
        heard, key = self._heard_by(notice.uid, now), hash(notice)
        if key in heard or len(heard) >= MOST_PER_SUBJECT:
            return
        heard.add(key)
        if self._waiting.full():
            self._waiting.get_nowait()
        self._waiting.put_nowait((notice, now))

    async def run(self) -> None:
        await periodic(self._send_next, PAUSE_SECONDS)

    def _heard_by(self, uid: str, now: float) -> set[int]:
        window = self._windows.get(uid)
        if window is None or now - window.opened > WINDOW_SECONDS:
            window = self._windows[uid] = _Window(now, set())
            if len(self._windows) > _MOST_SUBJECTS:
                self._windows.popitem(last=False)
        return window.heard

    async def _send_next(self) -> None:
        event = self._event(*await self._waiting.get())
        path = f"/api/v1/namespaces/{quote(event['metadata']['namespace'], '')}/events"
        backoff = Backoff(1.0, 30.0)
        for _ in range(_ATTEMPTS):
            try:
                await in_thread(partial(self._client.create, path, event))
            except ApiError as error:
                if error.outcome_unknown or error.status == HTTPStatus.TOO_MANY_REQUESTS:
                    await asyncio.sleep(error.retry_after + backoff.delay())
                    continue
                if error.status != HTTPStatus.CONFLICT:  # which means that an earlier attempt did arrive
                    level = logging.DEBUG if self._refused_before else logging.WARNING
                    log.log(level, "an Event was refused", extra={"error": str(error)})
                    self._refused_before = True
            return

    def _event(self, notice: Event, when: float) -> Json:
        self._last_serial = max(self._last_serial + 1, int(when * 1e9))
        subject = {"kind": notice.subject, "namespace": notice.namespace, "name": notice.name, "uid": notice.uid}
        subject["apiVersion"] = _API_VERSIONS[notice.subject]
        if notice.container:
            subject["fieldPath"] = f"spec.containers{{{notice.container}}}"
        kind, source = (
            "Normal" if notice.kind in _NORMAL else "Warning",
            {"component": "numapin", "host": self._node_name},
        )
        event = event_object(subject, kind, notice.kind.value, notice.message, source, self._last_serial)
        return event | {"reportingInstance": self._node_name}


def event_object(subject: Json, kind: str, reason: str, message: str, source: Json, nanoseconds: int) -> Json:
    """Returns an Event about `subject`. The time is part of its name, so no two may have the same."""
    when, name = timestamp(nanoseconds // 10**9), f"{subject['name'][:_LONGEST_NAME_PART].rstrip('.-')}.{nanoseconds:x}"
    return {
        "metadata": {"namespace": subject["namespace"], "name": name},
        "involvedObject": subject,
        "type": kind,
        "reason": reason,
        "message": printable(message)[:_LONGEST_MESSAGE],
        "source": source,
        "reportingComponent": source["component"],
        "firstTimestamp": when,
        "lastTimestamp": when,
        "count": 1,
    }
