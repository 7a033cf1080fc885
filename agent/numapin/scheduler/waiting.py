"""The pods that only numapin keeps waiting, and which of them a node has room for by now.

kube-scheduler does not watch NodeResourceTopology objects, so left alone it would try such a pod again only after five
minutes. The nodes that the extender refused had passed all of kube-scheduler's own filters, so nothing here needs to
know about taints, affinity or volumes.
"""

import random
import sys
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from numapin.scheduler.holds import Holds
from numapin.scheduler.pods import ClusterPod
from numapin.scheduler.view import ClusterView

MARK = "numapin: "
"""Starts every reason that the extender or an agent gives."""
MOST_PER_NODE = 8  # woken at a time. The node is looked at again, when they may have taken its room
MOST_NOMINATIONS = 10
_NOMINATION_SECONDS = 300.0
_SMALLEST_SAMPLE = 100  # kube-scheduler looks for at least this many nodes that pass its own filters


@dataclass
class Waiter:
    pod: ClusterPod
    since: float
    refused: set[str] = field(default_factory=set)
    sampled: bool = False
    """kube-scheduler stopped once it had enough nodes, so others may pass its filters too."""
    woken: bool = False
    """Its next attempt is due."""
    nominated: dict[str, float] = field(default_factory=dict)
    """The nodes beyond the sample that it was lately woken for, and when."""


class Wake(NamedTuple):
    pod: ClusterPod
    node: str = ""
    nominate: bool = False


class Waiters:
    def __init__(self, view: ClusterView, holds: Holds, clock: Callable[[], float] = time.monotonic) -> None:
        self.by_uid: dict[str, Waiter] = {}
        self._view = view
        self._holds = holds
        self._clock = clock
        self._changed_nodes: set[str] = set()
        self._unsearched: set[str] = set()
        """The pods for which no node beyond their sample has been asked yet."""
        self._unknown = {uid for uid, pod in view.waiting.items() if MARK in pod.unschedulable}
        """An earlier process refused them. Another attempt shows on which nodes."""
        view.pod_listeners.append(self._pod_changed)
        view.node_listeners.append(self._changed_nodes.add)
        holds.listeners.append(self._changed_nodes.add)

    def filtered(self, pod: ClusterPod, passed: Sequence[str], refused: Mapping[str, str]) -> None:
        self._unknown.discard(pod.uid)
        if passed or not refused:
            self.by_uid.pop(pod.uid, None)
            return
        waiter = self.by_uid.setdefault(pod.uid, Waiter(pod, self._clock()))
        waiter.pod, waiter.refused, waiter.woken = pod, set(map(sys.intern, refused)), False
        waiter.sampled = len(refused) >= _SMALLEST_SAMPLE
        if waiter.sampled:
            self._unsearched.add(pod.uid)

    def in_order(self) -> list[Waiter]:
        """Highest priority first, and without those whose next attempt is due."""
        asleep = (waiter for waiter in self.by_uid.values() if not waiter.woken)
        return sorted(asleep, key=lambda waiter: (-waiter.pod.priority, waiter.since))

    def not_woken(self, wake: Wake) -> None:
        """The write failed, so the next round tries again."""
        if waiter := self.by_uid.get(wake.pod.uid):
            waiter.woken = False
            waiter.nominated.pop(wake.node, None)
            self._changed_nodes.add(wake.node)
        elif wake.pod.uid in self._view.waiting:
            self._unknown.add(wake.pod.uid)

    def due(self) -> Iterator[Wake | None]:
        """Gives None after each dry run, where the caller may let other work go on."""
        self._holds.expire()
        waiting = self._view.waiting
        unknown, self._unknown = self._unknown, set()
        yield from (Wake(waiting[uid]) for uid in unknown if uid in waiting)
        # A refusal may come before the watch shows the pod, or after it has shown it gone.
        for uid in [uid for uid, each in self.by_uid.items() if uid not in waiting and self._clock() > each.since + 60]:
            self._pod_changed(uid)
        changed, unsearched = set(self._changed_nodes), set(self._unsearched)
        self._changed_nodes.clear()
        self._unsearched.clear()
        woken = Counter[str]()
        roomy: dict[tuple[object, bool], list[str]] = {}
        for waiter in self.in_order() if changed or unsearched else ():
            pod, everywhere = waiter.pod, waiter.pod.uid in unsearched
            kind = pod.uid if pod.claims else pod.demand, everywhere
            if not waiter.sampled:
                names = yield from self._with_room(pod, changed & waiter.refused)
            elif kind in roomy:
                names = roomy[kind]
            else:
                names = roomy[kind] = yield from self._with_room(
                    pod, self._view.node_names() if everywhere else changed
                )
            if wake := self._wake(pod, waiter, [name for name in names if woken[name] < MOST_PER_NODE]):
                woken[wake.node] += 1
                self._changed_nodes.add(wake.node)
                yield wake

    def _with_room(self, pod: ClusterPod, names: Iterable[str]) -> Generator[None, None, list[str]]:
        found = []
        for name in names:
            if not self._view.refusal(pod, name):
                found.append(name)
            yield None
        return found

    def _wake(self, pod: ClusterPod, waiter: Waiter, names: Sequence[str]) -> Wake | None:
        """A node beyond the sample may fail kube-scheduler's filters, so only a few of those are tried."""
        closed, now = self._holds.closed_to(pod), self._clock()
        names = [name for name in names if name not in closed]
        if known := [name for name in names if name in waiter.refused]:
            name = min(known)
        else:
            waiter.nominated = {name: at for name, at in waiter.nominated.items() if now < at + _NOMINATION_SECONDS}
            untried = [name for name in names if name not in waiter.nominated]
            if not untried or len(waiter.nominated) >= MOST_NOMINATIONS:
                return None
            waiter.nominated[name := random.choice(untried)] = now
        waiter.woken = True
        # kube-scheduler withdraws a nomination that came to nothing only when it tries to preempt.
        return Wake(pod, name, nominate=waiter.sampled and pod.may_preempt)

    def _pod_changed(self, uid: str) -> None:
        if uid not in self._view.waiting:
            self.by_uid.pop(uid, None)
            self._unsearched.discard(uid)
