"""Brings the host's settings in line with the newest snapshot, and puts back all that it changes.

- An original is stored before the first write. If it cannot be stored, the setting is not written.
- A value that numapin did not write is never replaced by an older original. It becomes the original.
- A setting is restored when no grant needs it any more, which a release also brings about. Stopping restores nothing.
- In observe mode, restores are the only writes.

An event's pass looks only at what the event changed. After a failure or a start, and now and then, a pass compares the
whole snapshot with the host. While nothing is in force, no timer runs.
"""

import asyncio
import logging
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from enum import Enum, auto
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

from numapin.errors import StoreError
from numapin.manager.ports import Event, EventKind, Snapshot
from numapin.model.derived import changed_keys
from numapin.model.workloads import Sandbox
from numapin.periodic import periodic
from numapin.placement import NodeState
from numapin.placement.owners import differs_only_in_shared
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
_CHECKS_PER_WHOLE_PASS = 30  # so an idle node has one every five minutes


class Depth(Enum):
    EVENT = auto()
    """The host is taken to be as the last pass left it."""
    CHECK = auto()
    """A driver may look for other programs' changes in a cheaper way than by reading every setting."""
    WHOLE = auto()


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

    def forget(self, keys: Iterable[str]) -> None:
        for key in keys:
            self.seen.discard(key)
            self.left.pop(key, None)
            self.undone.pop(key, None)


class Changes:
    """The host I/O of one pass over one driver: `read`, and then, once the originals are stored, `write`."""

    def __init__(self, driver: Driver, originals: Mapping[str, Original], history: History) -> None:
        self.driver = driver
        self.history = history
        self._targets: dict[str, str] = {}
        self.originals = dict(originals)
        """What the store should hold. After `read` it is right for a crash at any point of `write`."""
        self.settings: Mapping[str, Setting] = {}
        self.steps: Sequence[Change] = ()
        self.compared: Set[str] = frozenset()
        self.is_whole = True
        self.failures: dict[str, OSError | StoreError] = {}
        self.diagnoses: Mapping[str, Problem | None] = {}
        self.overwritten = 0
        self.was_overtaken = False

    def read(self, node: NodeView, depth: Depth, changed_pods: Set[str] = frozenset()) -> None:
        """Compares the host with what the node needs, and plans the writes."""
        keys = self._keys(node, depth, changed_pods)
        self.compared = set(keys)
        changes = []
        for key in keys:
            try:
                if change := self._compare(key, node.offering):
                    changes.append(change)
            except OSError as error:
                self.failures[key] = error
        self.steps = self.driver.order(changes)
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
        self.history.forget(self.compared - self.settings.keys() - self.originals.keys())
        lately = time.monotonic() - _RETURNING_SECONDS
        returning = {key for key, times in self.history.undone.items() if len(times) > 1 and times[0] > lately}
        outcome = Outcome(failures, returning & self.settings.keys(), self.compared)
        self.diagnoses = dict(self.driver.diagnose(node, outcome))

    def is_restore(self, key: str) -> bool:
        original, setting = self.originals.get(key), self.settings.get(key)
        return original is not None and (
            setting is None or setting.target is restored or self._targets.get(key) == original.value
        )

    def _keys(self, node: NodeView, depth: Depth, changed_pods: Set[str]) -> list[str]:
        """Gets the driver's settings, and returns the keys to compare."""
        if depth is not Depth.WHOLE:
            changed = self.driver.changed_settings(node, self.originals, checks_host=depth is Depth.CHECK)
            if changed is not None:
                self.settings, self.is_whole = {key: each for key, each in changed.items() if each}, False
                return [key for key, each in changed.items() if each or key in self.originals]
        self.settings = self.driver.settings(node, self.originals)
        keys = dict.fromkeys((*self.settings, *self.originals))
        self.history.forget(self.history.seen - keys.keys())
        self.is_whole = depth is not Depth.EVENT
        return [key for key in keys if self.is_whole or not self._stands(key, changed_pods)]

    def _stands(self, key: str, changed_pods: Set[str]) -> bool:
        """Whether the setting is for a pod that has not changed, and was left at its target."""
        setting, left, original = self.settings.get(key), self.history.left.get(key), self.originals.get(key)
        if not (setting and setting.pod and setting.target) or setting.pod.uid in changed_pods or left is None:
            return False
        return left == setting.target(original.value if original else left)

    def _compare(self, key: str, may_change: bool) -> Change | None:
        current = self.driver.read(key)
        if current is None:
            self.originals.pop(key, None)
            self.history.forget([key])
            return None
        original, setting = self._original(key, current), self.settings.get(key)
        self.history.seen.add(key)
        left, lags = self.history.left.get(key), self.driver.lags
        if setting is None:
            target = original.value
        elif setting.target and (may_change or setting.target is restored):
            target = setting.target(original.value)
            if target != original.value and setting.suffices and setting.suffices(original.value, current):
                target = current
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
        if setting and setting.guess and (known.guessed if known else key not in self.history.seen):
            known = setting.guess
        if known and self.driver.lags and current in (known.value, *known.ours):
            return known
        if known and current in known.ours:
            return known if len(known.ours) == 1 else known._replace(ours=(current,))
        if known and setting and setting.is_derived and setting.is_derived(known.value, current):
            return known._replace(ours=(current,))
        # Someone else wrote this value, so it is the one to go back to.
        if setting is None:
            return Original(current, (), key)
        return Original(current, (), setting.subject, setting.pod.uid if setting.pod else "")

    def _write(self, step: Change) -> None:
        # Someone may have written a new original since it was read. The next pass stores that one first.
        if not self.driver.lags and self.driver.read(step.key) != step.before:
            self.was_overtaken = True
            return
        self.history.left.pop(step.key, None)
        try:
            self.driver.write(step.key, step.after)
        except OSError:
            if self.driver.read(step.key) is not None:
                raise
            del self.originals[step.key]
        else:
            self.history.left[step.key] = step.after
            if step.after == self._targets[step.key] and not self.driver.lags:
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
        self._found: dict[str, Problem] = {}
        self.problems: list[Problem] = []

    @property
    def has_failures(self) -> bool:
        """Whether there are problems that another try may mend."""
        return any(problem.kind in _FAILURES for problem in self.problems)

    def update(self, node: NodeView, changes: Changes) -> None:
        found = {key: self._failure(changes, key) for key in changes.failures} | dict(changes.diagnoses)
        kept = (
            {} if changes.is_whole else {key: each for key, each in self._found.items() if key not in changes.compared}
        )
        before, self._found = self._found, {key: each for key, each in (kept | found).items() if each}
        if self._found == before:
            return
        self.problems = _merged(self._found.values())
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


def _matters(snapshot: Snapshot, before: Snapshot) -> bool:
    node, pods, earlier = snapshot.node, snapshot.pods or {}, before.pods or {}
    if snapshot.found or node.loans.background is not before.node.loans.background:
        return True
    if not differs_only_in_shared(node, before.node):
        return True
    return bool(changed := changed_keys(earlier, pods)) and not changed.isdisjoint(_tuned_uids(node))


def _tuned_uids(node: NodeState) -> Iterator[str]:
    """Of the pods that may have host settings."""
    return map(attrgetter("pod_uid"), chain(node.ledger.containers, node.loans.background))


def _tuned_pods(snapshot: Snapshot) -> dict[str, object]:
    """By uid: all that drivers may know of those pods."""
    allocations, pods = snapshot.node.allocations, snapshot.pods or {}
    return {uid: (allocations.get(uid), pods.get(uid)) for uid in _tuned_uids(snapshot.node)}


class Tuner:
    def __init__(self, drivers: Sequence[Driver], store: OriginalsStore, notify: Callable[[Event], None]) -> None:
        self._drivers = drivers
        self._store = store
        self._notify = notify
        self._originals = dict(store.load_originals())
        self._store_lags = False
        self._store_error: StoreError | None = None
        self._histories: dict[str, History] = defaultdict(History.empty)
        self._reports: dict[str, Reports] = {}
        self._sound: set[str] = set()
        """The drivers whose last pass ended with no failure."""
        self._overwritten: Counter[str] = Counter()
        self._snapshot: Snapshot | None = None
        self._pods_at_last_pass: Mapping[str, object] = {}
        self._is_new = False
        """A change that matters has had no pass yet."""
        self._is_idle = False
        """The last pass found nothing to keep in force or to try again."""
        self._checked_at, self._checks = time.monotonic(), 0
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
        """Called while the runtime waits for a reply. A shared container's events end here."""
        before, self._snapshot = self._snapshot, snapshot
        if before is None or _matters(snapshot, before):
            self._is_new = True
            self._published.set()

    async def run(self) -> None:
        await self._published.wait()
        await periodic(self._step, self._seconds_to_check, self._published)

    async def _step(self) -> None:
        if self._is_new and self._reports:
            await asyncio.sleep(min(self._interval(), _GATHER_SECONDS))
            self._published.clear()
        depth = Depth.EVENT
        if not (self._is_new and self._seconds_to_check()):
            self._checked_at, self._checks = time.monotonic(), self._checks + 1
            depth = Depth.CHECK if self._checks % _CHECKS_PER_WHOLE_PASS else Depth.WHOLE
        self._is_new = False
        await self.reconcile(depth)

    def _interval(self) -> float:
        assert self._snapshot
        return min(self._snapshot.plan.config.rebalance.interval_seconds, _LONGEST_CHECK_SECONDS)

    def _seconds_to_check(self) -> float:
        return math.inf if self._is_idle else max(0, self._checked_at + self._interval() - time.monotonic())

    async def reconcile(self, depth: Depth = Depth.WHOLE) -> list[str]:
        """Makes one pass, after any that is under way. Gives what could not be restored."""
        # A thread cannot be cancelled, so the pass keeps the lock until it ends even if its caller gives up.
        return await asyncio.shield(self._pass(depth))

    def reconcile_now(
        self, driver: Driver, node: NodeView, depth: Depth, *, in_reply: bool
    ) -> tuple[Mapping[str, OSError | StoreError], list[str]]:
        """One pass on the loop, for a driver that a reply waits for and that is in no other pass.

        Gives the failures by key, and what could not be restored.
        """
        changes, depth = self._begin(driver, depth)
        changes.read(node, depth)
        self._save(changes)
        changes.write(self._store_error)
        changes.diagnose(node)
        self._save(changes, later=in_reply)  # what is stored by now is right before and after the writes
        return changes.failures, self._report(node, changes)

    def has_originals(self, driver: Driver) -> bool:
        return bool(self._originals.get(driver.name))

    async def _pass(self, depth: Depth) -> list[str]:
        async with self._one_pass:
            snapshot, problems = self._snapshot, []
            if snapshot is None:
                return []
            containers, pods = snapshot.exclusive_containers, snapshot.pods or {}
            node = NodeView(snapshot.plan, snapshot.ledger, pods, containers, snapshot.offering, snapshot.node)
            before, self._pods_at_last_pass = self._pods_at_last_pass, _tuned_pods(snapshot)
            changed_pods = {uid for uid, pod in self._pods_at_last_pass.items() if before.get(uid) != pod}
            passes = [self._begin(driver, depth) for driver in self._drivers]
            errors = await asyncio.to_thread(lambda: [_read(*each, node, changed_pods) for each in passes])
            is_idle = True
            for (changes, _), error in zip(passes, errors, strict=True):
                try:
                    if error:
                        raise error
                    problems += await self._finish(node, changes)
                except Exception as error:
                    log.exception("tuning failed; trying again", extra={"driver": changes.driver.name})
                    problems.append(f"the driver {changes.driver.name} failed: {error!r}")
                is_in_force = changes.settings or self.has_originals(changes.driver)
                is_idle &= changes.driver.name in self._sound and not is_in_force
            self._is_idle = is_idle
            return problems

    def _begin(self, driver: Driver, depth: Depth) -> tuple[Changes, Depth]:
        depth = depth if driver.name in self._sound else Depth.WHOLE
        self._sound.discard(driver.name)
        return Changes(driver, self._originals.get(driver.name, {}), self._histories[driver.name]), depth

    async def _finish(self, node: NodeView, changes: Changes) -> list[str]:
        """Stores and writes what `_read` has planned."""
        driver = changes.driver
        for attempt in range(1, _MOST_ATTEMPTS + 1):
            self._overwritten[driver.name] += changes.overwritten
            self._save(changes)
            if changes.steps:
                await asyncio.to_thread(_write, changes, node, self._store_error)
                self._save(changes)
            if attempt == _MOST_ATTEMPTS or not any(map(driver.has_alternative, changes.failures.values())):
                break
            changes, depth = self._begin(driver, Depth.WHOLE)
            if error := await asyncio.to_thread(_read, changes, depth, node):
                raise error
        return self._report(node, changes)

    def _save(self, changes: Changes, *, later: bool = False) -> None:
        """Runs on the loop, like the ledger's writes, with which it shares the store's one connection."""
        if changes.originals != self._originals.get(changes.driver.name, {}):
            self._originals = {**self._originals, changes.driver.name: dict(changes.originals)}
            self._store_lags = True
        if self._store_lags and not later:
            try:
                self._store.save_originals(self._originals)
                self._store_lags, self._store_error = False, None
            except StoreError as error:
                self._store_error = error

    def _report(self, node: NodeView, changes: Changes) -> list[str]:
        driver = changes.driver
        reports = self._reports.setdefault(driver.name, Reports(driver, self._notify))
        reports.update(node, changes)
        if not (reports.has_failures or self._store_error or changes.was_overtaken):
            self._sound.add(driver.name)
        return [problem.message for problem in reports.problems if problem.kind is ProblemKind.NOT_RESTORED]


def _read(changes: Changes, depth: Depth, node: NodeView, changed_pods: Set[str] = frozenset()) -> Exception | None:
    """Returns a driver's fault, so that one trip to a thread can serve all drivers."""
    try:
        changes.read(node, depth, changed_pods)
        if not changes.steps:
            changes.diagnose(node)
    except Exception as error:
        return error
    return None


def _write(changes: Changes, node: NodeView, store_error: StoreError | None) -> None:
    changes.write(store_error)
    changes.diagnose(node)
