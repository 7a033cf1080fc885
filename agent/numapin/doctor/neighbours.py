"""Programs that learn of exclusive CPUs from the kubelet, which knows of none once numapin grants them."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePosixPath

from numapin.doctor.findings import Check, Finding
from numapin.doctor.rivals import EXPORTER_NAMES, Program, matches, programs_in_pods
from numapin.kube.client import Json

NEIGHBOURS = Check("neighbours")

# Each is part of the name of an image or of a program.
_KUBEVIRT = ("virt-handler",)
_CPU_READERS = ("ovnkube", "ovn-kube", "scylla-operator", "power-node-agent")
_DEVICE_READERS = ("dcgm-exporter", "multus", "device-plugin", "device-metrics-exporter", "neuron-monitor")
_STATE_FILES = ("cpu_manager_state", "memory_manager_state")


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
