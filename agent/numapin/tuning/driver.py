"""What a kind of host setting must provide.

A driver keeps nothing that must survive a restart. Its methods are called on a thread, one at a time.
"""

import errno
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import NamedTuple

from numapin.errors import StoreError
from numapin.manager.ports import ExclusiveContainer
from numapin.placement import NodeState
from numapin.policy.ledger import Ledger
from numapin.policy.plan import Plan
from numapin.policy.workloads import Pod, Sandbox
from numapin.tuning.originals import Original
from numapin.tuning.problems import Problem


class NodeView(NamedTuple):
    """The parts of a snapshot that drivers use, copied so that a thread can read them."""

    plan: Plan
    ledger: Ledger
    pods: Mapping[str, Pod]
    exclusive_containers: Sequence[ExclusiveContainer]
    offering: bool
    state: NodeState
    """For the containers that have no CPUs of their own."""


class Setting(NamedTuple):
    subject: str
    """Names the setting in a message."""
    target: Callable[[str], str] | None
    """Gives the desired value from the original. None leaves the setting as it is, neither written nor restored."""
    pod: Sandbox | None = None
    """Gets an Event if the setting cannot be made. Without a pod, the failure is logged."""
    guess: Original | None = None
    """Stands in for an original that was lost, if the setting has one of the guess's `ours` when it is first read."""
    always_stored: bool = False
    """Its original is stored even while it needs no change."""


def restored(original: str) -> str:
    """The one target that is also written in observe mode and after a release."""
    return original


class Outcome(NamedTuple):
    """Of one pass, by key."""

    failures: Mapping[str, OSError | StoreError]
    """Without failed restores."""
    returning: Set[str]
    """Another program has lately undone these more than once."""


class Change(NamedTuple):
    key: str
    before: str
    after: str


class Driver(ABC):
    name: str
    """Its originals are stored under this name and their keys, so both must stay the same in later releases."""
    lags = False
    """`read` may show a write only some time after it."""

    @abstractmethod
    def settings(self, node: NodeView, originals: Mapping[str, Original]) -> Mapping[str, Setting]:
        """All that the node needs now, by key. A key of `originals` that is left out is restored."""

    @abstractmethod
    def read(self, key: str) -> str | None:
        """The value, spelled as `write` takes it; None if its cgroup or device is gone. Raises OSError."""

    @abstractmethod
    def write(self, key: str, value: str) -> None:
        """Raises OSError."""

    @abstractmethod
    def explain(self, error: OSError | StoreError) -> str:
        """For a setting that cannot be made: the consequence, the cause and the fix."""

    def order(self, changes: Sequence[Change]) -> Sequence[Change]:
        """Puts the writes of one pass, restores included, in an order that the kernel accepts.

        A change may be split into steps, each of which starts from the value that the last one left.
        """
        return changes

    def fingerprint(self, node: NodeView) -> object:
        """For a driver whose pass is costly: a cheap summary of the node and the host, or None for no summary.

        While it stays the same and nothing has failed, most passes of the running agent leave the driver out.
        """
        return None

    def has_alternative(self, error: OSError | StoreError) -> bool:
        """After this error the setting has another target, so the pass is repeated at once."""
        return False

    def by_design(self, error: OSError | StoreError) -> bool:
        """See `Problem.by_design`."""
        return False

    def diagnose(self, node: NodeView, outcome: Outcome) -> Iterable[tuple[str, Problem | None]]:
        """Problems that the driver finds itself, by key. One replaces that key's failure, and None dismisses it."""
        return ()


def cause_of(error: OSError | StoreError, mount: object) -> str:
    """With the fix, for a setting that needs a mount of `isolation.enabled`."""
    if isinstance(error, StoreError):
        return f"numapin changes a setting only once it has stored the original, and {error}"
    if error.errno in (errno.EROFS, errno.ENOENT, errno.EACCES):
        return f"numapin cannot use {mount} ({error.strerror}); set the chart value isolation.enabled, which mounts it"
    return error.strerror or str(error)
