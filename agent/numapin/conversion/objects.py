"""Finds what there is to convert in some files, and joins the results into one configuration."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from numapin.config.file import ConfigFile
from numapin.conversion.balloons import convert_balloons
from numapin.conversion.keys import Json, Keys, Loss
from numapin.conversion.kubelet import convert_kubelet
from numapin.conversion.nri_plugins import convert_topology_aware
from numapin.errors import InputError
from numapin.host.go_yaml import parse_go_yaml
from numapin.text import printable, quoted
from numapin.topology.machine import Machine

_BALLOONS, _TOPOLOGY_AWARE, _KUBELET = "BalloonsPolicy", "TopologyAwarePolicy", "KubeletConfiguration"
_DEFAULT = "default"
_LABELS = {"group": "config.nri/group", "node": "kubernetes.io/hostname"}  # a node's own object comes last, and wins


class FoundSettings(NamedTuple):
    kind: str
    name: str
    settings: Any
    source: str
    path: str


class Conversion(NamedTuple):
    config: Json
    losses: list[Loss]


def find_settings(data: bytes, source: str, warn: Callable[[str], None]) -> list[FoundSettings]:
    documents = parse_go_yaml(data, source, "Kubernetes", warn)
    if not (found := list(_settings_in(documents, source, warn))):
        kind = next((each["kind"] for each in documents if isinstance(each, dict) and "kind" in each), None)
        seen = f"; its kind is {quoted(kind)}" if kind else ""
        raise InputError(f"{source} has no {_BALLOONS}, {_TOPOLOGY_AWARE} or {_KUBELET}{seen}")
    return found


def convert(found: list[FoundSettings], machine: Machine | None) -> Conversion:
    """Raises InputError rather than give a configuration that the agent would refuse."""
    if len(kinds := sorted({each.kind for each in found})) > 1:
        raise InputError(f"only one program sets a node's CPUs; convert the {kinds[0]} or the {kinds[1]}, not both")
    losses: list[Loss] = []
    if kinds == [_KUBELET]:
        merged: Json = {}
        for each in found:
            merged = _with_drop_in(merged, each.settings)
        config = convert_kubelet(Keys(merged, ", ".join(each.source for each in found), found[0].path, losses))
    else:
        converter = convert_balloons if kinds == [_BALLOONS] else convert_topology_aware
        configs: dict[str, Json] = {}
        for each in found:
            if each.name in configs:
                raise InputError(f"{each.source}: two objects are named {quoted(each.name)}; keep one")
            source = f"{each.source}: {printable(each.name)}" if len(found) > 1 else each.source
            keys = Keys(each.settings, source, each.path, losses)
            if each.name == _DEFAULT or each.name.partition(".")[0] in _LABELS:
                configs[each.name] = converter(keys, machine)
            else:
                keys.lose("", f"nri-plugins reads only objects named {_DEFAULT}, group.NAME and node.NAME")
        config = _with_overrides(configs)
    ConfigFile([config], "the converted configuration")
    return Conversion(config, losses)


def _settings_in(documents: Iterable[Any], source: str, warn: Callable[[str], None]) -> Iterator[FoundSettings]:
    for document in documents:
        match document:
            case {"kind": "BalloonsPolicy" | "TopologyAwarePolicy" as kind}:
                name = Keys(document, source).section("metadata").take("name", str, _DEFAULT)
                yield FoundSettings(kind, name, document.get("spec") or {}, source, "spec")
            case {"kind": "KubeletConfiguration"}:
                yield FoundSettings(_KUBELET, "", document, source, "")
            case {"kubeletconfig": dict(settings)}:  # the kubelet's /configz
                yield FoundSettings(_KUBELET, "", settings, source, "kubeletconfig")
            case {"kind": "ConfigMap", "data": {"kubelet": str(text)}}:  # kubeadm's
                yield from find_settings(text.encode(), f"{source}: kubelet", warn)
            case {"config": {"balloonTypes": _} as settings}:  # the values of a chart of nri-plugins
                yield FoundSettings(_BALLOONS, _DEFAULT, settings, source, "config")
            case {"config": {"reservedResources": _} as settings}:
                yield FoundSettings(_TOPOLOGY_AWARE, _DEFAULT, settings, source, "config")
            case {"items": list(items)}:
                yield from _settings_in(items, source, warn)


def _with_drop_in(base: Any, over: Any) -> Any:
    if isinstance(base, dict) and isinstance(over, dict):
        return base | {key: _with_drop_in(base.get(key), value) for key, value in over.items()}
    return over


def _with_overrides(configs: dict[str, Json]) -> Json:
    """nri-plugins applies one object whole, so an override blanks every key that only the others set."""
    base = configs.get(_DEFAULT, {"mode": "observe"})  # it leaves alone a node that has no object
    blanks = dict.fromkeys(key for config in (base, *configs.values()) for key in config)
    overrides = [
        {"matchLabels": {label: name.partition(".")[2]}, "config": blanks | config}
        for scope, label in _LABELS.items()
        for name, config in configs.items()
        if name.partition(".")[0] == scope
    ]
    return base | ({"overrides": overrides} if overrides else {})
