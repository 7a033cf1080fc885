"""The annotations of nri-plugins, so that its users' manifests work unchanged."""

from collections.abc import Mapping

from numapin.config.irq_affinity import read_irq_affinity
from numapin.config.options import MEMORY_TYPES, OFF, Reader, Settings, boolean, memory_types, one_of, picks, pool, sets
from numapin.config.process_policies import (
    ALLOWED_MEMS,
    CPU_NODES,
    PEER_MEMORY_CLASSES,
    MemoryPolicy,
    read_peer_memory_policy,
)
from numapin.model.guarantees import CoreKind, Level

PEER_DOMAIN = "resource-policy.nri.io"

_HINT_SOURCES = dict.fromkeys(("mounts", "devices", "pod-resources"))
_CORE_KINDS = {"high": CoreKind.PERFORMANCE, "low": CoreKind.EFFICIENCY, "normal": None, "none": None, "default": None}


def _when_true(field: str, value: object) -> Reader:
    return lambda text: {field: value} if boolean(text) else {}


def _hints(text: str) -> Settings:
    words = [word.strip() for word in text.lower().split(",")]
    if len(words) > 1 or words[0] in _HINT_SOURCES:
        for word in words:
            one_of(word, _HINT_SOURCES)
        return {}
    return {} if words[0] == "all" or (words[0] != "none" and boolean(text)) else {"near_device": OFF}


def _memory_types(text: str) -> frozenset[str]:
    return frozenset(MEMORY_TYPES) if text.lower() == "mixed" else memory_types(text)


def _memory_policy(policy: MemoryPolicy | None) -> Settings:
    """A policy's nodes lie within the container's, so one that reaches further opens all of them to it."""
    reaches_further = policy and policy.nodes not in (ALLOWED_MEMS, CPU_NODES)
    return {"memory_policy": policy} | ({"memory": "all"} if reaches_further else {})


# Within one scope a later key beats an earlier one, so each requirement follows its preference.
PEER_READERS: Mapping[str, Reader] = {
    "balloon.balloons": lambda text: pool("shared" if text == "default" else text),
    "prefer-shared-cpus": sets("shared", boolean),
    "prefer-reserved-cpus": sets("reserved", boolean),
    "prefer-isolated-cpus": sets("isolated", lambda text: Level.PREFER if boolean(text) else OFF),
    "require-isolated-cpus": _when_true("isolated", Level.REQUIRE),
    "prefer-cpu-priority": picks("core_kind", _CORE_KINDS),
    "hide-hyperthreads": sets("one_thread_per_core", boolean),
    "cpu.preserve": sets("untouched", boolean),
    "memory.preserve": _when_true("memory", "untouched"),
    "memory-type": sets("memory_types", _memory_types),
    "topologyhints": _hints,
    "strict.topologyhints": _when_true("near_device", Level.REQUIRE),
    "irq-affinity": sets("irq_affinity", read_irq_affinity),
    "scheduling-class": lambda text: {"scheduling_class": text, "scheduling_policy": None},
}

# Of its memory-policy plugin, which has a domain of its own.
MEMORY_POLICY_READERS: Mapping[str, Reader] = {
    "class": lambda text: _memory_policy(one_of(text, PEER_MEMORY_CLASSES)),
    "policy": lambda text: _memory_policy(read_peer_memory_policy(text)),
}

WITHOUT_EQUIVALENT = (
    "allow.topologyhints",
    "blockioclass",
    "cold-start",
    "cpu-class",
    "deny.topologyhints",
    "pick-resources-by-hints",
    "rdtclass",
    "unlimited-burstable",
)
