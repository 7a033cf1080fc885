"""Kubernetes distributions: how to tell them, and where they keep the files that numapin reads.

The chart has a values file for each, platforms/<key>.yaml, which mounts those files.
"""

import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, slots=True)
class Platform:
    """Paths are as the host names them."""

    key: str
    title: str
    sign: str
    """Text that its Nodes have in their kubelet's version, their OS image or the key of a label."""
    marker: str
    """A path that only its nodes have."""
    kubelet_config: str | None = None
    kubelet_config_dir: str | None = None
    kubelet_flags: str | None = None
    kubelet_dir: str | None = None
    """Where it is not /var/lib/kubelet."""
    cri_socket: str | None = None
    """Where it is not the runtime's usual one."""
    containerd_config: str | None = None


def _rancher(key: str, title: str) -> Platform:
    etc = f"/var/lib/rancher/{key}/agent/etc"
    return Platform(
        key,
        title,
        sign=f"+{key}",
        marker=etc,
        kubelet_config_dir=f"{etc}/kubelet.conf.d",
        cri_socket="/run/k3s/containerd/containerd.sock",
        containerd_config=f"{etc}/containerd/config.toml",
    )


MICROK8S = Platform(
    "microk8s",
    "MicroK8s",
    sign="microk8s.io/cluster",
    marker="/var/snap/microk8s/current/args",
    kubelet_flags="/var/snap/microk8s/current/args/kubelet",
    kubelet_dir="/var/snap/microk8s/common/var/lib/kubelet",
    cri_socket="/var/snap/microk8s/common/run/containerd.sock",
    containerd_config="/var/snap/microk8s/current/args/containerd.toml",
)
OPENSHIFT = Platform(
    "openshift",
    "OpenShift",
    sign="node.openshift.io/os_id",
    marker="/etc/openshift/kubelet.conf.d",
    kubelet_config="/etc/kubernetes/kubelet.conf",
    kubelet_config_dir="/etc/openshift/kubelet.conf.d",
)
TALOS = Platform(
    "talos",
    "Talos",
    sign="Talos (",
    marker="/etc/cri/containerd.toml",
    kubelet_config="/etc/kubernetes/kubelet.yaml",
    containerd_config="/etc/cri/containerd.toml",  # /etc/containerd is of the containerd that runs Talos itself
)
PLATFORMS = (
    _rancher("rke2", "RKE2"),
    _rancher("k3s", "k3s"),
    MICROK8S,
    OPENSHIFT,
    TALOS,
    Platform(
        "gke",
        "GKE",
        sign="-gke.",
        marker="/home/kubernetes/kubelet-config.yaml",
        kubelet_config="/home/kubernetes/kubelet-config.yaml",
    ),
    Platform(
        "eks",
        "EKS",
        sign="-eks-",
        marker="/etc/kubernetes/kubelet/config.json",
        kubelet_config="/etc/kubernetes/kubelet/config.json",
        kubelet_config_dir="/etc/kubernetes/kubelet/config.json.d",
    ),
    Platform(
        "aks",
        "AKS",
        sign="kubernetes.azure.com/cluster",
        marker="/opt/azure/containers",
        kubelet_flags="/etc/default/kubelet",
    ),
)


def on_host(root: Path, path: str) -> Path:
    return root / path.lstrip("/")


def platform_at(root: Path) -> Platform | None:
    """None for kubeadm, and for all that are not known."""
    return next((each for each in PLATFORMS if os.path.exists(on_host(root, each.marker))), None)
