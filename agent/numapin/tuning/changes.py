"""The host I/O of one pass over one driver: `Changes.read`, then, once the originals are stored, `Changes.write`."""

from collections.abc import Collection, Mapping, Sequence

from numapin.errors import StoreError
from numapin.tuning.driver import Change, Driver, NodeView, Setting
from numapin.tuning.originals import Original


class Changes:
    def __init__(self, driver: Driver, originals: Mapping[str, Original]) -> None:
        self._driver = driver
        self._targets: dict[str, str] = {}
        self.originals = dict(originals)
        """What the store should hold. After `read` it is right for a crash at any point of `write`."""
        self.settings: Mapping[str, Setting] = {}
        self.steps: Sequence[Change] = ()
        self.seen: set[str] = set()
        """The keys that have been read, in this pass or before it."""
        self.failures: dict[str, OSError | StoreError] = {}

    def read(self, node: NodeView, seen: Collection[str]) -> None:
        """Compares the host with what the node needs, and plans the writes."""
        self.settings = self._driver.settings(node, self.originals)
        changes = []
        for key in [*self.settings, *(key for key in self.originals if key not in self.settings)]:
            if key in seen:
                self.seen.add(key)
            try:
                if change := self._compare(key, node.offering):
                    changes.append(change)
                self.seen.add(key)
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

    def is_restore(self, key: str) -> bool:
        original = self.originals.get(key)
        return original is not None and (key not in self.settings or self._targets.get(key) == original.value)

    def _compare(self, key: str, may_change: bool) -> Change | None:
        current = self._driver.read(key)
        if current is None:
            self.originals.pop(key, None)
            return None
        original, setting = self._original(key, current), self.settings.get(key)
        if setting is None:
            target = original.value
        elif setting.target and may_change:
            target = setting.target(original.value)
        else:
            target = current
        self.originals[key], self._targets[key] = original, target
        if current == target:
            self._settle(key)
            return None
        return Change(key, current, target)

    def _original(self, key: str, current: str) -> Original:
        known, setting = self.originals.get(key), self.settings.get(key)
        # A stored guess is replaced, because the driver may know more by now.
        if setting and setting.guess and (known.guessed if known else key not in self.seen):
            known = setting.guess
        if known and current in known.ours:
            return known._replace(ours=(current,))
        # Someone else wrote this value, so it is the one to go back to.
        if setting is None:
            return Original(current, (), key)
        return Original(current, (), setting.subject, setting.pod.uid if setting.pod else "")

    def _write(self, step: Change) -> None:
        # Someone may have written a new original since it was read. The next pass stores that one first.
        if self._driver.read(step.key) != step.before:
            return
        try:
            self._driver.write(step.key, step.after)
        except OSError:
            if self._driver.read(step.key) is not None:
                raise
            del self.originals[step.key]
        else:
            if step.after == self._targets[step.key]:
                self._settle(step.key)

    def _settle(self, key: str) -> None:
        """The setting has its target value, so no other value counts as ours any more."""
        original, target = self.originals[key], self._targets[key]
        if target == original.value:
            del self.originals[key]
        else:
            self.originals[key] = original._replace(ours=(target,))
