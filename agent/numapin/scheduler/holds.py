"""Keeps the room that evictions make for the pod that they were made for.

The node takes no other pod until that one runs. A hold is stored as a condition of the waiting pod, so it outlasts a
restart or a change of leader, and a pod's owner cannot write one.
"""

import re
import time
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import NamedTuple

from numapin.scheduler.pod_writes import timestamp
from numapin.scheduler.pods import ClusterPod
from numapin.scheduler.view import ClusterView

CRITICAL_PRIORITY = 2_000_000_000  # system-cluster-critical
_CLOSED = "numapin: the node is kept for a pod that room was made for"
_MESSAGE = re.compile(r"Room is kept on (\S+) until (\S+)")


class Hold(NamedTuple):
    node: str
    until: float

    def __str__(self) -> str:
        return f"Room is kept on {self.node} until {timestamp(self.until)}"


def hold_of(pod: ClusterPod) -> Hold | None:
    """Its latest, which may have ended."""
    found = _MESSAGE.fullmatch(pod.room)
    try:
        return Hold(found[1], datetime.fromisoformat(found[2]).timestamp()) if found else None
    except ValueError:
        return None


class Holds:
    def __init__(self, view: ClusterView, clock: Callable[[], float] = time.time) -> None:
        self.listeners: list[Callable[[str], None]] = []
        """Hear the name of a node that is open again."""
        self._view = view
        self._clock = clock
        self._holds: dict[str, Hold] = {}
        self._stored: dict[str, str] = {}
        """The condition last seen on each pod. Only a new one replaces what `put` has said."""
        view.pod_listeners.append(self._pod_changed)
        for uid in view.pods:
            self._pod_changed(uid)

    @property
    def nodes(self) -> set[str]:
        return {hold.node for hold in self._holds.values()}

    def closed_to(self, pod: ClusterPod) -> Mapping[str, str]:
        """Pods that take nothing, and those that a node needs in order to work, are let through."""
        if pod.demand.takes_nothing or pod.controller == "DaemonSet" or pod.priority >= CRITICAL_PRIORITY:
            return {}
        return {hold.node: _CLOSED for uid, hold in self._holds.items() if uid != pod.uid}

    def put(self, uid: str, hold: Hold) -> None:
        """One that has ended opens the node."""
        before, self._holds[uid] = self._holds.get(uid), hold
        if before and before.node != hold.node:
            self._opened(before.node)
        self.expire()

    def expire(self) -> None:
        for uid in [uid for uid, hold in self._holds.items() if not self._is_in_force(uid, hold)]:
            self._opened(self._holds.pop(uid).node)

    def _is_in_force(self, uid: str, hold: Hold) -> bool:
        """It lasts beyond the bind, since a pod that is bound later may start sooner."""
        pod = self._view.pods.get(uid)
        is_due = pod is not None and pod.phase == "Pending" and pod.node in ("", hold.node) and not pod.terminating
        return is_due and self._clock() < hold.until

    def _pod_changed(self, uid: str) -> None:
        pod = self._view.pods.get(uid)
        if pod is None:
            self._stored.pop(uid, None)
        elif pod.room != self._stored.get(uid, ""):
            self._stored[uid] = pod.room
            if hold := hold_of(pod):
                self.put(uid, hold)
        if uid in self._holds:
            self.expire()

    def _opened(self, name: str) -> None:
        for listener in self.listeners:
            listener(name)
