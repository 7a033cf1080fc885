"""Other programs that set cpusets, write the node's NodeResourceTopology, or ask the kubelet for exclusive CPUs.

The kubelet knows of none once numapin grants them.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath

from numapin.doctor.findings import Check, Finding
from numapin.kube.client import Json

PLUGINS = Check("rival-plugins")
EXPORTERS = Check("rival-exporters")

# Each is part of the name of an image or of a program.
_PINNERS = ("nri-resource-policy", "cri-resmgr", "dra-driver-cpu", "dracpu", "koordlet", "katalyst-agent")
EXPORTER_NAMES = ("resource-topology-exporter", "topology-updater")
_PREINSTALLED_PINNERS = (*_PINNERS, "topology-aware", "balloons")

Program = tuple[str, str]
"""Where it runs, and the names that it goes by."""

NEIGHBOURS = Check("neighbours")

# Each is part of the name of an image or of a program.
_KUBEVIRT = ("virt-handler",)
_CPU_READERS = ("ovnkube", "ovn-kube", "scylla-operator", "power-node-agent")
_DEVICE_READERS = ("dcgm-exporter", "multus", "device-plugin", "device-metrics-exporter", "neuron-monitor")
_STATE_FILES = ("cpu_manager_state", "memory_manager_state")


def programs_in_pods(pods: Iterable[Json]) -> Iterator[Program]:
    for pod in pods:
        for container in pod["spec"]["containers"]:
            names = " ".join([container.get("image", ""), *container.get("command", ())[:1]])
            yield f"the pod {pod['metadata']['namespace']}/{pod['metadata']['name']}", names


def programs_on_host(proc: Path) -> Iterator[Program]:
    for pid in filter(str.isdecimal, _names_in(proc)):
        try:
            with (proc / pid / "cmdline").open("rb") as file:
                program = file.read(4096).partition(b"\0")[0]
        except OSError:
            continue  # it has ended
        yield f"process {pid}", os.path.basename(os.fsdecode(program))


def check_plugins(programs: Iterable[Program], root: Path | None) -> list[Finding]:
    fix = "take it off this node before numapin enforces; docs/switching.md has the steps"
    found = [
        PLUGINS.failed(f"{place} runs {name}, which also sets cpusets", fix)
        for place, name in matches(programs, _PINNERS)
    ]
    preinstalled = _names_in(root / "opt/nri/plugins") if root else []
    found += [
        PLUGINS.failed(f"the runtime starts /opt/nri/plugins/{name}, which also sets cpusets", fix)
        for name in preinstalled
        if any(pinner in name for pinner in _PREINSTALLED_PINNERS)
    ]
    return found or [PLUGINS.ok("no other program that is known to set cpusets")]


def check_exporters(programs: Iterable[Program], has_foreign_topology: bool) -> list[Finding]:
    found = [
        EXPORTERS.failed(
            f"{place} runs {name}, which would fight numapin over the NodeResourceTopology",
            "take it off this node before numapin enforces; numapin publishes that object itself",
        )
        for place, name in matches(programs, EXPORTER_NAMES)
    ]
    if not found and has_foreign_topology:
        return [
            EXPORTERS.warning(
                "another program wrote the node's NodeResourceTopology",
                "make sure that it no longer runs on this node; numapin then takes the object over",
            )
        ]
    return found or [EXPORTERS.ok("no other program that is known to write the NodeResourceTopology")]


def matches(programs: Iterable[Program], known: Iterable[str]) -> Iterable[tuple[str, str]]:
    """One for each place."""
    return {place: name for place, names in programs for name in known if name in names}.items()


def _names_in(directory: Path) -> list[str]:
    try:
        return sorted(os.listdir(directory))
    except OSError:
        return []


def check_neighbours(pods: Sequence[Json], programs: Iterable[Program], own_directory: str) -> Iterator[Finding]:
    """`own_directory` holds numapin's PodResources socket on the host."""
    for place, _ in list(matches(programs, _KUBEVIRT))[:1]:
        yield NEIGHBOURS.warning(
            f"{place} is KubeVirt's virt-handler, which labels the node cpumanager=false unless the kubelet's policy "
            "is static, so VMs with dedicatedCpuPlacement stay Pending",
            "keep nodes for those VMs on the static policy and outside the chart's nodeSelector; or have a mutating "
            "admission policy take cpumanager out of virt-launcher pods' nodeSelector, and numapin pins them",
        )
    for pod in pods:
        if pod["metadata"].get("labels", {}).get("app.kubernetes.io/name") != "numapin":
            yield from _check_pod(pod, own_directory)


def _check_pod(pod: Json, own_directory: str) -> Iterator[Finding]:
    programs = list(programs_in_pods([pod]))
    mounts = [PurePosixPath(each["hostPath"]["path"]) for each in pod["spec"].get("volumes", ()) if "hostPath" in each]
    if matches(programs, (*_KUBEVIRT, *EXPORTER_NAMES)) or any(path.is_relative_to(own_directory) for path in mounts):
        return
    place = programs[0][0]
    if file := next((path.name for path in mounts if path.name in _STATE_FILES), None):
        yield NEIGHBOURS.warning(
            f"{place} mounts the kubelet's {file}, which lists nothing that numapin grants",
            f"have it ask the PodResources socket in {own_directory}, or keep it off numapin's nodes",
        )
    is_cpu_reader = bool(matches(programs, _CPU_READERS))
    has_socket = any("pod-resources" in path.parts or (is_cpu_reader and path.name == "kubelet") for path in mounts)
    if has_socket and (is_cpu_reader or not matches(programs, _DEVICE_READERS)):
        yield NEIGHBOURS.warning(
            f"{place} mounts the kubelet's PodResources socket, which lists devices but none of numapin's CPUs",
            f"if it needs CPUs or memory, mount {own_directory} in place of the kubelet's pod-resources directory",
        )
