"""Users' text in messages: kept short and inert, with help for typing mistakes."""

import difflib
import re
from collections.abc import Iterable

OBJECT_NAME = re.compile(r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?")

_LONGEST_QUOTE = 80


def printable(text: str) -> str:
    """Escape line breaks, terminal escapes and other control characters."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def quoted(value: object) -> str:
    text = str(value)
    if len(text) > _LONGEST_QUOTE:
        text = text[:_LONGEST_QUOTE] + "..."
    return f'"{printable(text)}"'


def suggestion(typed: str, valid: Iterable[str]) -> str:
    """The nearest valid spelling as the tail of a message, or all of them when none is near."""
    by_folded = {word.casefold(): word for word in valid}
    nearest = difflib.get_close_matches(typed[:_LONGEST_QUOTE].casefold(), by_folded, n=1)
    if nearest:
        return f'did you mean "{by_folded[nearest[0]]}"?'
    return "use one of: " + ", ".join(by_folded.values())


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
