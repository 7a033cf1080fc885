"""Sees to it that no pod is stuck for good: wakes waiting pods, and, where that is turned on, evicts pods."""

import asyncio
import logging
import time
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

from prometheus_client import Counter, Gauge

from numapin.backoff import Backoff
from numapin.kube.client import ApiError
from numapin.kube.threads import in_thread
from numapin.scheduler.holds import Holds
from numapin.scheduler.leader import Lease
from numapin.scheduler.pod_writes import evict, record_event, set_condition
from numapin.scheduler.pods import ClusterPod
from numapin.scheduler.refused import RefusedPods, refusal_of
from numapin.scheduler.room_maker import RoomMaker
from numapin.scheduler.service import Service
from numapin.scheduler.waiting import Waiters, Wake

log = logging.getLogger(__name__)

RETRIED = "numapin.dev/Retried"
_WAKE_SECONDS = 0.2
_EVICT_SECONDS = 1.0
_LEASE_SECONDS = 5.0


class Options(NamedTuple):
    """0 seconds is never."""

    evict_refused_after: float = 0
    make_room_after: float = 0
    lease: Lease | None = None
    """Without one, this replica is taken to be the only one."""


async def run(options: Options, service: Service) -> None:
    stuck = StuckPods(options, service)
    await asyncio.gather(stuck.keep_waking(), stuck.keep_evicting())


class StuckPods:
    def __init__(self, options: Options, service: Service) -> None:
        def counter(name: str, meaning: str, label: str, *values: str) -> Counter:
            made = Counter(f"numapin_scheduler_{name}", meaning, [label], registry=service.registry)
            for value in values:
                made.labels(value)
            return made

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(f"numapin_scheduler_{name}", meaning, registry=service.registry)

        self._retries = counter("retries", "Waiting pods that were woken.", "cause", "room", "restart")
        self._evictions = counter("evictions", "Pods evicted.", "cause", "refused", "room")
        self._failures = counter("failures", "Steps that failed.", "step", "retry", "evict", "lease")
        plans = counter("room_searches", "Searches for pods to evict.", "result", "made", "forbidden", "none")
        self._leader = gauge("leader", "1 in the replica that may evict pods.")

        self._client, self._lease, view = service.client, options.lease, service.view
        self._evicts = bool(options.evict_refused_after or options.make_room_after)
        holds = Holds(view)
        self._waiters = Waiters(view, holds)
        self._refused = RefusedPods(view, options.evict_refused_after)
        self._rooms = RoomMaker(
            self._client, view, self._waiters, holds, options.make_room_after, plans, self._evictions
        )
        service.extender.vetoes.append(holds.closed_to)
        service.extender.filter_listeners.append(self._waiters.filtered)
        gauge("waiting_pods", "Pods that only numapin keeps unbound.").set_function(lambda: len(self._waiters.by_uid))
        gauge("refused_pods", "Bound pods that their agent refuses.").set_function(lambda: len(self._refused.timers))
        gauge("held_nodes", "Nodes kept for a pod that room was made for.").set_function(lambda: len(holds.nodes))

    async def keep_waking(self) -> None:
        """Needs no lease: kube-scheduler asks only the leader's extender, so no other has pods that wait."""
        backoff = Backoff(0.5, 10.0)
        while True:
            failed = False
            for wake in self._waiters.due():
                if wake is None:
                    await asyncio.sleep(0)
                elif failed or (failed := not await self._wake(wake)):
                    self._waiters.not_woken(wake)
            if not failed:
                backoff.reset()
            await asyncio.sleep(backoff.delay() if failed else _WAKE_SECONDS)

    async def _wake(self, wake: Wake) -> bool:
        """Any change to a pod that an extender refused makes kube-scheduler try it again."""
        reason, what = ("NodeHasRoom", f"{wake.node} had room") if wake.node else ("Restarted", "numapin restarted")
        message = f"{what} at {datetime.now(UTC).isoformat(timespec='milliseconds')}"  # so it always is a change
        nominated = wake.node if wake.nominate else None
        try:
            await in_thread(partial(set_condition, self._client, wake.pod, RETRIED, reason, message, nominated))
        except ApiError as error:
            self._failed("retry", error)
            return False
        self._retries.labels("room" if wake.node else "restart").inc()
        return True

    async def keep_evicting(self) -> None:
        """Spends at most a fifth of the time on searches, which compete with the replies to kube-scheduler."""
        while True:
            started = time.monotonic()
            if not await in_thread(self._is_leader) or not self._evicts:
                await asyncio.sleep(_LEASE_SECONDS)
                continue
            try:
                if pod := self._refused.next_due():
                    await in_thread(partial(self._evict_refused, pod))
                if waiter := self._rooms.next_due():
                    await self._rooms.make_room(waiter, self._is_leader)
            except ApiError as error:
                self._failed("evict", error)
            except Exception:  # one odd pod must not stop the steering of all others
                self._failures.labels("evict").inc()
                log.exception("cannot plan evictions")
            await asyncio.sleep(min(max(_EVICT_SECONDS, 4 * (time.monotonic() - started)), 60))

    def _is_leader(self) -> bool:
        try:
            leads = self._lease is None or self._lease.is_ours(self._client)
        except ApiError as error:
            self._failed("lease", error)
            leads = False
        self._leader.set(leads)
        return leads

    def _evict_refused(self, pod: ClusterPod) -> None:
        if evict(self._client, pod):
            self._evictions.labels("refused").inc()
            message = f"evicted, so that its {pod.controller} replaces it; {pod.node} refuses it: {refusal_of(pod)}"
            record_event(self._client, pod, "EvictedRefused", message)

    def _failed(self, step: str, error: ApiError) -> None:
        self._failures.labels(step).inc()
        log.warning("a request failed", extra={"step": step, "error": str(error)})
