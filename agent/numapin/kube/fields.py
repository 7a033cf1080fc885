"""Reading the parts of an object that may have been written by hand, and writing a time."""

from datetime import UTC, datetime

from numapin.errors import InputError
from numapin.kube.client import Json
from numapin.text import quoted


def section(parent: Json, *keys: str) -> Json:
    """The mapping under these keys; empty where one is absent or null."""
    for key in keys:
        value = parent.get(key)
        if value is not None and not isinstance(value, dict):
            raise InputError(f"{key}: a mapping belongs here, not {quoted(value)}")
        parent = value or {}
    return parent


def sections(parent: Json, key: str) -> list[Json]:
    value = parent.get(key)
    if value is not None and not (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
        raise InputError(f"{key}: a list of mappings belongs here, not {quoted(value)}")
    return value or []


def text(parent: Json, key: str, default: str = "") -> str:
    value = parent.get(key)
    if isinstance(value, str):
        return value or default
    if isinstance(value, dict | list):
        raise InputError(f"{key}: text belongs here, not {quoted(value)}")
    return default if value is None else str(value)


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
