"""Carries out plans of evictions for waiting pods, one at a time."""

import random
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial

from prometheus_client import Counter

from numapin.backoff import Backoff
from numapin.kube.client import ApiError, KubeClient
from numapin.kube.threads import in_thread
from numapin.scheduler.holds import Hold, Holds, hold_of
from numapin.scheduler.listing import list_cluster
from numapin.scheduler.pod_writes import evict, is_preempting, record_event, set_condition
from numapin.scheduler.pods import ROOM_MADE, ClusterPod
from numapin.scheduler.room import MOST_NODES, Planner, Room, fits_without, may_have_room_made, may_make_way
from numapin.scheduler.view import ClusterView
from numapin.scheduler.waiting import MARK, Waiter, Waiters
from numapin.text import counted

COOLDOWN_SECONDS = 300.0
"""Before room is made again for the same pod, and before another movable pod of the same controller moves."""
_START_SECONDS = 60  # for the waiting pod to be bound and start, after the victims' grace period
_LONGEST_HOLD = 900


@dataclass
class _Search:
    """Shared by the replicas of a workload, which would all get the same answer."""

    due: float = 0.0
    backoff: Backoff = field(default_factory=lambda: Backoff(2.0, 120.0))
    forbidden_by: tuple[str, ...] = ()


class RoomMaker:
    def __init__(
        self,
        client: KubeClient,
        view: ClusterView,
        waiters: Waiters,
        holds: Holds,
        seconds: float,
        plans: Counter,
        evictions: Counter,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._client = client
        self._view = view
        self._waiters = waiters
        self._holds = holds
        self._seconds = seconds
        self._plans = plans
        self._evictions = evictions
        self._clock = clock
        self._searches: dict[str, _Search] = {}
        self._moved: dict[str, float] = {}

    def next_due(self) -> Waiter | None:
        now = self._clock()
        kinds = {waiter.pod.demand.key for waiter in self._waiters.by_uid.values()}
        self._searches = {kind: search for kind, search in self._searches.items() if kind in kinds}
        self._moved = {owner: until for owner, until in self._moved.items() if now < until}
        for waiter in self._waiters.in_order() if self._seconds else ():
            pod = self._view.waiting.get(waiter.pod.uid)
            # Without the mark, its last attempt found no node that passed kube-scheduler's own filters.
            if pod is None or MARK not in pod.unschedulable or now < waiter.since + self._seconds:
                continue
            hold, search = hold_of(pod), self._searches.setdefault(pod.demand.key, _Search())
            had_room = hold is not None and time.time() < hold.until + COOLDOWN_SECONDS
            if now >= search.due and may_have_room_made(pod) and not had_room:
                search.due = now + search.backoff.delay()
                return waiter
        return None

    async def make_room(self, waiter: Waiter, is_leader: Callable[[], bool]) -> None:
        """Raises ApiError. `is_leader` blocks, and is asked again after the search."""
        pod, search = waiter.pod, self._searches[waiter.pod.demand.key]
        room = await self._plan(pod, waiter.refused - self._holds.nodes)
        if room is None:
            self._plans.labels("none").inc()
        elif room.forbidden_by:
            self._plans.labels("forbidden").inc()
            if search.forbidden_by != room.forbidden_by:
                search.forbidden_by = room.forbidden_by
                message = f"no room is made, since these budgets forbid the evictions: {', '.join(room.forbidden_by)}"
                await in_thread(partial(record_event, self._client, pod, "NoRoomMade", message))
        elif await in_thread(is_leader) and await self._carry_out(room):
            self._plans.labels("made").inc()
            search.backoff.reset()

    async def _plan(self, pod: ClusterPod, refused: Collection[str]) -> Room | None:
        """In a large cluster each search lists some of the nodes, and some others that movable pods could go to."""
        view, moved = self._view, set(self._moved)
        promising = [name for name in refused if any(may_make_way(each, pod, moved) for each in view.pods_on(name))]
        emptying = (name for name in refused if any(each.terminating for each in view.pods_on(name)))
        if not promising or any(fits_without(view, pod, name) for name in emptying):
            return None
        held, everywhere, names = self._holds.nodes, view.node_names(), None
        if len(everywhere) > 2 * MOST_NODES:
            names = {*random.sample(promising, min(len(promising), MOST_NODES)), *random.sample(everywhere, MOST_NODES)}

        def search() -> Room | None:
            if is_preempting(self._client, pod):
                return None
            listed = list_cluster(self._client, names)
            nodes = [node for node in listed.nodes if node.name not in held]
            return Planner(listed.view, nodes, listed.budgets, moved).room(pod, refused)

        return await in_thread(search)

    async def _carry_out(self, room: Room) -> bool:
        """Evicts nobody unless the API server would evict each of them, and the node is closed to other pods first."""
        client, pod, evicted = self._client, room.pod, room.evicted
        for victim in evicted:
            await self._evict(victim, dry_run=True)
        is_waiting = pod.uid in self._waiters.by_uid and not self._waiters.by_uid[pod.uid].woken
        would_help = fits_without(self._view, pod, room.node, evicted) and not fits_without(self._view, pod, room.node)
        if not (is_waiting and would_help):
            return False  # things have changed during the search
        grace = max(victim.needs.template.pod.grace_seconds for victim in evicted)
        hold = Hold(room.node, time.time() + min(grace + _START_SECONDS, _LONGEST_HOLD))
        try:
            if not await self._store(pod, hold):
                return False
            for victim, _ in room.victims:
                if victim.priority >= pod.priority:
                    self._moved[victim.controller_uid] = self._clock() + COOLDOWN_SECONDS
                if await self._evict(victim):
                    # Its owner may have no right to know the names in another namespace.
                    whom = pod.name if pod.namespace == victim.namespace else f"the pod with uid {pod.uid}"
                    message = f"evicted from {room.node} to make room for {whom}"
                    await in_thread(partial(record_event, client, victim, "EvictedForRoom", message))
        except ApiError as error:
            if not error.outcome_unknown:  # otherwise the room may still come
                await self._store(pod, Hold(room.node, time.time()))
            raise
        message = f"evicted {counted(len(evicted), 'pod')} from {room.node}, which now takes no other pod"
        await in_thread(partial(record_event, client, pod, "RoomMade", message, "Normal"))
        return True

    async def _store(self, pod: ClusterPod, hold: Hold) -> bool:
        self._holds.put(pod.uid, hold)
        stored = await in_thread(partial(set_condition, self._client, pod, ROOM_MADE, "PodsEvicted", str(hold)))
        if not stored:
            self._holds.put(pod.uid, hold._replace(until=0))
        return stored

    async def _evict(self, pod: ClusterPod, *, dry_run: bool = False) -> bool:
        evicted = await in_thread(partial(evict, self._client, pod, dry_run=dry_run))
        self._evictions.labels("room").inc(evicted and not dry_run)
        return evicted
