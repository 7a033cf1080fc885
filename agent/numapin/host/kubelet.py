"""The kubelet's settings that bear on pinning, from whichever of their sources can be read.

They are merged as the kubelet merges them: its file, then each drop-in file, then its flags. The agent may not see all
of these, so where the state files and the Node object speak, they win.

The agent does not ask the kubelet's /configz. Through the API server, that takes a right which also runs commands in
every pod. Asked directly, a kubelet with a self-signed certificate could not be verified before it got the token.
"""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

from numapin.config.keys import Config
from numapin.config.plan import make_plan
from numapin.documents import read_file, source_name
from numapin.errors import InputError
from numapin.host.go_yaml import parse_go_yaml
from numapin.host.kubelet_launch import Launch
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
    runtime_endpoint: str | None = None
    doubt: str | None = None
    """Why the kubelet's reservedSystemCPUs may be other than `reserved_cpus`."""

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
            runtime_endpoint=str(config.get("containerRuntimeEndpoint") or "").removeprefix("unix://") or None,
        )

    def with_node(self, node: Mapping[str, Any] | None) -> Self:
        """Corrected by the Node object, whose capacity less allocatable is what the kubelet really reserves."""
        status = _mapping(_mapping(node).get("status"))
        capacity, allocatable = (_mapping(status.get(key)).get("cpu") for key in ("capacity", "allocatable"))
        if capacity is None or allocatable is None:
            return self
        millis = max(0, parse_millis(capacity) - parse_millis(allocatable))
        if millis == 0 or millis % 1000:  # a list of CPUs would make it a whole number
            return replace(self, reserved_cpus=None, reserved_millis=millis, doubt=None)
        if millis == self.reserved_millis:
            return self
        if self.reserved_millis is None:
            doubt = "its configuration cannot be seen"
        else:
            doubt = f"the Node shows that it reserves {millis}m, but its files give {self.reserved_millis}m"
        return replace(self, reserved_cpus=None, reserved_millis=millis, doubt=self.doubt or doubt)

    def unknown_reservation(self, config: Config) -> str | None:
        """Says so if numapin chooses its reserved CPUs without knowing the kubelet's."""
        if self.doubt is None or config.reserved_cpus:
            return None
        return f"cannot tell which CPUs the kubelet keeps for the system, so they may be granted: {self.doubt}"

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


def read_kubelet(kubelet_dir: Path, launch: Launch | None = None) -> KubeletSettings:
    """Without a `launch`, config.yaml is all of the configuration. Never fails: what cannot be read stays unknown."""
    if launch is None:
        launch = Launch(file if os.path.isfile(file := kubelet_dir / "config.yaml") else None)
    settings = _configured(launch)
    return replace(
        settings,
        cpu_manager_policy=_policy_in(kubelet_dir / "cpu_manager_state") or settings.cpu_manager_policy,
        memory_manager_policy=_policy_in(kubelet_dir / "memory_manager_state") or settings.memory_manager_policy,
    )


def _configured(launch: Launch) -> KubeletSettings:
    config: Mapping[str, Any] = {}
    doubt = launch.error
    try:
        for file in _config_files(launch):
            try:
                config = _patched(config, _parsed(read_file(file), source_name(file)))
            except InputError as error:
                doubt = doubt or str(error)
    except OSError as error:
        doubt = doubt or f"cannot read {source_name(Path(error.filename))}: {error.strerror}"
    if launch.is_exact and "reservedSystemCPUs" in launch.overrides:
        doubt = None  # no file can override it
    doubt = doubt or _replaced(launch)
    config = {**config, **launch.overrides}
    if not (config or (launch.is_exact and not doubt)):
        return KubeletSettings(doubt=doubt)
    try:
        return replace(KubeletSettings.from_config(config), doubt=doubt)
    except InputError as error:
        return KubeletSettings(doubt=f"its configuration cannot be read: {error}")


def _config_files(launch: Launch) -> Iterator[Path]:
    if launch.config:
        yield launch.config
    if launch.config_dir:
        yield from _drop_ins(launch.config_dir)


def _drop_ins(directory: Path) -> Iterator[Path]:
    """By name, with the files of a subdirectory in its place."""
    for path in sorted(directory.iterdir()):
        if path.is_dir() and not path.is_symlink():
            yield from _drop_ins(path)
        elif path.name.endswith(".conf"):
            yield path


def _patched(config: Mapping[str, Any], patch: Mapping[str, Any]) -> Mapping[str, Any]:
    """A JSON merge patch, to the depth of the keys in use. A null stays, and reads like an absent key."""
    maps = {key: {**_mapping(config.get(key)), **value} for key, value in patch.items() if isinstance(value, Mapping)}
    return {**config, **patch, **maps}


def _replaced(launch: Launch) -> str | None:
    """A file that is mounted by itself keeps its old content when the host renames another over it."""
    for file in filter(None, (launch.config, *launch.flag_files)):
        with suppress(OSError):
            if file.stat().st_nlink == 0:
                return f"{file.name} has been replaced on the host, which shows only once the agent's pod is deleted"
    return None


def _policy_in(state_file: Path) -> str | None:
    with suppress(InputError):
        if isinstance(policy := _parsed(read_file(state_file), source_name(state_file)).get("policyName"), str):
            return policy
    return None


@lru_cache(maxsize=64)
def _parsed(data: bytes, source: str) -> Mapping[str, Any]:
    """The files are read again and again, but each version is parsed, and warned of, once."""
    documents = parse_go_yaml(data, source, "the kubelet", log.warning)
    return _mapping(documents[0]) if documents else {}


def _mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}
