"""The part of `numapin rebalance` that shows the scheduler's evictions, as a dry run."""

import time
from collections.abc import Callable, Sequence
from http import HTTPStatus
from itertools import islice
from typing import NamedTuple

from numapin.cli.output import show, table
from numapin.kube.client import ApiError, Json, KubeClient
from numapin.scheduler.holds import hold_of
from numapin.scheduler.listing import list_cluster, list_pods
from numapin.scheduler.pods import ClusterPod
from numapin.scheduler.refused import refusal_of
from numapin.scheduler.room import Planner, Room, is_evictable
from numapin.scheduler.waiting import MARK
from numapin.text import printable


class EvictionPlan(NamedTuple):
    rooms: Sequence[Room]
    refused: Sequence[ClusterPod]

    def as_json(self) -> Json:
        rooms = [
            {
                "pod": _name(room.pod),
                "node": room.node,
                "evict": [{"pod": _name(pod), "target": target} for pod, target in room.victims],
                "forbiddenBy": room.forbidden_by,
            }
            for room in self.rooms
        ]
        refused = [{"pod": _name(pod), "node": pod.node, "reason": refusal_of(pod)} for pod in self.refused]
        return {"rooms": rooms, "refused": refused}

    def show(self) -> None:
        if self.rooms:
            rows = (
                [_name(room.pod), room.node, _name(pod), target or "no node", ", ".join(room.forbidden_by) or "-"]
                for room in self.rooms
                for pod, target in room.victims
            )
            headers = ("WAITING", "ON", "EVICT", "WHICH THEN FITS", "FORBIDDEN BY")
            show("\nThese evictions would make room for waiting pods.\n", table(headers, rows))
        if self.refused:
            rows = ([_name(pod), pod.node, printable(refusal_of(pod))] for pod in self.refused)
            show(
                "\nThese pods are refused by their nodes, and would be replaced.\n",
                table(("EVICT", "FROM", "REFUSED"), rows),
            )


def plan_evictions(client: KubeClient, limit: int, warn: Callable[[str], None]) -> EvictionPlan:
    pending = list(list_pods(client, "status.phase=Pending"))
    refused = [pod for pod in pending if refusal_of(pod) and is_evictable(pod)][:limit]
    held = {pod.uid: hold.node for pod in pending if (hold := hold_of(pod)) and time.time() < hold.until}
    waiting = [pod for pod in pending if MARK in pod.unschedulable and pod.uid not in held]
    if not waiting:
        return EvictionPlan((), refused)
    try:
        view, nodes, budgets = list_cluster(client)
    except ApiError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        warn(f"no evictions are planned for waiting pods: {error}")
        return EvictionPlan((), refused)
    planner = Planner(view, [node for node in nodes if node.name not in held.values()], budgets)
    rooms = list(islice(planner.rooms(waiting), limit))
    for room in rooms:
        if room.pod.unchecked:
            warn(f"{_name(room.pod)} may not suit {room.node}; not checked: {', '.join(room.pod.unchecked)}")
    return EvictionPlan(rooms, refused)


def _name(pod: ClusterPod) -> str:
    return f"{pod.namespace}/{pod.name}"
