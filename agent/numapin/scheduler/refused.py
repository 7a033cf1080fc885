"""Which pods their nodes have refused for long enough to be evicted, so that their controllers replace them."""

import time
from collections.abc import Callable
from typing import NamedTuple

from numapin.scheduler.pods import ClusterPod
from numapin.scheduler.room import is_evictable
from numapin.scheduler.view import ClusterView
from numapin.scheduler.waiting import MARK

LONGEST_WAIT = 3600.0
RETRY_SECONDS = 60.0


def refusal_of(pod: ClusterPod) -> str:
    """The agent's words, which the kubelet quotes. Empty if it has none, and for a pod that has run."""
    causes = (message.partition(MARK)[2] for message in pod.container_errors) if pod.phase == "Pending" else ()
    return next(filter(None, causes), "")


class _Timer(NamedTuple):
    due: float
    doublings: int


class RefusedPods:
    """A replacement may be refused too, so each one waits twice as long as the pod that it replaces."""

    def __init__(self, view: ClusterView, seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.timers: dict[str, _Timer] = {}
        """Of every refused pod, whether it may be evicted or not."""
        self._view = view
        self._seconds = seconds
        self._longest = max(seconds, LONGEST_WAIT)
        self._clock = clock
        self._controllers: dict[str, _Timer] = {}
        """Until when each controller's pods wait longer."""
        view.pod_listeners.append(self._pod_changed)
        for uid in view.pods:
            self._pod_changed(uid)

    def next_due(self) -> ClusterPod | None:
        """It is not due again for a while, in case its eviction fails."""
        now, pods = self._clock(), self._view.pods
        due = [uid for uid, timer in self.timers.items() if timer.due <= now and is_evictable(pods[uid])]
        if not due or not self._seconds:
            return None
        uid = min(due, key=self.timers.__getitem__)
        doublings = self.timers[uid].doublings
        self.timers[uid] = _Timer(now + max(RETRY_SECONDS, self._wait(doublings + 1)), doublings + 1)
        self._controllers = {owner: timer for owner, timer in self._controllers.items() if now < timer.due}
        self._controllers[pods[uid].controller_uid] = _Timer(now + 2 * self._longest, doublings + 1)
        return pods[uid]

    def _wait(self, doublings: int) -> float:
        return min(self._seconds * (1 << min(doublings, 32)), self._longest)

    def _pod_changed(self, uid: str) -> None:
        pod = self._view.pods.get(uid)
        if pod is None or not refusal_of(pod):
            self.timers.pop(uid, None)
        elif uid not in self.timers:
            now, earlier = self._clock(), self._controllers.get(pod.controller_uid)
            doublings = earlier.doublings if earlier and now < earlier.due else 0
            self.timers[uid] = _Timer(now + self._wait(doublings), doublings)
