"""Which distribution the node belongs to, and whether the chart's values suit it."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from numapin.doctor.cluster import Installation
from numapin.doctor.findings import Check, Finding
from numapin.doctor.runtime import RuntimeVersion
from numapin.host.kubelet import KubeletSettings
from numapin.host.platforms import OPENSHIFT, PLATFORMS, TALOS, Platform
from numapin.host.runtime_config import CRI_O
from numapin.kube.client import Json

PLATFORM = Check("platform")
CRI_SOCKET = Check("cri-socket")
SELINUX = Check("selinux")

_AUTO_CRI_DIRS = ("/run/containerd", "/run/crio", "/run/k3s/containerd")  # the chart's host.criSocket: auto


def values_file(key: str) -> str:
    return f"deploy/helm/numapin/platforms/{key}.yaml"


def platform_of(node: Json) -> Platform | None:
    info = node.get("status", {}).get("nodeInfo", {})
    texts = [info.get("kubeletVersion", ""), info.get("osImage", ""), *node.get("metadata", {}).get("labels", ())]
    return next((each for each in PLATFORMS if any(each.sign in text for text in texts)), None)


def check_platform(platform: Platform, installation: Installation | None, needs_kubelets_files: bool) -> Finding:
    """The kubelet's files matter only where it may list its reserved CPUs. The Node shows an amount."""
    file = values_file(platform.key)
    wanted = {platform.kubelet_config, platform.kubelet_config_dir, platform.kubelet_flags} - {None}
    if installation and wanted <= installation.host_paths:
        return PLATFORM.ok(f"{platform.title}, and the agent has the paths of {file}")
    fix = f"give Helm `-f {file}`"
    if platform.kubelet_dir and not installation:
        return PLATFORM.warning(f"{platform.title} keeps the kubelet and the runtime in places of its own", fix)
    if needs_kubelets_files:
        return PLATFORM.warning(
            f"on {platform.title}, the chart's defaults do not show the agent which CPUs the kubelet reserves", fix
        )
    return PLATFORM.ok(f"{platform.title}; once the kubelet has reservedSystemCPUs, the chart needs {file}")


def check_cri_socket(
    platform: Platform | None,
    runtime: RuntimeVersion | None,
    kubelet: KubeletSettings,
    installation: Installation | None,
) -> Iterator[Finding]:
    """For a node whose agent does not answer. One that does reports this itself."""
    usual = "/run/crio/crio.sock" if runtime and runtime.name == CRI_O else None
    socket = kubelet.runtime_endpoint or (platform.cri_socket if platform else None) or usual
    mounted = installation.host_paths if installation else _AUTO_CRI_DIRS
    if socket and _in_run(str(PurePosixPath(socket).parent)) not in map(_in_run, mounted):
        yield CRI_SOCKET.warning(
            f"the chart does not mount the runtime's socket {socket}, so running containers may get updates late",
            f"set the chart's host.criSocket to {socket}",
        )


def _in_run(path: str) -> str:
    return path.removeprefix("/var") if path.startswith("/var/run/") else path


def check_selinux(platform: Platform | None, root: Path | None, installation: Installation | None) -> Iterator[Finding]:
    """The chart sets the type by itself on OpenShift. Talos has a policy of its own, without that type."""
    if platform is TALOS or (platform is OPENSHIFT and not installation):
        return
    enforcing = platform is OPENSHIFT
    if root:
        with suppress(OSError):
            enforcing = (root / "sys/fs/selinux/enforce").read_bytes().strip() == b"1"
    if enforcing and not (installation and installation.has_selinux_type):
        yield SELINUX.warning(
            "SELinux is enforcing, which keeps a container of the usual type from the runtime's sockets",
            f"give Helm `-f {values_file(OPENSHIFT.key if platform is OPENSHIFT else 'selinux')}`",
        )
