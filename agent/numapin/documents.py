"""YAML and JSON files as plain dicts, lists and scalars.

Scalars follow YAML 1.2, so `off`, `0:1` and `0,8` are text and `010` is ten. Numbers are decimal and finite, and keys
are always text.
"""

import json
import math
import re
import sys
from pathlib import Path
from typing import Any

import yaml
from yaml.composer import Composer
from yaml.reader import ReaderError

from numapin.errors import InputError
from numapin.quantity import format_bytes
from numapin.text import printable, quoted

LARGEST_FILE = 32 * 1024 * 1024
DEEPEST_NESTING = 100
MOST_ALIASED_VALUES = 100_000

_TAG = "tag:yaml.org,2002:"
_SCALARS = {
    "null": r"|~|null|Null|NULL",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[+-]?[0-9]{1,30}",
    "float": r"[+-]?(?:[0-9]{1,30}\.[0-9]{0,30}|\.?[0-9]{1,30})(?:[eE][+-]?[0-9]{1,2})?",
}
_KNOWN_TAGS = {_TAG + name for name in (*_SCALARS, "str", "seq", "map")}
_TOO_DEEP = f"values may be nested at most {DEEPEST_NESTING} deep"
_JSON_COMMENT = "JSON has no comments; remove it"
_JSON_BLANKS = re.compile(r"[ \t\r\n]*")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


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
    try:
        # PyYAML would take the bytes, but it does not read UTF-32.
        return [document for document in _load(data.decode(json.detect_encoding(data))) if document is not None]
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        problem = f"this is not {error.encoding.upper()} ({error.reason}); save the file as UTF-8"
    except _Unreadable as error:
        line, problem = error.args
    raise InputError(f"{source}, line {line}: {problem}")


class _Unreadable(Exception):
    """Its arguments are the line, counted from 1, and the problem."""


def _load(text: str) -> list[Any]:
    """JSON has a parser of its own, as PyYAML reads neither escaped emoji nor values in a row, as `jq` prints them."""
    decoder = json.JSONDecoder(
        object_pairs_hook=_unique_keys, parse_int=_integer, parse_float=_finite, parse_constant=str
    )
    documents: list[Any] = []
    start = _skip_blanks(text, 0)
    while text.startswith(("{", "["), start):
        try:
            document, end = decoder.raw_decode(text, start)
            _check_depth(document)
            if _SURROGATE_ESCAPE.search(text, start, end):
                json.dumps(document, ensure_ascii=False).encode()  # fails on half of a surrogate pair
        except (ValueError, RecursionError) as error:
            if isinstance(error, json.JSONDecodeError) and text.startswith(("//", "/*"), error.pos):
                raise _Unreadable(error.lineno, _JSON_COMMENT) from None
            # This may be YAML in flow style. If not, the YAML loader finds the same fault, and knows its line.
            return documents + _load_yaml("\n" * text.count("\n", 0, start) + text[start:])
        documents.append(document)
        start = _skip_blanks(text, end)
    return documents if start == len(text) else _load_yaml(text)


def _skip_blanks(text: str, position: int) -> int:
    blanks = _JSON_BLANKS.match(text, position)
    return blanks.end() if blanks else position


def _integer(text: str) -> int | str:
    return int(text) if len(text.lstrip("-")) <= 30 else text


def _finite(text: str) -> float | str:
    return number if math.isfinite(number := float(text)) else text


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        raise ValueError("a key is given twice")
    return mapping


def _check_depth(document: Any) -> None:
    level = [document]
    for _ in range(DEEPEST_NESTING):
        children = (child for value in level for child in (value.values() if isinstance(value, dict) else value))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return
    raise ValueError(_TOO_DEEP)


def _load_yaml(text: str) -> list[Any]:
    if (position := text.find("\n\ufeff")) >= 0:  # libyaml would count it as indentation
        problem = "a byte order mark starts this line; if files were joined, name each of them instead"
        raise _Unreadable(text.count("\n", 0, position) + 2, problem)
    try:
        return list(yaml.load_all(text, _Loader))
    except ReaderError as error:
        line = text.count("\n", 0, text.find(character := chr(error.character))) + 1
        raise _Unreadable(line, f"the control character {quoted(character)} is not allowed; remove it") from None
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text.splitlines()) from None


def _syntax_error(error: yaml.MarkedYAMLError, lines: list[str]) -> _Unreadable:
    """Names the common mistakes, for which the parser's own words do not help."""
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    written = "".join(lines[line - 1 : line]).lstrip(" ")
    problem = printable(" ".join(filter(None, (error.problem, error.context)))[:200])
    if "nesting depth" in problem:  # libyaml looks ahead, and can reach its own higher limit first
        return _Unreadable(line, _TOO_DEEP)
    if written.startswith("\t"):
        return _Unreadable(line, "YAML is indented with spaces, not tabs")
    if written.startswith("```"):
        return _Unreadable(line, "this is Markdown's fence around the text; remove both fences")
    if lines[0].startswith(("//", "/*")):
        return _Unreadable(1, _JSON_COMMENT)
    if written:
        problem += f", in {quoted(written)}"
    if pasted := [number for number, text in enumerate(lines[:line], start=1) if "\xa0" in text]:
        problem += f"; line {pasted[-1]} has a no-break space, which YAML does not take for a space"
    return _Unreadable(line, problem)


class _Loader(Composer, yaml.CSafeLoader):
    """PyYAML's safe loader, with the limits checked before a value is expanded.

    Its composer is the one in Python, because the one in C has no hook and overflows the stack on deep nesting.
    """

    yaml_implicit_resolvers = {  # noqa: RUF012
        None: [(_TAG + name, re.compile(rf"(?:{pattern})\Z")) for name, pattern in _SCALARS.items()]
    }

    def __init__(self, text: str) -> None:
        yaml.CSafeLoader.__init__(self, text)
        Composer.__init__(self)
        self._depth = self._aliased = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event: Any = self.peek_event()
        if isinstance(event, yaml.AliasEvent):
            node = super().compose_node(parent, index)
            self._check_alias(event, node)
            return node
        if isinstance(event, yaml.CollectionStartEvent) and self._depth == DEEPEST_NESTING:
            raise _refusal(event, _TOO_DEEP)
        self.anchors.pop(event.anchor, None)  # YAML lets an anchor be defined again, but PyYAML does not
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if event.tag:
            self._check_tag(node)
        return node

    def compose_mapping_node(self, anchor: Any) -> Any:
        node, keys = super().compose_mapping_node(anchor), set()
        for position, (key, value) in enumerate(node.value):
            if not isinstance(key, yaml.ScalarNode):
                raise _refusal(key, "a key must be text; if this is a template, render it first")
            if not key.style and not key.value.isprintable():
                # Indentation with no-break spaces would otherwise move the key to another mapping, unnoticed.
                raise _refusal(key, f"the key {quoted(key.value)} has an invisible character; type it again")
            if key.value in keys:
                raise _refusal(key, f"the key {quoted(key.value)} is given twice; keep one")
            keys.add(key.value)
            tag = _TAG + ("merge" if key.value == "<<" and not key.style else "str")
            if key.tag != tag:
                node.value[position] = yaml.ScalarNode(tag, key.value, key.start_mark), value
        return node

    def _check_tag(self, node: Any) -> None:
        if node.tag not in _KNOWN_TAGS:
            raise _refusal(node, f"the tag {quoted(node.tag)} is not supported")
        pattern = _SCALARS.get(name := node.tag.removeprefix(_TAG))
        if pattern and not (isinstance(node.value, str) and re.fullmatch(pattern, node.value)):
            raise _refusal(node, f"this is not a valid !!{name}")

    def _check_alias(self, alias: Any, node: Any) -> None:
        if node.end_mark is None:
            raise _refusal(alias, f"no anchor {quoted(alias.anchor)} ends before this alias")
        pending = [(node, self._depth)]
        while pending:
            node, depth = pending.pop()
            self._aliased += 1
            if self._aliased > MOST_ALIASED_VALUES:
                raise _refusal(alias, f"aliases may stand for at most {MOST_ALIASED_VALUES} values")
            if isinstance(node, yaml.CollectionNode):
                if depth == DEEPEST_NESTING:
                    raise _refusal(alias, _TOO_DEEP)
                is_mapping = isinstance(node, yaml.MappingNode)
                pending += [(child[1] if is_mapping else child, depth + 1) for child in node.value]


_Loader.add_constructor(_TAG + "int", lambda _, node: int(node.value))  # PyYAML reads 010 as octal, like YAML 1.1


def _refusal(place: Any, problem: str) -> _Unreadable:
    return _Unreadable(place.start_mark.line + 1, problem)
