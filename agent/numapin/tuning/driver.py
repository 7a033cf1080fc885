"""What a kind of host setting must provide. A driver keeps no state, and all its methods are called on a thread."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from numapin.errors import StoreError
from numapin.manager.ports import ExclusiveContainer
from numapin.policy.ledger import Ledger
from numapin.policy.plan import Plan
from numapin.policy.workloads import Pod, Sandbox
from numapin.tuning.originals import Original


class NodeView(NamedTuple):
    """The parts of a snapshot that drivers use, copied so that a thread can read them."""

    plan: Plan
    ledger: Ledger
    pods: Mapping[str, Pod]
    exclusive_containers: Sequence[ExclusiveContainer]
    offering: bool


class Setting(NamedTuple):
    subject: str
    """Names the setting in a message."""
    target: Callable[[str], str] | None
    """Gives the desired value from the original. None leaves the setting as it is, neither written nor restored."""
    pod: Sandbox | None = None
    """Gets an Event if the setting cannot be made. Without a pod, the failure is logged."""
    guess: Original | None = None
    """Stands in for an original that was lost, if the setting has one of the guess's `ours` when it is first read."""


class Change(NamedTuple):
    key: str
    before: str
    after: str


class Driver(ABC):
    name: str
    """Its originals are stored under this name and their keys, so both must stay the same in later releases."""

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
