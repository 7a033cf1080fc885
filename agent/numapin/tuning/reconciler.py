"""Brings the host's settings in line with the newest snapshot, and puts back all that it changes.

- An original is stored before the first write. If it cannot be stored, the setting is not written.
- A value that numapin did not write is never replaced by an older original. It becomes the original.
- A setting is restored when no grant needs it any more, which a release also brings about. Stopping restores nothing.
- In observe mode, restores are the only writes.

Each pass compares the whole snapshot with the host, so the next one makes up for a failed write or a crash.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from numapin.errors import StoreError
from numapin.manager.ports import Event, EventKind, Snapshot
from numapin.text import printable
from numapin.tuning.changes import Changes
from numapin.tuning.driver import Driver, NodeView
from numapin.tuning.originals import Original, OriginalsStore
from numapin.tuning.problems import Problem, ProblemKind

log = logging.getLogger(__name__)

_GATHER_SECONDS = 0.5  # a pod's start is a burst of NRI events, and one pass after it serves them all
_LONGEST_CHECK_SECONDS = 10.0


class Reconciler:
    def __init__(self, drivers: Sequence[Driver], store: OriginalsStore, notify: Callable[[Event], None]) -> None:
        self._drivers = drivers
        self._store = store
        self._notify = notify
        self._originals = dict(store.load_originals())
        self._store_error: StoreError | None = None
        """Set while the store is behind `_originals`."""
        self._seen: dict[str, set[str]] = {}
        self._reported: dict[str, dict[str, str]] = {}
        """The failures of the last pass, by driver and key. One that lasts is reported once."""
        self._problems: dict[str, list[Problem]] = {}
        self._overwritten: Counter[str] = Counter()
        self._snapshot: Snapshot | None = None
        self._published = asyncio.Event()
        self._one_pass = asyncio.Lock()

    @property
    def problems(self) -> Sequence[Problem]:
        """As of each driver's last pass."""
        return [problem for problems in self._problems.values() for problem in problems]

    @property
    def overwritten(self) -> Mapping[str, int]:
        """By driver: how often another program has undone a setting since the agent started."""
        return dict(self._overwritten)

    def publish(self, snapshot: Snapshot) -> None:
        """Called while the runtime waits for a reply, so it does not look into the snapshot."""
        self._snapshot = snapshot
        self._published.set()

    async def run(self) -> None:
        await self._published.wait()
        while self._snapshot:
            self._published.clear()
            await self.reconcile()
            interval = min(self._snapshot.plan.config.rebalance.interval_seconds, _LONGEST_CHECK_SECONDS)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._published.wait(), interval)
                await asyncio.sleep(min(interval, _GATHER_SECONDS))

    async def reconcile(self) -> list[str]:
        """Makes one pass, after any that is under way. Gives what could not be restored."""
        # A thread cannot be cancelled, so the pass keeps the lock until it ends even if its caller gives up.
        return await asyncio.shield(self._pass())

    async def _pass(self) -> list[str]:
        async with self._one_pass:
            snapshot, problems = self._snapshot, []
            if snapshot is None:
                return []
            containers = snapshot.exclusive_containers
            node = NodeView(snapshot.plan, snapshot.ledger, snapshot.pods or {}, containers, snapshot.offering)
            for driver in self._drivers:
                try:
                    problems += await self._reconcile(driver, node)
                except Exception as error:
                    log.exception("tuning failed; trying again", extra={"driver": driver.name})
                    problems.append(f"the driver {driver.name} failed: {error!r}")
            return problems

    async def _reconcile(self, driver: Driver, node: NodeView) -> list[str]:
        changes = Changes(driver, self._originals.get(driver.name, {}))
        await asyncio.to_thread(changes.read, node, self._seen.get(driver.name, ()))
        self._seen[driver.name] = changes.seen
        self._save(driver, changes.originals)
        if changes.steps:
            await asyncio.to_thread(changes.write, self._store_error)
            self._save(driver, changes.originals)
        return self._report(driver, changes)

    def _save(self, driver: Driver, originals: Mapping[str, Original]) -> None:
        """Runs on the loop, like the ledger's writes, with which it shares the store's one connection."""
        if originals == self._originals.get(driver.name, {}) and not self._store_error:
            return
        self._originals = {**self._originals, driver.name: dict(originals)}
        try:
            self._store.save_originals(self._originals)
            self._store_error = None
        except StoreError as error:
            self._store_error = error

    def _report(self, driver: Driver, changes: Changes) -> list[str]:
        earlier, reported, not_restored = self._reported.get(driver.name, {}), {}, []
        problems = self._problems[driver.name] = []
        for key, error in changes.failures.items():
            if changes.is_restore(key):
                cause = error.strerror if isinstance(error, OSError) else error
                pod, message = None, printable(f"cannot restore {changes.originals[key].subject}: {cause}")
                not_restored.append(message)
                problems.append(Problem(ProblemKind.NOT_RESTORED, driver.name, message))
            elif (setting := changes.settings[key]).target:
                pod, message = setting.pod, driver.explain(error)
                problems.append(Problem(ProblemKind.FAILED, driver.name, message, frozenset([pod.uid] if pod else [])))
            else:
                continue
            reported[key] = message
            if message == earlier.get(key):
                continue
            if pod:
                self._notify(Event(EventKind.COMPROMISE, message, pod.namespace, pod.name, pod.uid))
            else:
                log.warning(message, extra={"driver": driver.name, "key": key})
        self._reported[driver.name] = reported
        return not_restored
