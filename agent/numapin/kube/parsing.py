"""The API server's JSON. Any user can store an object that Python's parser fails on, and it must hide no other."""

import json
import re
from collections.abc import Collection
from typing import Any

_DEEPEST = 100  # the server allows 10,000 levels in managedFields and in drivers' parameters
_LONGEST_INTEGER = 100
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"|[\[\]{}]')


def parse(data: bytes, unread: Collection[str] = ()) -> dict[str, Any]:
    """Leaves out managedFields, and the lists and mappings under `unread` keys at any depth. Raises ValueError."""
    dropped = {"managedFields", *unread}

    # Besides saving memory, a hook in Python lets other threads run while a long list is parsed.
    def slimmed(value: dict[str, Any]) -> dict[str, Any]:
        if not dropped.isdisjoint(value):
            for key in dropped.intersection(value):
                if isinstance(value[key], list | dict):  # a label may have the same name
                    del value[key]
        return value

    text = data.decode(errors="replace")
    try:
        parsed = json.loads(text, object_hook=slimmed, parse_int=_number)
    except RecursionError:
        parsed = json.loads(_shallow(text), object_hook=slimmed, parse_int=_number)
    if not isinstance(parsed, dict):
        raise ValueError("the answer is not a JSON object")
    return parsed


def _number(digits: str) -> int | float:
    return int(digits) if len(digits) <= _LONGEST_INTEGER else float(digits)


def _shallow(text: str) -> str:
    """With null for whatever is nested too deeply."""
    kept, start, depth = [], 0, 0
    for token in _STRING_OR_BRACKET.finditer(text):
        if token[0] in "[{":
            depth += 1
            if depth == _DEEPEST + 1:
                kept.append(text[start : token.start()] + "null")
                start = len(text)
        elif token[0] in "]}":
            depth -= 1
            if depth == _DEEPEST:
                start = token.end()
    return "".join(kept) + text[start:]
