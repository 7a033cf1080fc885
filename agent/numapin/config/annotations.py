"""Reads a pod's annotations. A pod writes them, so one that cannot be read costs only a complaint."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from numapin.config.affinity import LONGEST_VALUE, RULE_ANNOTATIONS
from numapin.config.irq_affinity import LONGEST_IRQ_AFFINITY
from numapin.config.options import BUILT_IN_POOLS, READERS, Options, Reader, Settings
from numapin.config.peer_annotations import (
    CRIO_DOMAIN,
    CRIO_READERS,
    MEMORY_POLICY_READERS,
    PEER_DOMAIN,
    PEER_READERS,
    WITHOUT_EQUIVALENT,
)
from numapin.config.process_policies import MEMORY_POLICY_DOMAIN
from numapin.errors import InputError
from numapin.text import quoted, suggestion

DOMAIN = "numapin.dev"
MOST_ANNOTATIONS = 128
MOST_COMPLAINTS = 8
_MOST_YAML = 2 * LONGEST_IRQ_AFFINITY  # characters in all of a pod's annotations, because YAML is slow to read

_RULE_KEYS = tuple(RULE_ANNOTATIONS.values())
_YAML_KEYS = ("irq-affinity", "policy")
_ALL_PEER_READERS: Mapping[str, Reader] = {**PEER_READERS, **MEMORY_POLICY_READERS}
_PEER_ORDER = {key: index for index, key in enumerate(PEER_READERS)}


class _Scope(IntEnum):
    """A later one beats an earlier one."""

    CRIO_POD = 0
    PEER_BARE = 1
    PEER_POD = 2
    POD = 3
    CRIO_CONTAINER = 4
    PEER_CONTAINER = 5
    CONTAINER = 6


_READERS = (
    dict.fromkeys(_Scope, _ALL_PEER_READERS)
    | dict.fromkeys((_Scope.POD, _Scope.CONTAINER), READERS)
    | dict.fromkeys((_Scope.CRIO_POD, _Scope.CRIO_CONTAINER), CRIO_READERS)
)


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


class _UnknownKey(InputError):
    """The search for the nearest spelling is slow, so it waits until the complaint is shown."""

    def __init__(self, key: str, valid: Iterable[str]) -> None:
        self._key, self._valid = key, valid

    def __str__(self) -> str:
        return f"unknown key; {suggestion(self._key, self._valid)}"


_UNANNOTATED = PodOptions()


def is_read(name: str) -> bool:
    """Whether numapin acts on this annotation or complains about it. All others can be dropped unread."""
    is_peers = PEER_DOMAIN in name or MEMORY_POLICY_DOMAIN in name
    return "numapin" in name or is_peers or (CRIO_DOMAIN in name and _is_crio(name))


def _no_named_pools(name: str) -> None:
    raise InputError(f"{quoted(name)} is not allowed; {suggestion(name, BUILT_IN_POOLS)}")


def read_annotations(
    annotations: Mapping[str, str], *, on_crio: bool = False, check_pool: Callable[[str], None] = _no_named_pools
) -> PodOptions:
    """CRI-O passes its own annotations on only where it acts on them itself, so there they are left to it.

    `check_pool` raises InputError for the name of a pool that the pod cannot use.
    """
    names = list(filter(is_read, annotations))
    if not names:
        return _UNANNOTATED
    if len(names) > MOST_ANNOTATIONS:
        return PodOptions(complaints=(f"all annotations are ignored: the limit is {MOST_ANNOTATIONS}",))
    read: dict[_Address, Settings] = {}
    errors, yaml_left = [], _MOST_YAML
    for name in sorted(set(names) - RULE_ANNOTATIONS.keys()):
        if on_crio and _is_crio(name):
            continue
        try:
            address, value = _address_of(name), annotations[name]
            if address.key in _YAML_KEYS and (yaml_left := yaml_left - max(len(value), 128)) < 0:
                raise InputError(f"a pod may have at most 16 of these, with {_MOST_YAML} characters in all")
            settings = _settings(address, value)
            if settings.get("named_pool"):
                check_pool(settings["named_pool"])
            read[address] = settings
        except InputError as error:
            errors.append((name, error))
    complaints = tuple(f"{quoted(name)} is ignored: {error}" for name, error in errors[:MOST_COMPLAINTS])
    scoped: dict[str, list[_Address]] = {"": []}
    for address in read:
        scoped.setdefault(address.container, []).append(address)
    of_pod = scoped.pop("")
    by_container = {container: _options(read, [*of_pod, *own]) for container, own in scoped.items()}
    return PodOptions(_options(read, of_pod), by_container, complaints)


def _is_crio(name: str) -> bool:
    return name.partition("/")[0].endswith(f".{CRIO_DOMAIN}")


def _address_of(name: str) -> _Address:
    if _is_crio(name):
        return _crio_address(name)
    is_peers = PEER_DOMAIN in name or MEMORY_POLICY_DOMAIN in name
    return _peer_address(name) if is_peers else _address(name)


def _crio_address(name: str) -> _Address:
    prefix, _, container = name.partition("/")
    key = prefix.removesuffix(f".{CRIO_DOMAIN}")
    if key == "cpu-shared":
        raise InputError("for shared CPUs besides its own, request 1.5 CPUs or the like, or set sharedCPUs in a claim")
    if key not in CRIO_READERS:
        raise InputError(f"of CRI-O's keys, numapin reads only {', '.join(CRIO_READERS)}")
    return _Address(_Scope.CRIO_CONTAINER if container else _Scope.CRIO_POD, key, container)


def _address(name: str) -> _Address:
    prefix, _, rest = name.partition("/")
    if prefix == DOMAIN:
        if rest not in READERS:
            raise _UnknownKey(rest, [*READERS, *_RULE_KEYS])
        return _Address(_Scope.POD, rest)
    key = prefix.removesuffix(f".{DOMAIN}")
    if key == prefix or not rest:
        raise InputError(f'write "{DOMAIN}/<key>" for the pod, or "<key>.{DOMAIN}/<container>" for one container')
    if key in _RULE_KEYS:
        raise InputError(f'a rule is for the whole pod; write "{DOMAIN}/{key}"')
    if key not in READERS:
        raise _UnknownKey(key, READERS)
    return _Address(_Scope.CONTAINER, key, rest)


def _peer_address(name: str) -> _Address:
    prefix, _, scope = name.partition("/")
    domain, readers = (
        (PEER_DOMAIN, PEER_READERS) if PEER_DOMAIN in name else (MEMORY_POLICY_DOMAIN, MEMORY_POLICY_READERS)
    )
    key = prefix.removesuffix(f".{domain}")
    if prefix == PEER_DOMAIN:
        raise InputError(f"numapin has no equivalent; see {DOMAIN}/same-node, {DOMAIN}/together and {DOMAIN}/apart")
    if key in WITHOUT_EQUIVALENT:
        raise InputError("numapin has no equivalent")
    if key not in readers:
        raise _UnknownKey(key, readers)
    if scope in ("", "pod"):
        return _Address(_Scope.PEER_POD if scope else _Scope.PEER_BARE, key)
    kind, _, container = scope.partition(".")
    if kind != "container" or not container:
        raise InputError('the scope must be "/pod" or "/container.<name>"')
    return _Address(_Scope.PEER_CONTAINER, key, container)


def _settings(address: _Address, value: str) -> Settings:
    longest = LONGEST_IRQ_AFFINITY if address.key in _YAML_KEYS else LONGEST_VALUE
    if len(value) > longest:
        raise InputError(f"its value may have at most {longest} characters")
    # The first line of YAML needs its indentation.
    return _READERS[address.scope][address.key](value if address.key in _YAML_KEYS else value.strip())


def _options(read: Mapping[_Address, Settings], addresses: list[_Address]) -> Options:
    narrowest = {address.key: address for address in sorted(addresses)}
    settings: Settings = {}
    for address in sorted(narrowest.values(), key=lambda each: (each.scope, _PEER_ORDER.get(each.key, 0))):
        settings |= read[address]
        if address.container:
            named = Options(**read[address])
            settings |= {"named_requirement": True} if named.requires_exclusive else {}
            settings |= {"named_host_setting": True} if named.asks_for_tuning else {}
    return Options(**settings, stated=frozenset(settings))
