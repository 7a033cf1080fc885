"""What is wrong with the host's settings now, as `status`, `explain`, `doctor` and the metrics show it."""

from enum import StrEnum
from typing import NamedTuple


class ProblemKind(StrEnum):
    FAILED = "failed"
    """A setting cannot be made."""
    NOT_RESTORED = "notRestored"
    UNMOVABLE = "unmovable"
    """An interrupt that the kernel lets nobody move may fire on exclusive CPUs."""
    PENDING = "pending"
    """An interrupt has its new affinity, but the kernel moves it only when it next fires."""
    RETURNING = "returning"
    """Another program keeps moving an interrupt back."""


class Problem(NamedTuple):
    kind: ProblemKind
    driver: str
    message: str
    """The consequence, the cause and the fix. It is safe to print."""
    pod_uids: frozenset[str] = frozenset()
    """The pods that lack a setting because of it. A cause that many settings share is one problem."""
    cpus: int = 0
    """For an interrupt: the exclusive CPUs on which it may fire."""
    irq: int | None = None
    by_design: bool = False
    """The install leaves this out, as the default one does writable cgroups. It is a note, and no pod gets an Event."""
