"""The kubelet's settings that bear on pinning, from whichever of their sources can be read.

Its flags override its configuration file, so where the state files and the Node object speak, they win.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

from numapin.documents import read_file, source_name
from numapin.errors import InputError
from numapin.host.go_yaml import parse_go_yaml
from numapin.policy.config import Config
from numapin.policy.plan import make_plan
from numapin.quantity import parse_millis
from numapin.topology.cpuset import parse_cpulist
from numapin.topology.machine import Machine

log = logging.getLogger(__name__)

STATIC_POLICY_CAUSE = "the kubelet has cpuManagerPolicy: static, so it overwrites the cpusets that numapin sets"
STATIC_POLICY_FIX = (
    "drain the node, set cpuManagerPolicy: none, delete cpu_manager_state from the kubelet's directory, "
    "then restart the kubelet and numapin's pod"
)


@dataclass(frozen=True, slots=True)
class KubeletSettings:
    """None stands for unknown."""

    cpu_manager_policy: str | None = None
    memory_manager_policy: str | None = None
    reserved_cpus: int | None = None
    """reservedSystemCPUs, where it is set."""
    reserved_millis: int | None = None
    """The CPU that the scheduler does not give to pods."""

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """From a KubeletConfiguration: the kubelet's file, or the `kubeletconfig` of its /configz."""
        listed = config.get("reservedSystemCPUs")
        cpus = parse_cpulist("" if listed is None else str(listed))
        amounts = (_mapping(config.get(key)).get("cpu") or 0 for key in ("kubeReserved", "systemReserved"))
        return cls(
            cpu_manager_policy=str(config.get("cpuManagerPolicy") or "none"),
            memory_manager_policy=str(config.get("memoryManagerPolicy") or "None"),
            reserved_cpus=cpus or None,
            reserved_millis=cpus.bit_count() * 1000 or sum(map(parse_millis, amounts)),
        )

    def with_node(self, node: Mapping[str, Any] | None) -> Self:
        """Corrected by the Node object, whose capacity less allocatable is what the kubelet really reserves."""
        status = _mapping(_mapping(node).get("status"))
        capacity, allocatable = (_mapping(status.get(key)).get("cpu") for key in ("capacity", "allocatable"))
        if capacity is None or allocatable is None:
            return self
        millis = max(0, parse_millis(capacity) - parse_millis(allocatable))
        if millis == self.reserved_millis:
            return self
        return replace(self, reserved_cpus=None, reserved_millis=millis)

    @property
    def reserved_count(self) -> int | None:
        """Rounded up to whole CPUs."""
        return None if self.reserved_millis is None else -(-self.reserved_millis // 1000)

    @property
    def conflict(self) -> str | None:
        """Why numapin cannot work beside this kubelet, with the fix."""
        return f"{STATIC_POLICY_CAUSE}; {STATIC_POLICY_FIX}" if self.cpu_manager_policy == "static" else None

    def as_default_for(self, config: Config, machine: Machine) -> Config:
        """The configuration, with the kubelet's reservation wherever it has none of its own.

        The scheduler hands out all that the kubelet does not reserve. Where that includes a part of numapin's reserved
        CPUs, the part is room for shared containers, unless the configuration chose to reserve more.
        """
        is_own = bool(config.reserved_cpus or config.reserved_cpu_count)
        config = config if is_own else self._with_reservation(config, machine)
        if config.shared_on_reserved is not None or self.reserved_millis is None:
            return config
        count = make_plan(machine, config).reserved.bit_count()
        handed_out = count * 1000 - self.reserved_millis
        if handed_out <= 0 or (is_own and count != self.reserved_count):
            return config
        return config.model_copy(update={"shared_on_reserved": handed_out})

    def _with_reservation(self, config: Config, machine: Machine) -> Config:
        if cpus := (self.reserved_cpus or 0) & machine.online:
            return config.model_copy(update={"reserved_cpus": cpus})
        # Rounding up must not take a small machine's last CPU.
        if count := min(self.reserved_count or 0, machine.online.bit_count() - 1):
            return config.model_copy(update={"reserved_cpu_count": count})
        return config


def read_kubelet(kubelet_dir: Path) -> KubeletSettings:
    """From config.yaml and the managers' state files. Never fails: what cannot be read stays unknown."""
    settings = KubeletSettings()
    if config := _read_mapping(kubelet_dir / "config.yaml"):
        try:
            settings = KubeletSettings.from_config(config)
        except InputError as error:
            log.warning("ignoring the kubelet's config.yaml: %s", error)
    return replace(
        settings,
        cpu_manager_policy=_policy_in(kubelet_dir / "cpu_manager_state") or settings.cpu_manager_policy,
        memory_manager_policy=_policy_in(kubelet_dir / "memory_manager_state") or settings.memory_manager_policy,
    )


def _policy_in(state_file: Path) -> str | None:
    policy = _read_mapping(state_file).get("policyName")
    return policy if isinstance(policy, str) else None


def _read_mapping(path: Path) -> Mapping[str, Any]:
    try:
        return _parsed(read_file(path), source_name(path)) if path.is_file() else {}
    except (InputError, OSError) as error:
        log.warning("ignoring a file of the kubelet's: %s", error)
        return {}


@lru_cache(maxsize=4)
def _parsed(data: bytes, source: str) -> Mapping[str, Any]:
    """The files are read again and again, but each version is parsed, and warned of, once."""
    try:
        documents = parse_go_yaml(data, source, "the kubelet", log.warning)
    except InputError as error:
        log.warning("ignoring a file of the kubelet's: %s", error)
        return {}
    return _mapping(documents[0]) if documents else {}


def _mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}
