"""Brings the host's settings in line with the newest snapshot, and puts back all that it changes.

- An original is stored before the first write. If it cannot be stored, the setting is not written.
- A value that numapin did not write is never replaced by an older original. It becomes the original.
- A setting is restored when no grant needs it any more, which a release also brings about. Stopping restores nothing.
- In observe mode, restores are the only writes.

Each pass compares the whole snapshot with the host, so the next one makes up for a failed write or a crash.
"""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from numapin.errors import StoreError
from numapin.manager.ports import Event, EventKind, Snapshot
from numapin.model.workloads import Sandbox
from numapin.periodic import periodic
from numapin.problems import Problem, ProblemKind
from numapin.text import printable
from numapin.tuning.driver import Change, Driver, NodeView, Original, OriginalsStore, Outcome, Setting, restored

log = logging.getLogger(__name__)

_GATHER_SECONDS = 0.5  # a pod's start is a burst of NRI events, and one pass after it serves them all
_LONGEST_CHECK_SECONDS = 10.0
_MOST_ATTEMPTS = 4
_RETURNING_SECONDS = 600  # a setting that is undone twice within this time has a rival
_LEFT_OUT = (ProblemKind.POD_QUOTA, ProblemKind.NOT_MOUNTED)  # by the install, so no pod gets an Event
_FAILURES = (ProblemKind.HOST_SETTING, ProblemKind.NOT_RESTORED, *_LEFT_OUT)
_MOST_SKIPS = 11  # in a row, so an idle node has a whole pass every two minutes


class History(NamedTuple):
    """What a pass leaves for the next one, by key. It is not stored."""

    seen: set[str]
    """The keys that have been read."""
    left: dict[str, str]
    """The value last written, or found to be the target."""
    undone: dict[str, tuple[float, ...]]
    """The last two times when another program undid the setting."""

    @classmethod
    def empty(cls) -> "History":
        return cls(set(), {}, {})


class Changes:
    """The host I/O of one pass over one driver: `read`, and then, once the originals are stored, `write`."""

    def __init__(self, driver: Driver, originals: Mapping[str, Original], history: History) -> None:
        self._driver = driver
        self._earlier = history
        self._targets: dict[str, str] = {}
        self.originals = dict(originals)
        """What the store should hold. After `read` it is right for a crash at any point of `write`."""
        self.settings: Mapping[str, Setting] = {}
        self.steps: Sequence[Change] = ()
        self.history = History.empty()
        self.failures: dict[str, OSError | StoreError] = {}
        self.diagnoses: Mapping[str, Problem | None] = {}
        self.overwritten = 0

    def read(self, node: NodeView) -> None:
        """Compares the host with what the node needs, and plans the writes."""
        self.settings = self._driver.settings(node, self.originals)
        keys = dict.fromkeys((*self.settings, *self.originals))
        seen, left, undone = self._earlier
        lately = time.monotonic() - _RETURNING_SECONDS
        self.history = History(
            seen & keys.keys(),
            {key: value for key, value in left.items() if key in keys},
            {key: times for key, times in undone.items() if key in self.settings and times[0] > lately},
        )
        changes = []
        for key in keys:
            try:
                if change := self._compare(key, node.offering):
                    changes.append(change)
            except OSError as error:
                self.failures[key] = error
        self.steps = self._driver.order(changes)
        for key, _, after in self.steps:
            original = self.originals[key]
            if after != original.value and after not in original.ours:
                self.originals[key] = original._replace(ours=(*original.ours, after))

    def write(self, store_error: StoreError | None) -> None:
        """If the originals could not be stored, only restores are written."""
        for step in self.steps:
            if step.key in self.failures or step.key not in self.originals:
                continue
            if store_error and step.after != self.originals[step.key].value:
                self.failures[step.key] = store_error
                continue
            try:
                self._write(step)
            except OSError as error:
                self.failures[step.key] = error

    def diagnose(self, node: NodeView) -> None:
        failures = {key: error for key, error in self.failures.items() if not self.is_restore(key)}
        returning = {key for key, times in self.history.undone.items() if len(times) > 1}
        self.diagnoses = dict(self._driver.diagnose(node, Outcome(failures, returning)))

    def is_restore(self, key: str) -> bool:
        original, setting = self.originals.get(key), self.settings.get(key)
        return original is not None and (
            setting is None or setting.target is restored or self._targets.get(key) == original.value
        )

    def _compare(self, key: str, may_change: bool) -> Change | None:
        current = self._driver.read(key)
        if current is None:
            self.originals.pop(key, None)
            self.history.seen.discard(key)
            self.history.left.pop(key, None)
            return None
        self.history.seen.add(key)
        original, setting = self._original(key, current), self.settings.get(key)
        left, lags = self.history.left.get(key), self._driver.lags
        if setting is None:
            target = original.value
        elif setting.target and (may_change or setting.target is restored):
            target = setting.target(original.value)
        elif lags and original.ours:
            return None
        else:
            target = current
        self.originals[key], self._targets[key] = original, target
        # Where writes lag, the right value proves nothing: an earlier write may be about to replace it.
        if current == target and not (lags and original.ours and left != target):
            self._settle(key)
            return None
        if left not in (None, current) and not original.ours:
            self.overwritten += 1
            self.history.undone[key] = (*self.history.undone.get(key, ())[-1:], time.monotonic())
            del self.history.left[key]
        return Change(key, current, target)

    def _original(self, key: str, current: str) -> Original:
        known, setting = self.originals.get(key), self.settings.get(key)
        # A stored guess is replaced, because the driver may know more by now.
        if setting and setting.guess and (known.guessed if known else key not in self._earlier.seen):
            known = setting.guess
        if known and self._driver.lags and current in (known.value, *known.ours):
            return known
        if known and current in known.ours:
            return known if len(known.ours) == 1 else known._replace(ours=(current,))
        # Someone else wrote this value, so it is the one to go back to.
        if setting is None:
            return Original(current, (), key)
        return Original(current, (), setting.subject, setting.pod.uid if setting.pod else "")

    def _write(self, step: Change) -> None:
        # Someone may have written a new original since it was read. The next pass stores that one first.
        if not self._driver.lags and self._driver.read(step.key) != step.before:
            return
        self.history.left.pop(step.key, None)
        try:
            self._driver.write(step.key, step.after)
        except OSError:
            if self._driver.read(step.key) is not None:
                raise
            del self.originals[step.key]
        else:
            self.history.left[step.key] = step.after
            if step.after == self._targets[step.key] and not self._driver.lags:
                self._settle(step.key)

    def _settle(self, key: str) -> None:
        """The setting has its target value, so no other value counts as ours any more."""
        original, target, setting = self.originals[key], self._targets[key], self.settings.get(key)
        self.history.left[key] = target
        ours = () if target == original.value else (target,)
        if not ours and not (setting and setting.always_stored):
            del self.originals[key]
        elif ours != original.ours:
            self.originals[key] = original._replace(ours=ours)


class Reports:
    """Turns one driver's failures into problems, and tells each once: to its pods, or else to the log."""

    def __init__(self, driver: Driver, notify: Callable[[Event], None]) -> None:
        self._driver = driver
        self._notify = notify
        self._told: set[tuple[str, str]] = set()
        """Pod uids, or "" for the log, each with a message that still holds."""
        self.problems: list[Problem] = []

    @property
    def has_failures(self) -> bool:
        """Whether there are problems that another try may mend."""
        return any(problem.kind in _FAILURES for problem in self.problems)

    def update(self, node: NodeView, changes: Changes) -> None:
        found = {key: self._failure(changes, key) for key in changes.failures} | dict(changes.diagnoses)
        self.problems = _merged(filter(None, found.values()))
        pods = {each.sandbox.uid: each.sandbox for each in node.exclusive_containers}
        self._tell(pods | {each.pod.uid: each.pod for each in changes.settings.values() if each.pod})

    def _failure(self, changes: Changes, key: str) -> Problem | None:
        driver, error = self._driver, changes.failures[key]
        if changes.is_restore(key):
            message = f"cannot restore {changes.originals[key].subject}: {getattr(error, 'strerror', None) or error}"
            return Problem(ProblemKind.NOT_RESTORED, message)
        setting = changes.settings[key]
        if not setting.target:
            return None
        pods = frozenset([setting.pod.uid] if setting.pod else [])
        return Problem(driver.problem_kind(error), driver.explain(error), pods)

    def _tell(self, pods: Mapping[str, Sandbox]) -> None:
        earlier, self._told = self._told, set()
        news: dict[str, list[str]] = defaultdict(list)
        for problem in self.problems:
            is_for_pods = problem.kind not in (*_LEFT_OUT, ProblemKind.PENDING_INTERRUPTS)
            for uid in (is_for_pods and problem.pod_uids & pods.keys()) or [""]:
                self._told.add((uid, problem.message))
                if (uid, problem.message) in earlier:
                    continue
                if uid:
                    news[uid].append(problem.message)
                else:
                    level = logging.INFO if problem.kind.severity == "info" else logging.WARNING
                    log.log(level, problem.message, extra={"driver": self._driver.name})
        for uid, (first, *others) in news.items():
            message = f"{first} (and {len(others)} more; see numapin explain)" if others else first
            self._notify(Event(EventKind.COMPROMISE, message, pods[uid].namespace, pods[uid].name, uid))


def _merged(problems: Iterable[Problem]) -> list[Problem]:
    by_message: dict[str, Problem] = {}
    for problem in problems:
        pod_uids = problem.pod_uids | by_message.get(problem.message, problem).pod_uids
        by_message[problem.message] = problem._replace(message=printable(problem.message), pod_uids=pod_uids)
    return list(by_message.values())


class Tuner:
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
        self._is_new = False
        """No pass has seen the snapshot."""
        self._published = asyncio.Event()
        self._one_pass = asyncio.Lock()

    def problems(self) -> list[Problem]:
        """As of each driver's last pass."""
        return [problem for reports in self._reports.values() for problem in reports.problems]

    @property
    def overwritten(self) -> Mapping[str, int]:
        """By driver: how often another program has undone a setting since the agent started."""
        return dict(self._overwritten)

    def publish(self, snapshot: Snapshot) -> None:
        """Called while the runtime waits for a reply, so it does not look into the snapshot."""
        self._snapshot, self._is_new = snapshot, True
        self._published.set()

    async def run(self) -> None:
        await self._published.wait()
        await periodic(self._check, self._interval, self._published)

    async def _check(self) -> None:
        if self._is_new and self._reports:
            await asyncio.sleep(min(self._interval(), _GATHER_SECONDS))
            self._published.clear()
        self._is_new = False
        await self.reconcile(may_skip=True)

    def _interval(self) -> float:
        assert self._snapshot
        return min(self._snapshot.plan.config.rebalance.interval_seconds, _LONGEST_CHECK_SECONDS)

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
