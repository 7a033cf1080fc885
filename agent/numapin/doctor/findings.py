"""What a check can find."""

from dataclasses import dataclass
from enum import StrEnum

ON_THE_NODE = "run `numapin doctor --host-root /` as root on the node"


class Result(StrEnum):
    OK = "ok"
    NOTE = "note"
    """Only in the list of noise. Nothing is wrong, but exclusive CPUs could be quieter."""
    UNKNOWN = "unknown"
    """Cannot be seen from here, or with these rights."""
    WARNING = "warning"
    FAILED = "failed"
    """Only this one makes a no-go."""


@dataclass(frozen=True, slots=True)
class Finding:
    check: str
    result: Result
    message: str
    fix: str = ""


@dataclass(frozen=True, slots=True)
class Check:
    """Makes the findings of one name. Everything but `ok` has to say what to do."""

    name: str

    def ok(self, message: str) -> Finding:
        return Finding(self.name, Result.OK, message)

    def note(self, message: str, fix: str) -> Finding:
        return Finding(self.name, Result.NOTE, message, fix)

    def unknown(self, message: str, fix: str) -> Finding:
        return Finding(self.name, Result.UNKNOWN, message, fix)

    def warning(self, message: str, fix: str) -> Finding:
        return Finding(self.name, Result.WARNING, message, fix)

    def failed(self, message: str, fix: str) -> Finding:
        return Finding(self.name, Result.FAILED, message, fix)
