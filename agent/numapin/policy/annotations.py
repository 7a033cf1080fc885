"""Reads a pod's annotations. A pod writes them, so one that cannot be read costs only a complaint."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from numapin.errors import InputError
from numapin.policy.affinity_config import LONGEST_VALUE
from numapin.policy.options import READERS, Options, Settings
from numapin.policy.peer_annotations import PEER_DOMAIN, PEER_READERS, WITHOUT_EQUIVALENT
from numapin.policy.pod_rules import RULE_ANNOTATIONS
from numapin.text import quoted, suggestion

DOMAIN = "numapin.dev"
CRIO_DOMAIN = ".crio.io"
MOST_ANNOTATIONS = 128
MOST_COMPLAINTS = 8

_RULE_KEYS = tuple(RULE_ANNOTATIONS.values())
_PEER_ORDER = {key: index for index, key in enumerate(PEER_READERS)}


class _Scope(IntEnum):
    """A later one beats an earlier one."""

    PEER_BARE = 0
    PEER_POD = 1
    POD = 2
    PEER_CONTAINER = 3
    CONTAINER = 4


class _Address(NamedTuple):
    scope: _Scope
    key: str
    container: str = ""


@dataclass(frozen=True, slots=True)
class PodOptions:
    default: Options = field(default_factory=Options)
    by_container: Mapping[str, Options] = field(default_factory=dict)
    complaints: tuple[str, ...] = ()

    def of(self, container: str) -> Options:
        return self.by_container.get(container, self.default)


_UNANNOTATED = PodOptions()


def is_read(name: str) -> bool:
    """Whether numapin acts on this annotation or complains about it. All others can be dropped unread."""
    return "numapin" in name or PEER_DOMAIN in name or CRIO_DOMAIN in name


def read_annotations(annotations: Mapping[str, str]) -> PodOptions:
    names = [name for name in annotations if is_read(name) and CRIO_DOMAIN not in name]
    if not names:
        return _UNANNOTATED
    if len(names) > MOST_ANNOTATIONS:
        return PodOptions(complaints=(f"all {len(names)} annotations are ignored: the limit is {MOST_ANNOTATIONS}",))
    read: dict[_Address, Settings] = {}
    complaints = []
    for name in sorted(set(names) - RULE_ANNOTATIONS.keys()):
        try:
            address = _peer_address(name) if PEER_DOMAIN in name else _address(name)
            read[address] = _settings(address, annotations[name])
        except InputError as error:
            complaints.append(f"{quoted(name)} is ignored: {error}")
    by_container = {address.container: _options(read, address.container) for address in read if address.container}
    return PodOptions(_options(read, ""), by_container, tuple(complaints[:MOST_COMPLAINTS]))


def _address(name: str) -> _Address:
    prefix, _, rest = name.partition("/")
    if prefix == DOMAIN:
        if rest not in READERS:
            raise InputError(f"unknown key; {suggestion(rest, [*READERS, *_RULE_KEYS])}")
        return _Address(_Scope.POD, rest)
    key = prefix.removesuffix(f".{DOMAIN}")
    if key == prefix or not rest:
        raise InputError(f'write "{DOMAIN}/<key>" for the pod, or "<key>.{DOMAIN}/<container>" for one container')
    if key in _RULE_KEYS:
        raise InputError(f'a rule is for the whole pod; write "{DOMAIN}/{key}"')
    if key not in READERS:
        raise InputError(f"unknown key; {suggestion(key, READERS)}")
    return _Address(_Scope.CONTAINER, key, rest)


def _peer_address(name: str) -> _Address:
    prefix, _, scope = name.partition("/")
    key = prefix.removesuffix(f".{PEER_DOMAIN}")
    if prefix == PEER_DOMAIN:
        raise InputError(f"numapin has no equivalent; see {DOMAIN}/same-node, {DOMAIN}/together and {DOMAIN}/apart")
    if key in WITHOUT_EQUIVALENT:
        raise InputError("numapin has no equivalent")
    if key not in PEER_READERS:
        raise InputError(f"unknown key; {suggestion(key, PEER_READERS)}")
    if scope in ("", "pod"):
        return _Address(_Scope.PEER_POD if scope else _Scope.PEER_BARE, key)
    kind, _, container = scope.partition(".")
    if kind != "container" or not container:
        raise InputError('the scope must be "/pod" or "/container.<name>"')
    return _Address(_Scope.PEER_CONTAINER, key, container)


def _settings(address: _Address, value: str) -> Settings:
    if len(value) > LONGEST_VALUE:
        raise InputError(f"its value may have at most {LONGEST_VALUE} characters, not {len(value)}")
    readers = READERS if address.scope in (_Scope.POD, _Scope.CONTAINER) else PEER_READERS
    return readers[address.key](value.strip())


def _options(read: Mapping[_Address, Settings], container: str) -> Options:
    narrowest = {address.key: address for address in sorted(read) if address.container in ("", container)}
    settings: Settings = {}
    for address in sorted(narrowest.values(), key=lambda each: (each.scope, _PEER_ORDER.get(each.key, 0))):
        settings |= read[address]
        if address.container and Options(**read[address]).requires_exclusive:
            settings["named_requirement"] = True
    return Options(**settings)
