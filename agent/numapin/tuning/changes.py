"""The host I/O of one pass over one driver: `Changes.read`, then, once the originals are stored, `Changes.write`."""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from numapin.errors import StoreError
from numapin.tuning.driver import Change, Driver, NodeView, Outcome, Setting, restored
from numapin.tuning.originals import Original
from numapin.tuning.problems import Problem

_RETURNING_SECONDS = 600  # a setting that is undone twice within this time has a rival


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
