"""Watches what really happens on the node, and tells the manager.

Each tick takes one `Sample`, and runs the checks that are due on it. A check reads files on a thread, so no NRI reply
waits for them, and allows for the manager having moved on by the time the reading is back.

The monitor sleeps until a check is due, which on a quiet node is every 10 s. A new grant brings a tick sooner.
"""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Iterator, Reversible
from time import monotonic
from typing import cast

from numapin.host.paths import HostPaths
from numapin.manager.cache import ContainerEntry
from numapin.manager.manager import ResourceManager
from numapin.manager.ports import Event, Snapshot
from numapin.monitor.drift import DriftWatch
from numapin.monitor.lending import LoanWatch
from numapin.monitor.load import LoadWatch
from numapin.monitor.noise import NoiseWatch
from numapin.monitor.policies import PolicyWatch
from numapin.monitor.rebalancer import Balance
from numapin.monitor.sample import Sample
from numapin.monitor.waiting import WaitWatch
from numapin.monitor.widening import WideningWatch
from numapin.periodic import periodic
from numapin.problems import Problem, ProblemKind

log = logging.getLogger(__name__)

_Check = Callable[[Sample], Awaitable[None]]

_TICK_SECONDS = 1.0
_MEMORY_SECONDS = 2.0
_CHECK_SECONDS = 10.0


class Monitor:
    def __init__(
        self, manager: ResourceManager, paths: HostPaths, notify: Callable[[Event], None] = lambda _event: None
    ) -> None:
        self._manager = manager
        self._sample = Sample(manager, paths)
        self._last_run: dict[str, float] = {}
        self.waits = WaitWatch()
        self._load = LoadWatch(manager, self.waits)
        self.drift = DriftWatch(manager, notify)
        self.policies = PolicyWatch(manager, notify)
        self.noise = NoiseWatch(manager, paths)
        self._loans = LoanWatch(manager, self.waits, notify)
        self._widening = WideningWatch(manager, self.waits)
        self._seen = manager.node
        """As the last tick found it."""
        self._wake = asyncio.Event()
        self._alarm: asyncio.TimerHandle | None = None
        self._errors: dict[str, str] = {}
        """The checks whose last run raised an error."""

    @property
    def balance(self) -> Balance | None:
        """None until the load has been measured, and while the rebalancer is off."""
        return self._load.balance

    def problems(self) -> Iterator[Problem]:
        yield from (Problem(ProblemKind.MONITOR, f"{name} failed: {error}") for name, error in self._errors.items())
        if not self._manager.pinning_enabled:
            return
        for container_id, what in self.drift.confined.items():
            if entry := self._manager.container(container_id):
                yield Problem(ProblemKind.CONFINED, f"{entry.full_name} {what}")
        for container_id, verdict in self.policies.verdicts.items():
            if verdict and (entry := self._manager.container(container_id)):
                yield Problem(ProblemKind.NOT_APPLIED, f"{entry.full_name}: {verdict}")
        for group, tally in self.noise.tallies.items():
            recent = tally.recent
            if recent.throttled_seconds and (entry := self._manager.container(min(group.containers).id)):
                lost = f"{recent.throttled_seconds:.2f} s in the last {recent.seconds:.0f} s"
                yield Problem(ProblemKind.THROTTLED, f"{entry.full_name} was throttled on its own CPUs for {lost}")

    def publish(self, snapshot: Snapshot) -> None:
        """Brings a tick soon, but late enough to serve all events of a pod's start. A plain shared pod needs none."""
        node, seen = snapshot.node, self._seen
        if node.mode.released:
            return
        self.waits.note_creation(next(reversed(cast(Reversible[ContainerEntry], self._manager.containers())), None))
        is_same = node.ledger is seen.ledger and node.plan is seen.plan and node.mode is seen.mode
        if self._alarm is None and not (is_same and node.loans is seen.loans and node.confined is seen.confined):
            self._alarm = asyncio.get_running_loop().call_later(_MEMORY_SECONDS, self._wake.set)

    async def run(self) -> None:
        await periodic(self.tick, self.pause, self._wake)

    def pause(self) -> float:
        """Returns the seconds until a check is due."""
        if not self._manager.synchronized or self._manager.released:
            return _CHECK_SECONDS if self._manager.released else _TICK_SECONDS
        waits, now = self._checks(), monotonic()
        if not self._load.is_memory_urgent:
            del waits[self._load.watch_memory]
        return max(
            0, min(self._last_run.get(each.__qualname__, now) + wait for each, wait in waits.items() if wait) - now
        )

    def _checks(self) -> dict[_Check, float]:
        """Returns each check with the seconds between its runs. One with 0 runs in every tick, and asks for none."""
        # Drift must be the first to read cpusets, and noise the first to read CPU time: an earlier reading misleads.
        longest_waits: dict[_Check, float] = {
            self._load.watch_memory: _MEMORY_SECONDS,
            self.drift.check: _CHECK_SECONDS,
            self.policies.check: _CHECK_SECONDS,
            self._end_vanished_pods: _CHECK_SECONDS,
            self.noise.measure_if_due: 0,
            self.waits.check: 0,
            self._loans.check: _TICK_SECONDS if self._loans.is_urgent else 0,
            self._widening.check: _CHECK_SECONDS,
            self._load.rebalance: math.inf,
        }
        interval = self._manager.plan.config.rebalance.interval_seconds
        return {check: min(seconds, interval) for check, seconds in longest_waits.items()}

    async def tick(self) -> None:
        if self._alarm:
            self._alarm.cancel()
            self._alarm = None
        self._sample, manager = self._sample.next(), self._manager
        sample, self._seen = self._sample, manager.node
        for check, wait in self._checks().items():
            name = check.__qualname__
            if not manager.synchronized or manager.released or not sample.is_due(self._last_run.get(name), wait):
                continue
            self._last_run[name] = sample.time
            try:
                await check(sample)
                self._errors.pop(name, None)
            except Exception as error:
                if self._errors.get(name) != repr(error):
                    log.exception("the monitor failed; trying again", extra={"part": name})
                self._errors[name] = repr(error)
            await asyncio.sleep(0)  # on a large node each check takes milliseconds, which a reply need not wait for

    async def _end_vanished_pods(self, sample: Sample) -> None:
        """A runtime that restarts can lose the event that a sandbox has stopped, and its CPUs would stay granted."""
        holders = {owner.pod_uid for owner in self._manager.ledger.containers}
        idle = [sandbox for sandbox in self._manager.idle_pods() if sandbox.uid in holders]
        if not idle:
            return
        gone = await asyncio.to_thread(lambda: {each.id for each in idle if sample.cgroups.is_gone(each.cgroup_parent)})
        for pod in self._manager.idle_pods():
            if pod.id in gone:
                log.info("a pod's cgroup is gone; freeing its CPUs", extra={"pod": f"{pod.namespace}/{pod.name}"})
                self._manager.sandbox_stopped(pod.id)
