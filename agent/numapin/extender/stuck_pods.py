"""Sees to it that no pod is stuck for good: wakes waiting pods, and, where that is turned on, evicts pods."""

import asyncio
import logging
import time
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge

from numapin.backoff import Backoff
from numapin.cluster.pods import ClusterPod
from numapin.extender.api import Lease, evict, record_event, set_condition
from numapin.extender.evicting import RefusedPods, RoomMaker
from numapin.extender.steering import Extender
from numapin.extender.waiting import Holds, Waiters, Wake
from numapin.kube.client import ApiError, KubeClient, in_thread
from numapin.periodic import periodic

log = logging.getLogger(__name__)

RETRIED = "numapin.dev/Retried"
_WAKE_SECONDS = 0.2
_EVICT_SECONDS = 1.0
_LEASE_SECONDS = 5.0


class EvictionOptions(NamedTuple):
    """0 seconds is never."""

    evict_refused_after: float = 0
    make_room_after: float = 0
    lease: Lease | None = None
    """Without one, this replica is taken to be the only one."""


class StuckPods:
    def __init__(
        self, options: EvictionOptions, client: KubeClient, extender: Extender, registry: CollectorRegistry
    ) -> None:
        def counter(name: str, meaning: str, label: str, *values: str) -> Counter:
            made = Counter(f"numapin_scheduler_{name}", meaning, [label], registry=registry)
            for value in values:
                made.labels(value)
            return made

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(f"numapin_scheduler_{name}", meaning, registry=registry)

        self._retries = counter("retries", "Waiting pods that were woken.", "cause", "room", "restart")
        self._evictions = counter("evictions", "Pods evicted.", "cause", "refused", "room")
        self._failures = counter("failures", "Steps that failed.", "step", "retry", "evict", "lease")
        plans = counter("room_searches", "Searches for pods to evict.", "result", "made", "forbidden", "none")
        self._leader = gauge("leader", "1 in the replica that may evict pods.")

        self._client, self._lease, view = client, options.lease, extender.view
        self._evicts = bool(options.evict_refused_after or options.make_room_after)
        self._backoff, self._wake_pause, self._evict_pause = Backoff(0.5, 10.0), _WAKE_SECONDS, _LEASE_SECONDS
        holds = Holds(view)
        self._waiters = Waiters(view, holds)
        self._refused = RefusedPods(view, options.evict_refused_after)
        self._rooms = RoomMaker(
            self._client, view, self._waiters, holds, options.make_room_after, plans, self._evictions
        )
        extender.vetoes.append(holds.closed_to)
        extender.filter_listeners.append(self._waiters.filtered)
        gauge("waiting_pods", "Pods that only numapin keeps unbound.").set_function(lambda: len(self._waiters.by_uid))
        gauge("refused_pods", "Bound pods that their agent refuses.").set_function(lambda: len(self._refused.timers))
        gauge("held_nodes", "Nodes kept for a pod that room was made for.").set_function(lambda: len(holds.nodes))

    async def run(self) -> None:
        waking = periodic(self._wake_due, lambda: self._wake_pause)
        await asyncio.gather(waking, periodic(self._evict_due, lambda: self._evict_pause))

    async def _wake_due(self) -> None:
        """Needs no lease: kube-scheduler asks only the leader's extender, so no other has pods that wait."""
        failed = False
        for wake in self._waiters.due():
            if wake is None:
                await asyncio.sleep(0)
            elif failed or (failed := not await self._wake(wake)):
                self._waiters.not_woken(wake)
        if not failed:
            self._backoff.reset()
        self._wake_pause = self._backoff.delay() if failed else _WAKE_SECONDS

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

    async def _evict_due(self) -> None:
        """Spends at most a fifth of the time on searches, which compete with the replies to kube-scheduler."""
        started, self._evict_pause = time.monotonic(), _LEASE_SECONDS
        if not await in_thread(self._is_leader) or not self._evicts:
            return
        try:
            if pod := self._refused.next_due():
                await in_thread(partial(self._evict_refused, pod))
            if waiter := self._rooms.next_due():
                await self._rooms.make_room(waiter, self._is_leader)
        except ApiError as error:
            self._failed("evict", error)
        except Exception:
            self._failures.labels("evict").inc()
            raise
        finally:
            self._evict_pause = min(max(_EVICT_SECONDS, 4 * (time.monotonic() - started)), 60)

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
            message = f"evicted, so that its {pod.controller} replaces it; {pod.node} refuses it: {pod.refusal}"
            record_event(self._client, pod, "EvictedRefused", message)

    def _failed(self, step: str, error: ApiError) -> None:
        self._failures.labels(step).inc()
        log.warning("a request failed", extra={"step": step, "error": str(error)})
