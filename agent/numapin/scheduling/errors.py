"""The one error that this package raises."""

from enum import StrEnum
from typing import TypeVar

from numapin.errors import InputError
from numapin.text import quoted, suggestion

_Choice = TypeVar("_Choice", bound=StrEnum)


class SchedulingError(InputError):
    """Input that cannot be used. Nothing has changed. `kind` is a stable word for programs, such as "unknown-zone"."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(kind, message)
        self.kind = kind

    def __str__(self) -> str:
        return str(self.args[1])


def choice(choices: type[_Choice], word: str) -> _Choice:
    """Callers may pass a member of an enumeration or its plain word."""
    try:
        return choices(word)
    except ValueError:
        message = f"{quoted(word)} is not a {choices.__name__.lower()}; {suggestion(str(word), choices)}"
        raise SchedulingError("bad-choice", message) from None
