"""How the kubelet was started: its flags, and the configuration files that they name.

Its command line says so exactly. Where that cannot be seen, as in the chart's pod, the files that the command line is
made from stand in for it.
"""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numapin.errors import InputError
from numapin.host.paths import HostPaths
from numapin.host.platforms import on_host, platform_at

_TEXT_FLAGS = {
    "--config": "config",
    "--config-dir": "configDir",
    "--reserved-cpus": "reservedSystemCPUs",
    "--cpu-manager-policy": "cpuManagerPolicy",
    "--memory-manager-policy": "memoryManagerPolicy",
    "--container-runtime-endpoint": "containerRuntimeEndpoint",
}
_MAP_FLAGS = {"--kube-reserved": "kubeReserved", "--system-reserved": "systemReserved"}
_PACKAGES_FLAG_FILES = ("/etc/default/kubelet", "/etc/sysconfig/kubelet")
_VARIABLE = re.compile(r"[A-Z_]+=")
# MicroK8s expands these in its file of flags.
_SNAP_DIRS = {"${SNAP_DATA}": "/var/snap/microk8s/current", "${SNAP_COMMON}": "/var/snap/microk8s/common"}


@dataclass(frozen=True, slots=True)
class Launch:
    config: Path | None = None
    config_dir: Path | None = None
    overrides: dict[str, Any] = field(default_factory=dict)
    """What the flags set, by the keys of a KubeletConfiguration."""
    flag_files: tuple[Path, ...] = ()
    is_exact: bool = False
    """It comes from the command line."""
    error: str | None = None
    """Why the flag files cannot be read."""


class LaunchFinder:
    def __init__(self, paths: HostPaths) -> None:
        self._paths = paths
        self._pid = "none"
        self._arguments: list[str] | None = None
        """Kept while the kubelet restarts."""

    def __call__(self) -> Launch:
        paths = self._paths
        if (arguments := self._command_line()) is not None:
            flags = _read_flags(arguments)
            config, config_dir = (self._on_host(flags.pop(key, None)) for key in ("config", "configDir"))
            return Launch(config, config_dir, flags, is_exact=True)

        platform = platform_at(paths.root)
        named = [platform.kubelet_flags] if platform and platform.kubelet_flags else _PACKAGES_FLAG_FILES
        later = [paths.kubelet_flags] if paths.kubelet_flags else [on_host(paths.root, name) for name in named]
        files = tuple(filter(os.path.isfile, [paths.kubelet_dir / "kubeadm-flags.env", *later]))
        flags, failure = {}, None
        try:
            flags = _read_flags([word for file in files for word in _words(file)])
        except InputError as error:
            failure = str(error)
        config = self._on_host(flags.pop("config", platform and platform.kubelet_config))
        config_dir = self._on_host(flags.pop("configDir", None))
        mounted = paths.kubelet_dir / "config.yaml"  # the chart puts the file here, wherever the host has it
        if config is None or (not os.path.exists(config) and os.path.isfile(mounted)):
            config = mounted if os.path.isfile(mounted) else None
        usual_dir = self._on_host(platform.kubelet_config_dir if platform else None)
        if config_dir is None and usual_dir and os.path.isdir(usual_dir):
            config_dir = usual_dir
        return Launch(config, paths.kubelet_config_dir or config_dir, flags, files, error=failure)

    def _on_host(self, path: str | None) -> Path | None:
        return on_host(self._paths.root, path) if path else None

    def _command_line(self) -> list[str] | None:
        for pid in self._pids():
            if (arguments := _kubelet_arguments(self._paths.host_proc / pid)) is not None:
                self._pid, self._arguments = pid, arguments
                break
        return self._arguments

    def _pids(self) -> Iterator[str]:
        yield self._pid
        with suppress(OSError):
            yield from filter(str.isdecimal, os.listdir(self._paths.host_proc))


def _kubelet_arguments(process: Path) -> list[str] | None:
    try:
        program, *arguments = os.fsdecode((process / "cmdline").read_bytes()).removesuffix("\0").split("\0")
    except OSError:
        return None
    if os.path.basename(program) != "kubelet" or "--version" in arguments:
        return None
    with suppress(OSError):
        # Any pod or user can start a program of that name. The node's own is root's, in no nested PID namespace.
        if re.search(rb"^(Uid:\t[^0]|NSpid:\t\d+\t)", (process / "status").read_bytes(), re.MULTILINE):
            return None
    return arguments


def _words(file: Path) -> Iterator[str]:
    """Of a file that lists flags, bare or in the variables of a systemd environment file."""
    try:
        text = file.read_text(encoding="utf-8-sig")
        for variable, directory in _SNAP_DIRS.items():
            text = text.replace(variable, directory)
        for word in shlex.split(text.replace("\\\n", " "), comments=True):
            yield from shlex.split(word.partition("=")[2]) if _VARIABLE.match(word) else [word]
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the flags in {file}: {error}") from None


def _read_flags(arguments: Sequence[str]) -> dict[str, Any]:
    """As in the kubelet, a repeated flag replaces a text, and adds to a map."""
    found: dict[str, Any] = {}
    words = iter(arguments)
    for word in words:
        flag, has_value, value = word.partition("=")
        flag = flag.replace("_", "-")
        if flag in _TEXT_FLAGS:
            found[_TEXT_FLAGS[flag]] = value if has_value else next(words, "")
        elif flag in _MAP_FLAGS:
            pairs = (pair.partition("=") for pair in (value if has_value else next(words, "")).split(","))
            found.setdefault(_MAP_FLAGS[flag], {}).update((key.strip(), amount.strip()) for key, _, amount in pairs)
    return found
