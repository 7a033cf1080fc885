"""Whether an update of a running container can take its NVIDIA GPU away.

NVIDIA's legacy hook opens the devices to a container without telling the OCI runtime, which may close them again when
it applies an update. The runtime does know of devices that come through CDI, or that the device plugin lists.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from numapin.doctor.findings import Check, Finding
from numapin.errors import InputError
from numapin.host.runtime_config import CONTAINERD, read_runtime_config, read_toml, toml_table
from numapin.kube.client import Json

GPUS = Check("gpus")

_FIRST_WITH_CDI = (1, 18)  # the toolkit's mode `auto` means `legacy` before it
_RESOURCES = ("nvidia.com/gpu", "nvidia.com/mig-")  # network cards have others under that domain
_PLUGIN = "nvidia-device-plugin"
_GKE_PLUGIN = "nvidia-gpu-device-plugin"  # always lists the devices
_HOOK_DIRECTORIES = ("usr/share/containers/oci/hooks.d", "etc/containers/oci/hooks.d", "run/containers/oci/hooks.d")
# The configuration and the libraries: the GPU Operator's, which it uses in place of the packages'.
_TOOLKITS = (
    ("usr/local/nvidia/toolkit/.config/nvidia-container-runtime/config.toml", ("usr/local/nvidia/toolkit",)),
    ("etc/nvidia-container-runtime/config.toml", ("usr/lib/*-linux-gnu", "usr/lib64", "usr/lib")),
)
_FIX = (
    "set PASS_DEVICE_SPECS=true for NVIDIA's device plugin (its chart's compatWithCPUManager), or use NVIDIA Container "
    "Toolkit 1.18 or later with mode auto and no OCI hook; then restart the GPU pods, before numapin enforces"
)


class _Evidence(NamedTuple):
    is_safe: bool
    text: str


def check_gpus(node: Json, pods: Sequence[Json], root: Path | None, runtime: str | None) -> Iterator[Finding]:
    """Either the device plugin or the toolkit can make updates safe. A node without NVIDIA GPUs gets no finding."""
    if not _has_gpus(node, root):
        return
    plugins = [*_plugins_in_pods(pods), *(_plugins_on_host(root) if root else ())]
    toolkits = [*(_toolkits_on_host(root, runtime) if root else ()), *_toolkits_in_pods(pods)]
    seen = [*toolkits[:1], *plugins[:1]]
    if safe := [each.text for each in seen if each.is_safe]:
        yield GPUS.ok(f"updates leave containers their GPUs: {safe[0]}")
    elif seen:
        causes = [each.text for each in seen]
        causes += [] if toolkits else ["the toolkit's version and mode cannot be seen from here"]
        causes += [] if plugins else ["the device plugin's settings cannot be seen from here"]
        yield GPUS.warning(f"an update of a container's CPUs can remove its GPU: {', and '.join(causes)}", _FIX)
    else:
        yield GPUS.unknown(
            "cannot see whether NVIDIA's legacy hook gives containers their GPUs, which an update can then remove",
            f"give both the node's name and --host-root / on the node; if it does, {_FIX}",
        )


def _has_gpus(node: Json, root: Path | None) -> bool:
    capacity = node.get("status", {}).get("capacity", {})
    return (
        any(name.startswith(_RESOURCES) and amount != "0" for name, amount in capacity.items())
        or node.get("metadata", {}).get("labels", {}).get("nvidia.com/gpu.present") == "true"
        or bool(root and any(root.glob("proc/driver/nvidia/gpus/*")))
    )


def _environment(container: Json) -> dict[str, str]:
    return {each["name"]: each.get("value", "") for each in container.get("env", ())}


def _plugins_in_pods(pods: Sequence[Json]) -> Iterator[_Evidence]:
    """The image does not tell, because NVIDIA's other programs share it."""
    for container in (each for pod in pods for each in pod["spec"]["containers"]):
        words = [*container.get("command", ()), *container.get("args", ())]
        names = {container.get("name", "").removesuffix("-ctr"), *map(os.path.basename, words[:1])}
        if _GKE_PLUGIN in names:
            yield _Evidence(True, "the device plugin lists the devices for the runtime")
        elif _PLUGIN in names:
            yield from _plugin(words, _environment(container))


def _plugins_on_host(root: Path) -> Iterator[_Evidence]:
    for process in root.glob("proc/[0-9]*"):
        with suppress(OSError):
            words = os.fsdecode((process / "cmdline").read_bytes()).split("\0")
            if os.path.basename(words[0]) == _PLUGIN:
                variables = os.fsdecode((process / "environ").read_bytes()).split("\0")
                yield from _plugin(words, dict(each.partition("=")[::2] for each in variables))


def _plugin(words: Sequence[str], environment: Mapping[str, str]) -> Iterator[_Evidence]:
    """A flag overrules its variable, and both overrule the plugin's configuration file, which is not read."""

    def setting(flag: str, value: str = r"[= ](\S+)") -> str | None:
        found = re.search(f"-{flag}{value}", " ".join(words))
        return (found[1] or "true") if found else environment.get(flag.upper().replace("-", "_"))

    if (setting("pass-device-specs", r"(?:=(\S+))?") or "").lower() in ("1", "t", "true"):
        yield _Evidence(True, "the device plugin lists the devices for the runtime")
    elif "cdi-" in (setting("device-list-strategy") or ""):
        yield _Evidence(True, "the device plugin hands them out through CDI")
    elif not setting("config-file"):
        yield _Evidence(False, "the device plugin does not list the devices for the runtime")


def _toolkits_in_pods(pods: Sequence[Json]) -> Iterator[_Evidence]:
    for container in (each for pod in pods for each in pod["spec"]["containers"]):
        if "/container-toolkit" in (image := container.get("image", "")):
            mode = _environment(container).get("NVIDIA_CONTAINER_RUNTIME_MODE")
            yield from _toolkit(mode, _versions(r"container-toolkit:v?", [image]))


def _toolkits_on_host(root: Path, runtime: str | None) -> Iterator[_Evidence]:
    """The first is the one that counts. A file that cannot be read gives no evidence."""
    with suppress(InputError):
        config = read_runtime_config(root, runtime)
        if config and config.runtime != CONTAINERD:  # containerd runs no hooks of its own accord
            for hook in (file for each in _HOOK_DIRECTORIES for file in root.glob(f"{each}/*nvidia*.json")):
                yield _Evidence(False, f"the runtime runs NVIDIA's legacy hook, by /{hook.relative_to(root)}")
        if config and (fixed := re.search(r"nvidia-container-runtime\.(legacy|cdi)$", config.default_binary or "")):
            yield from _toolkit(fixed[1], [])
    for file, directories in _TOOLKITS:
        if os.path.exists(root / file):
            libraries = [path.name for each in directories for path in root.glob(f"{each}/libnvidia-container.so.*")]
            with suppress(InputError):
                mode = toml_table(read_toml(root / file), "nvidia-container-runtime").get("mode")
                yield from _toolkit(mode, _versions(r"\.so\.", libraries))
            return


def _versions(prefix: str, names: Sequence[str]) -> list[tuple[int, int]]:
    found = (re.search(prefix + r"(\d{1,9})\.(\d{1,9})", name) for name in names)
    return [(int(each[1]), int(each[2])) for each in found if each]


def _toolkit(mode: object, versions: Sequence[tuple[int, int]]) -> Iterator[_Evidence]:
    if mode == "legacy":
        yield _Evidence(False, "NVIDIA Container Toolkit is set to its legacy hook")
    elif mode in ("cdi", "jit-cdi", "csv"):
        yield _Evidence(True, f"NVIDIA Container Toolkit is in mode {mode}")
    elif versions:
        major, minor = max(versions)
        is_safe = (major, minor) >= _FIRST_WITH_CDI
        way = "CDI" if is_safe else "its legacy hook"
        yield _Evidence(is_safe, f"NVIDIA Container Toolkit {major}.{minor} uses {way}")
