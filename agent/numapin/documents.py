"""YAML and JSON files, however they were saved, as plain dicts, lists and scalars.

Scalars follow YAML 1.2, so `off`, `0:1` and `0,8` are text and `010` is ten. Keys are always text.
"""

import json
import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from numapin.errors import InputError
from numapin.quantity import format_bytes
from numapin.text import printable, quoted

LARGEST_FILE = 32 * 1024 * 1024
DEEPEST_NESTING = 100
MOST_ALIASED_VALUES = 100_000

_PARSER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_WORDS = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
_INTEGER = re.compile(r"[+-]?[0-9]{1,30}")
_FLOAT = re.compile(r"[+-]?(?:[0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})(?:[eE][+-]?[0-9]{1,2})?")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_BLANKS = re.compile(r"\s*")
_STANDARD_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {None, "!", *(_STANDARD_TAG + name for name in ("str", "int", "float", "bool", "null", "map", "seq"))}
_TOO_DEEP = f"values may be nested at most {DEEPEST_NESTING} deep"


def read_documents(path: Path) -> list[Any]:
    """The documents of a file, or of standard input for "-". Empty ones are left out."""
    try:
        if str(path) == "-":
            data = sys.stdin.buffer.read(LARGEST_FILE + 1)
        else:
            with path.open("rb") as file:
                data = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise InputError(f"cannot read {source_name(path)}: {error.strerror}") from None
    return parse_documents(data, source_name(path))


def source_name(path: Path) -> str:
    return "standard input" if str(path) == "-" else printable(str(path))


def parse_documents(data: bytes, source: str) -> list[Any]:
    if len(data) > LARGEST_FILE:
        raise InputError(f"{source} is larger than the limit of {format_bytes(LARGEST_FILE)}")
    text = _decode(data)
    try:
        documents = _parse_json(text)
    except json.JSONDecodeError as error:
        if text.startswith(("//", "/*"), error.pos):
            raise InputError(f"{source}, line {error.lineno}: JSON has no comments; remove it") from None
        documents = _YamlReader(text, source).documents()
    except RecursionError:
        raise InputError(f"{source}: {_TOO_DEEP}") from None
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    return [document for document in documents if document is not None]


def _decode(data: bytes) -> str:
    # A byte of some other encoding is harmless in a comment, and fails validation in any value that matters.
    text = data.decode(json.detect_encoding(data), errors="replace")
    # Joined files have byte order marks in the middle, and text pasted from a web page has no-break spaces.
    return text.replace("\ufeff", "").replace("\xa0", " ").removesuffix("\x1a")


def _resolve(text: str) -> Any:
    if text in _WORDS:
        return _WORDS[text]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else text


def _parse_json(text: str) -> list[Any]:
    """One or more objects or arrays in a row, as `jq` prints them."""
    decoder = json.JSONDecoder(
        object_pairs_hook=_unique_keys, parse_int=_resolve, parse_float=_finite, parse_constant=str
    )
    documents, position = [], _skip_blanks(text, 0)
    while position < len(text):
        if text[position] not in "{[":
            raise json.JSONDecodeError("not an object or array", text, position)
        document, end = decoder.raw_decode(text, position)
        _check_depth(document)
        if _SURROGATE_ESCAPE.search(text, position, end):
            _check_characters(document)
        documents.append(document)
        position = _skip_blanks(text, end)
    return documents


def _skip_blanks(text: str, position: int) -> int:
    blanks = _BLANKS.match(text, position)
    return blanks.end() if blanks else position


def _finite(text: str) -> float | str:
    number = float(text)
    return number if math.isfinite(number) else text


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise InputError(_given_twice(key))
        mapping[key] = value
    return mapping


def _given_twice(key: str) -> str:
    return f"the key {quoted(key)} is given twice; keep one"


def _check_depth(document: Any) -> None:
    level = [document]
    for _ in range(DEEPEST_NESTING):
        children = (child for value in level for child in (value.values() if isinstance(value, dict) else value))
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return
    raise InputError(_TOO_DEEP)


def _check_characters(document: Any) -> None:
    try:
        json.dumps(document, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{quoted(error.object[error.start])} is only half of a character") from None


class _YamlReader:
    """Builds values from the parser's events, so that input past a limit is refused before it is expanded."""

    def __init__(self, text: str, source: str) -> None:
        self._text = text
        self._source = source
        self._events: Iterator[Any] = yaml.parse(text, Loader=_PARSER)
        self._anchors: dict[str, tuple[Any, int]] = {}  # the value, and how many values it holds
        self._written = 0
        self._aliased = 0

    def documents(self) -> list[Any]:
        try:
            starts = (event for event in self._events if isinstance(event, yaml.DocumentStartEvent))
            return [self._value(next(self._events), depth=1) for _ in starts]
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error) from None
        except yaml.YAMLError:
            raise InputError(f"{self._source} holds control characters; is it a YAML or JSON file?") from None

    def _value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event)
        if event.tag not in _PLAIN_TAGS:
            raise self._error(event, f"the tag {quoted(event.tag)} is not supported")
        before = self._written + self._aliased
        self._written += 1
        if isinstance(event, yaml.ScalarEvent):
            is_text = event.tag in ("!", _STANDARD_TAG + "str") or (event.style and event.tag is None)
            value = event.value if is_text else _resolve(event.value)
        elif depth > DEEPEST_NESTING:
            raise self._error(event, _TOO_DEEP)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, depth + 1) for item in self._members()]
        else:
            value = self._mapping(depth)
        if event.anchor:
            self._anchors[event.anchor] = value, self._written + self._aliased - before
        return value

    def _members(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _mapping(self, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key in self._members():
            if not isinstance(key, yaml.ScalarEvent):
                raise self._error(key, "a key must be text; if this is a template, render it first")
            if key.value in mapping:
                raise self._error(key, _given_twice(key.value))
            value = self._value(next(self._events), depth + 1)
            if key.value != "<<" or key.style:
                mapping[key.value] = value
                continue
            for other in value if isinstance(value, list) else [value]:
                if not isinstance(other, dict):
                    raise self._error(key, 'only mappings can be merged with "<<"')
                merged = other | merged
        return merged | mapping if merged else mapping

    def _alias(self, event: Any) -> Any:
        if event.anchor not in self._anchors:
            raise self._error(event, f"no anchor {quoted(event.anchor)} ends before this alias")
        value, size = self._anchors[event.anchor]
        self._aliased += size
        if self._aliased > MOST_ALIASED_VALUES:
            raise self._error(event, f"aliases may stand for at most {MOST_ALIASED_VALUES} values")
        return value

    def _error(self, event: Any, problem: str) -> InputError:
        return InputError(f"{self._source}, line {event.start_mark.line + 1}: {problem}")

    def _syntax_error(self, error: yaml.MarkedYAMLError) -> InputError:
        line = error.problem_mark.line if error.problem_mark else 0
        problem = printable(" ".join(filter(None, (error.problem, error.context))))
        written = "".join(self._text.split("\n")[line : line + 1]).lstrip(" ")
        if written.startswith("\t"):
            problem = "YAML is indented with spaces, not tabs"
        elif written.startswith("```"):
            problem = "this is Markdown's fence around the text; remove both fences"
        return InputError(f"{self._source}, line {line + 1}: {problem}")
