"""What `numapin doctor` says of a node's platform, and of programs that read the kubelet's state."""

import pytest

from numapin.doctor.platform import platform_of
from numapin.doctor.rivals import check_neighbours, programs_in_pods
from numapin.doctor.runtime import RuntimeVersion, check_runtime
from tests.support.sysfs import write_file
from tests.unit.doctor.test_doctor import CDI_ON, CONTAINERD, NRI_ON, assert_only, root, troubles  # noqa: F401

OWN = "/var/lib/numapin/pod-resources"
SOCKET_DIR = "/var/lib/kubelet/pod-resources"


@pytest.fixture
def host(root):  # noqa: F811
    return root


@pytest.mark.parametrize(
    ("info", "label", "key"),
    [
        ({"kubeletVersion": "v1.34.3", "osImage": "Ubuntu 24.04"}, "kubernetes.io/os", None),
        ({"kubeletVersion": "v1.34.1-gke.2037000"}, "a", "gke"),
        ({"kubeletVersion": "v1.34.2-eks-ecaa3a6"}, "a", "eks"),
        ({"kubeletVersion": "v1.34.3+k3s1"}, "a", "k3s"),
        ({"kubeletVersion": "v1.34.3+rke2r1"}, "a", "rke2"),
        ({"osImage": "Talos (v1.12.1)"}, "a", "talos"),
        ({}, "kubernetes.azure.com/cluster", "aks"),
        ({}, "node.openshift.io/os_id", "openshift"),
        ({}, "microk8s.io/cluster", "microk8s"),
    ],
)
def test_a_node_shows_its_platform(info, label, key):
    platform = platform_of({"metadata": {"labels": {label: "x"}}, "status": {"nodeInfo": info}})
    assert (platform and platform.key) == key


def test_the_values_file_is_asked_for_only_where_the_kubelet_lists_its_cpus(host):
    (host / "var/lib/kubelet/config.yaml").unlink()
    drop_in = host / "var/lib/rancher/k3s/agent/etc/kubelet.conf.d/10.conf"
    write_file(drop_in, "kubeReserved: {cpu: 2}")
    assert troubles(host) == []
    write_file(drop_in, 'reservedSystemCPUs: "0,4"')
    assert_only(troubles(host), "warning platform", "-f deploy/helm/numapin/platforms/k3s.yaml")


def test_a_drop_in_on_the_command_line_overrules_the_file(host, tmp_path):
    write_file(host / "proc/70/cmdline", "kubelet\0--config=/var/lib/kubelet/config.yaml\0--config-dir=/etc/k.d\0")
    assert_only(troubles(host), "unknown reservation", "cannot tell which CPUs", "etc/k.d")
    write_file(host / "etc/k.d/10.conf", 'reservedSystemCPUs: "0,4"')
    write_file(tmp_path / "numapin.yaml", 'reservedCPUs: "0,8"')
    assert_only(troubles(host, "--config", tmp_path / "numapin.yaml"), "failed reservation", "keeps CPUs 0,4")


def test_talos_is_judged_by_the_containerd_that_runs_pods(host):
    write_file(host / CONTAINERD, 'version = 3\ndisabled_plugins = ["io.containerd.nri.v1.nri"]')
    write_file(host / "etc/cri/containerd.toml", 'version = 3\nimports = ["/etc/cri/conf.d/cri.toml"]')
    write_file(host / "etc/kubernetes/kubelet.yaml", "systemReserved: {cpu: 50m}")
    write_file(host / "sys/fs/selinux/enforce", "1")
    assert troubles(host) == []
    write_file(host / "etc/cri/conf.d/cri.toml", NRI_ON.replace("false", "true"))
    assert_only(troubles(host), "failed nri", "/etc/cri/containerd.toml")
    from_afar = check_runtime(RuntimeVersion.parse("containerd://2.1.5"), None, False, may_ship_nri_off=True)
    assert {each.check: each.result for each in from_afar}["nri"] == "unknown"


def test_microk8s_is_judged_by_the_files_of_its_snap(host):
    snap = host / "var/snap/microk8s"
    flags = "--reserved-cpus=0,8\n--container-runtime-endpoint=${SNAP_COMMON}/run/containerd.sock"
    write_file(snap / "current/args/kubelet", flags)
    write_file(snap / "current/args/containerd.toml", f"version = 2\n{NRI_ON}{CDI_ON.replace('true', 'false')}")
    write_file(snap / "common/var/lib/kubelet/cpu_manager_state", '{"policyName": "static"}')
    found = dict(line.split(": ", 1) for line in troubles(host))
    assert list(found) == ["failed cdi", "failed cpu-manager", "warning platform", "warning cri-socket"]
    assert "platforms/microk8s.yaml" in found["warning platform"]


@pytest.mark.parametrize(
    ("socket", "is_found"),
    [("/var/run/crio/crio.sock", True), ("/run/k3s/containerd/containerd.sock", True), ("/run/k0s/c.sock", False)],
)
def test_an_unusual_cri_socket_needs_a_chart_value(host, socket, is_found):
    write_file(host / "var/lib/kubelet/kubeadm-flags.env", f'A="--container-runtime-endpoint=unix://{socket}"')
    expected = [] if is_found else [f"set the chart's host.criSocket to {socket}"]
    assert [line.rpartition("; ")[2] for line in troubles(host)] == expected


def test_selinux_needs_its_values_file_only_while_it_enforces(host):
    write_file(host / "sys/fs/selinux/enforce", "0")
    assert troubles(host) == []
    write_file(host / "sys/fs/selinux/enforce", "1")
    assert_only(troubles(host), "warning selinux", "platforms/selinux.yaml")


def test_an_old_nvidia_toolkit_matters_only_on_a_node_with_gpus(host):
    write_file(host / "etc/nvidia-container-runtime/config.toml", "")
    write_file(host / "usr/lib64/libnvidia-container.so.1.17.8", "")
    assert troubles(host) == []
    write_file(host / "proc/driver/nvidia/gpus/0000:3b:00.0/information", "")
    assert_only(troubles(host), "warning gpus", "Toolkit 1.17", "PASS_DEVICE_SPECS=true")


def test_kubevirt_is_found_before_the_static_policy_is_turned_off(host):
    write_file(host / "var/lib/kubelet/cpu_manager_state", '{"policyName": "static"}')
    write_file(host / "proc/90/cmdline", "/usr/bin/virt-handler\0--port\0")
    turn_it_off, kubevirt = troubles(host)
    assert turn_it_off.startswith("failed cpu-manager")
    assert_only([kubevirt], "warning neighbours", "dedicatedCpuPlacement stay Pending", "nodeSelector")


@pytest.mark.parametrize(
    ("image", "mounts", "expected"),
    [
        ("kubevirt/virt-handler:v1.6", ["/var/lib/kubelet"], "KubeVirt"),
        ("example/tuner", [SOCKET_DIR + "/"], f"mount {OWN} in place of"),
        ("example/tuner", [SOCKET_DIR + "/kubelet.sock"], f"mount {OWN} in place of"),
        ("ovn-kubernetes/ovn-kube-ubuntu", ["/var/lib/kubelet"], f"mount {OWN} in place of"),
        ("sriov-network-metrics-exporter", ["/var/lib/kubelet/cpu_manager_state"], "cpu_manager_state"),
        ("example/tuner", [OWN], None),
        ("nvidia/dcgm-exporter", [SOCKET_DIR], None),
        ("example/csi-driver", ["/var/lib/kubelet"], None),
        ("resource-topology-exporter", [SOCKET_DIR], None),  # a rival, and reported as one
    ],
)
def test_readers_of_the_kubelets_cpus_are_given_the_way_round(image, mounts, expected):
    spec = {"containers": [{"image": image}], "volumes": [{"hostPath": {"path": path}} for path in mounts]}
    pods = [{"metadata": {"namespace": "infra", "name": "reader"}, "spec": spec}]
    found = [f"{each.message}; {each.fix}" for each in check_neighbours(pods, programs_in_pods(pods), OWN)]
    if expected:
        assert_only(found, "the pod infra/reader", expected)
    else:
        assert found == []
