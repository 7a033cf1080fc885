"""YAML and JSON files as plain dicts, lists and scalars, within limits. Keys are always text."""

import json
import re
import sys
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import yaml
from yaml.composer import Composer, ComposerError
from yaml.reader import ReaderError

from numapin.errors import InputError
from numapin.quantity import format_bytes
from numapin.text import printable, quoted

LARGEST_FILE = 32 * 1024 * 1024
MOST_SEPARATORS = 1_000_000  # Every value needs one, so this bounds the work before any is done.
DEEPEST_NESTING = 100
MOST_ALIASED_VALUES = 100_000

TAG = "tag:yaml.org,2002:"
_SEPARATORS = ",:-?[{"
_WORDS = {"true": True, "false": False, **dict.fromkeys(("", "~", "null", "Null", "NULL"))}
_NUMBER = re.compile(r"-?[0-9]{1,30}(\.[0-9]{1,30})?")
_NEXT_OBJECT = re.compile(r"(?:(?<=}[\r\n])|(?<=}\r\n))(?={)")  # kubectl prints several JSON objects in a row


def as_typed(text: str) -> Any:
    """A number only if it prints as it was typed. `07` and `1.10` may be labels, so their reader decides."""
    if match := _NUMBER.fullmatch(text):
        number = float(text) if match[1] else int(text)
        return number if str(number) == text else text
    return _WORDS.get(text, text)


class Loader(Composer, yaml.CSafeLoader):
    """PyYAML's safe loader with the limits. Its composer is the one in Python, as the one in C has no hooks."""

    yaml_implicit_resolvers = {"<": [(TAG + "merge", re.compile("<<$"))], None: [("plain", re.compile(""))]}  # noqa: RUF012
    yaml_constructors = {  # noqa: RUF012
        **{tag: yaml.SafeLoader.yaml_constructors[tag] for tag in (None, TAG + "str", TAG + "seq", TAG + "map")},
        **dict.fromkeys(
            ("plain", *(TAG + name for name in ("null", "bool", "int", "float", "merge"))),
            lambda loader, node: loader.plain_value(loader.construct_scalar(node), node.start_mark),
        ),
    }

    def __init__(self, text: str) -> None:
        yaml.CSafeLoader.__init__(self, text)
        Composer.__init__(self)
        self._depth = self._aliased = 0

    def plain_value(self, text: str, mark: Any) -> Any:
        return as_typed(text)

    def repeated_key(self, key: str, mark: Any) -> None:
        raise ComposerError(problem=f"the key {quoted(key)} is given twice; keep one", problem_mark=mark)

    def compose_node(self, parent: Any, index: Any) -> Any:
        event: Any = self.peek_event()
        if isinstance(event, yaml.AliasEvent):
            self._count_alias(node := super().compose_node(parent, index), self._depth, event.start_mark)
            return node
        if isinstance(event, yaml.CollectionStartEvent):
            _check_depth(self._depth, event.start_mark)
        self.anchors.pop(event.anchor, None)  # YAML lets an anchor be defined again, but PyYAML does not
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def compose_mapping_node(self, anchor: Any) -> Any:
        node, seen = super().compose_mapping_node(anchor), set()
        for position, (key, value) in enumerate(node.value):
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    self.repeated_key(key.value, key.start_mark)
                seen.add(key.value)
                if key.tag != TAG + "merge":
                    node.value[position] = yaml.ScalarNode(TAG + "str", key.value), value
        return node

    def _count_alias(self, node: Any, depth: int, mark: Any) -> None:
        self._aliased += 1
        if self._aliased > MOST_ALIASED_VALUES or (isinstance(node, yaml.CollectionNode) and not node.end_mark):
            problem = f"aliases may stand for at most {MOST_ALIASED_VALUES} values, and not for themselves"
            raise ComposerError(problem=problem, problem_mark=mark)
        if isinstance(node, yaml.CollectionNode):
            _check_depth(depth, mark)
            for child in node.value:
                self._count_alias(child[1] if isinstance(child, tuple) else child, depth + 1, mark)


def read_documents(path: Path) -> list[Any]:
    return parse_documents(read_file(path), source_name(path))


def read_file(path: Path) -> bytes:
    """Reads standard input for "-", and stops just past the limit."""
    try:
        with nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as file:
            return file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise InputError(f"cannot read {source_name(path)}: {error.strerror}") from None


def source_name(path: Path) -> str:
    return "standard input" if str(path) == "-" else printable(str(path))


def parse_documents(data: bytes, source: str, loader: Any = Loader) -> list[Any]:
    """Empty documents are left out."""
    if len(data) > LARGEST_FILE:
        raise InputError(f"{source} is larger than the limit of {format_bytes(LARGEST_FILE)}")
    text = data.decode(json.detect_encoding(data), errors="replace")
    if sum(map(text.count, _SEPARATORS)) > MOST_SEPARATORS:
        raise InputError(f"{source} has too many values: the limit is {MOST_SEPARATORS} of the signs {_SEPARATORS}")
    parts = _NEXT_OBJECT.split(text)
    with suppress(ValueError, RecursionError, ComposerError):  # PyYAML names the line, as JSON is YAML too
        return [document for part in parts if (document := _read_json(part)) is not None]
    try:
        return [document for document in yaml.load_all("--- ".join(parts), loader) if document is not None]
    except ReaderError as error:
        line, cause = text.count("\n", 0, text.find(chr(error.character))), error.reason
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        cause = " ".join(filter(None, (error.problem, error.context)))
    except Exception as error:  # PyYAML lets Python's own errors through, as for a tag that is not UTF-8
        raise InputError(f"{source} is not valid YAML: {printable(str(error)[:200])}") from None
    written = "".join(text.splitlines()[line : line + 1]).strip(" ")
    raise InputError(f"{source}, line {line + 1}: {printable(cause[:200])}, in {quoted(written)}")


def _read_json(text: str) -> Any:
    """PyYAML cannot read JSON's escaped emoji, and takes 20 times as long."""
    value = json.loads(text, object_pairs_hook=_unique, parse_int=as_typed, parse_float=as_typed, parse_constant=str)
    _check_json(value, 0)
    return value


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        raise ValueError("a key is given twice")
    return mapping


def _check_json(value: Any, depth: int) -> None:
    if isinstance(value, str):
        value.encode()  # fails on half of a surrogate pair
    elif isinstance(value, dict | list):
        _check_depth(depth, None)
        for child in [*value, *value.values()] if isinstance(value, dict) else value:
            _check_json(child, depth + 1)


def _check_depth(depth: int, mark: Any) -> None:
    if depth >= DEEPEST_NESTING:
        raise ComposerError(problem=f"values may be nested at most {DEEPEST_NESTING} deep", problem_mark=mark)
