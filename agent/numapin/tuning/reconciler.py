"""Brings the host's settings in line with the newest snapshot, and puts back all that it changes.

- An original is stored before the first write. If it cannot be stored, the setting is not written.
- A value that numapin did not write is never replaced by an older original. It becomes the original.
- A setting is restored when no grant needs it any more, which a release also brings about. Stopping restores nothing.
- In observe mode, restores are the only writes.

Each pass compares the whole snapshot with the host, so the next one makes up for a failed write or a crash.
"""

import asyncio
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from numapin.errors import StoreError
from numapin.manager.ports import Event, Snapshot
from numapin.tuning.changes import Changes, History
from numapin.tuning.driver import Driver, NodeView
from numapin.tuning.originals import Original, OriginalsStore
from numapin.tuning.problems import Problem, ProblemKind
from numapin.tuning.reports import Reports

log = logging.getLogger(__name__)

_GATHER_SECONDS = 0.5  # a pod's start is a burst of NRI events, and one pass after it serves them all
_LONGEST_CHECK_SECONDS = 10.0
_MOST_ATTEMPTS = 4
_MOST_SKIPS = 11  # in a row, so an idle node has a whole pass every two minutes


class Reconciler:
    def __init__(self, drivers: Sequence[Driver], store: OriginalsStore, notify: Callable[[Event], None]) -> None:
        self._drivers = drivers
        self._store = store
        self._notify = notify
        self._originals = dict(store.load_originals())
        self._store_error: StoreError | None = None
        """Set while the store is behind `_originals`."""
        self._histories: dict[str, History] = defaultdict(History.empty)
        self._reports: dict[str, Reports] = {}
        self._fingerprints: dict[str, tuple[object, int]] = {}
        """By driver: the one from before its last pass, and the passes that have left it out since."""
        self._overwritten: Counter[str] = Counter()
        self._snapshot: Snapshot | None = None
        self._published = asyncio.Event()
        self._one_pass = asyncio.Lock()

    @property
    def problems(self) -> Sequence[Problem]:
        """As of each driver's last pass."""
        return [problem for reports in self._reports.values() for problem in reports.problems]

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
            await self.reconcile(may_skip=True)
            interval = min(self._snapshot.plan.config.rebalance.interval_seconds, _LONGEST_CHECK_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(interval):
                    await self._published.wait()
                await asyncio.sleep(min(interval, _GATHER_SECONDS))

    async def reconcile(self, *, may_skip: bool = False) -> list[str]:
        """Makes one pass, after any that is under way. Gives what could not be restored."""
        # A thread cannot be cancelled, so the pass keeps the lock until it ends even if its caller gives up.
        return await asyncio.shield(self._pass(may_skip))

    def reconcile_now(self, driver: Driver, node: NodeView) -> tuple[Mapping[str, OSError | StoreError], list[str]]:
        """One pass on the loop, for a driver that a reply waits for and that is in no other pass.

        Gives the failures by key, and what could not be restored.
        """
        changes = Changes(driver, self._originals.get(driver.name, {}), self._histories[driver.name])
        changes.read(node)
        self._histories[driver.name] = changes.history
        self._save(driver, changes.originals)
        changes.write(self._store_error)
        self._save(driver, changes.originals)
        return changes.failures, self._report(driver, node, changes)

    def has_originals(self, driver: Driver) -> bool:
        return bool(self._originals.get(driver.name))

    async def _pass(self, may_skip: bool) -> list[str]:
        async with self._one_pass:
            snapshot, problems = self._snapshot, []
            if snapshot is None:
                return []
            containers, pods = snapshot.exclusive_containers, snapshot.pods or {}
            node = NodeView(snapshot.plan, snapshot.ledger, pods, containers, snapshot.offering, snapshot.node)
            for driver in self._drivers:
                try:
                    if not (may_skip and await self._is_unchanged(driver, node)):
                        problems += await self._reconcile(driver, node)
                except Exception as error:
                    self._fingerprints.pop(driver.name, None)
                    log.exception("tuning failed; trying again", extra={"driver": driver.name})
                    problems.append(f"the driver {driver.name} failed: {error!r}")
            return problems

    async def _is_unchanged(self, driver: Driver, node: NodeView) -> bool:
        earlier, skips = self._fingerprints.pop(driver.name, (None, 0))
        if not self.has_originals(driver) or self._store_error or driver.name not in self._reports:
            return False
        now = await asyncio.to_thread(driver.fingerprint, node)
        is_unchanged = now is not None and now == earlier and skips < _MOST_SKIPS
        is_unchanged &= not self._reports[driver.name].has_failures
        self._fingerprints[driver.name] = now, skips + 1 if is_unchanged else 0
        return is_unchanged

    async def _reconcile(self, driver: Driver, node: NodeView) -> list[str]:
        for _ in range(_MOST_ATTEMPTS):
            changes = await self._attempt(driver, node)
            if not any(map(driver.has_alternative, changes.failures.values())):
                break
        await asyncio.to_thread(changes.diagnose, node)
        return self._report(driver, node, changes)

    async def _attempt(self, driver: Driver, node: NodeView) -> Changes:
        changes = Changes(driver, self._originals.get(driver.name, {}), self._histories[driver.name])
        await asyncio.to_thread(changes.read, node)
        self._histories[driver.name] = changes.history
        self._overwritten[driver.name] += changes.overwritten
        self._save(driver, changes.originals)
        if changes.steps:
            await asyncio.to_thread(changes.write, self._store_error)
            self._save(driver, changes.originals)
        if any(step.key not in changes.failures for step in changes.steps):
            self._fingerprints.pop(driver.name, None)  # someone may put back the very values that it showed
        return changes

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

    def _report(self, driver: Driver, node: NodeView, changes: Changes) -> list[str]:
        reports = self._reports.setdefault(driver.name, Reports(driver, self._notify))
        reports.update(node, changes)
        return [problem.message for problem in reports.problems if problem.kind is ProblemKind.NOT_RESTORED]
