"""`numapin doctor` on a node's files. tests/integration/test_doctor.py has the checks of a cluster."""

import json
import os
import stat

import pytest
import yaml
from click.testing import CliRunner

from numapin.cli.main import numapin
from numapin.config.file import read_config
from numapin.doctor.cluster import Installation, check_guard
from numapin.doctor.kubelet import Reservation, check_reservation
from numapin.doctor.runtime import RuntimeVersion, check_runtime
from numapin.host.kubelet import KubeletSettings
from numapin.topology.example import two_socket
from tests.support.sysfs import write_file, write_sysfs

CONTAINERD = "etc/containerd/config.toml"
NRI_ON = '[plugins."io.containerd.nri.v1.nri"]\ndisable = false\n'
CDI_ON = '[plugins."io.containerd.grpc.v1.cri"]\nenable_cdi = true\n'


def make_socket(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    os.mknod(path, stat.S_IFSOCK | 0o600)


@pytest.fixture
def root(tmp_path):
    """A node with nothing wrong."""
    root = write_sysfs(tmp_path / "host", two_socket())
    write_file(root / "sys/fs/cgroup/cgroup.controllers", "cpuset cpu memory")
    write_file(root / CONTAINERD, f"version = 2\n{NRI_ON}{CDI_ON}")
    write_file(root / "var/lib/kubelet/config.yaml", 'reservedSystemCPUs: "0,8"')
    write_file(root / "var/lib/kubelet/cpu_manager_state", '{"policyName": "none"}')
    write_file(root / "proc/1/cmdline", "/sbin/init\0")
    make_socket(root / "var/run/nri/nri.sock")
    return root


def doctor(*arguments):
    return CliRunner().invoke(numapin, ["doctor", *map(str, arguments)], catch_exceptions=False)


def troubles(root, *arguments):
    """Each check that is not ok, as one line."""
    run = doctor("--host-root", root, "-o", "json", *arguments)
    report = json.loads(run.stdout)
    found = [each for each in report["findings"] if each["result"] != "ok"]
    assert all(each["fix"] for each in found)
    assert report["go"] == all(each["result"] != "failed" for each in found)
    assert run.exit_code == (0 if report["go"] else 1)
    return ["{result} {check}: {message}; {fix}".format(**each) for each in found]


def assert_only(found, start, *parts):
    assert len(found) == 1, found
    assert found[0].startswith(start)
    assert [part for part in parts if part not in found[0]] == []


def test_a_healthy_node_is_a_go(root):
    assert troubles(root) == []
    assert doctor("--host-root", root).stdout.endswith("Go: 8 ok\n")
    assert yaml.safe_load(doctor("--host-root", root, "-o", "yaml").stdout)["go"] is True


def test_a_static_cpu_manager_is_a_no_go_with_its_fix(root):
    write_file(root / "var/lib/kubelet/cpu_manager_state", '{"policyName": "static"}')
    run = doctor("--host-root", root)
    assert run.exit_code == 1
    assert "fix: drain the node, set cpuManagerPolicy: none" in run.stdout
    assert run.stdout.endswith("No-go: 1 failed, 7 ok\n")


@pytest.mark.parametrize(
    ("path", "content", "expected"),
    [
        (CONTAINERD, CDI_ON + NRI_ON.replace("false", "true"), ("failed nri", "disable = false", f"/{CONTAINERD}")),
        (CONTAINERD, CDI_ON + NRI_ON + "disable_connections = true", ("failed nri", "disable_connections")),
        (CONTAINERD, 'disabled_plugins = ["io.containerd.nri.v1.nri"]\n' + CDI_ON, ("failed nri", "disabled_plugins")),
        (CONTAINERD, NRI_ON + CDI_ON.replace("true", "false"), ("failed cdi", "enable_cdi = true", "grpc.v1.cri")),
        (
            CONTAINERD,
            "version = 3\n[plugins.'io.containerd.cri.v1.runtime']\nenable_cdi = false",
            ("failed cdi", "cri.v1.runtime"),
        ),
        (CONTAINERD, NRI_ON, ("unknown cdi", "off before containerd 2.0")),
        (CONTAINERD, NRI_ON + CDI_ON + 'cdi_spec_dirs = ["/etc/cdi"]', ("warning cdi", "host.cdiDir")),
        ("etc/crio/crio.conf.d/10-nri.conf", "[crio.nri]\nenable_nri = false", ("failed nri", "restart cri-o")),
        ("sys/fs/cgroup/cgroup.controllers", "cpu memory", ("failed cgroups", "cpuset")),
        ("sys/devices/system/cpu/online", "", ("failed topology", "--host-root")),
        ("var/lib/kubelet/memory_manager_state", '{"policyName": "Static"}', ("warning memory-manager", "None")),
        ("var/lib/kubelet/config.yaml", "kind: KubeletConfiguration", ("warning reservation", "reserves no CPU")),
        ("proc/77/cmdline", "/bin/nri-resource-policy-balloons\0-v", ("failed rival-plugins", "process 77")),
        ("proc/78/cmdline", "nfd-topology-updater\0", ("failed rival-exporters", "process 78")),
        ("opt/nri/plugins/10-topology-aware", "", ("failed rival-plugins", "10-topology-aware")),
    ],
)
def test_each_fault_is_one_finding_with_a_fix(root, path, content, expected):
    write_file(root / path, content)
    assert_only(troubles(root), *expected)


@pytest.mark.parametrize(
    ("path", "content"),
    [
        (CONTAINERD, "version = 3"),
        (CONTAINERD, "version = 2"),
        (CONTAINERD, f"\ufeff{NRI_ON}{CDI_ON}".replace("\n", "\r\n")),
        (CONTAINERD, NRI_ON + CDI_ON + 'cdi_spec_dirs = ["/etc/cdi", "/run/cdi/"]'),
        ("proc/79/cmdline", "grep\0nri-resource-policy"),
        ("opt/nri/plugins/20-logger", ""),
    ],
)
def test_harmless_variations_are_no_finding(root, path, content):
    write_file(root / path, content)
    assert troubles(root) == []


def test_imported_files_override_the_main_one(root):
    write_file(root / CONTAINERD, f'imports = ["/etc/containerd/conf.d/*.toml", "absent.toml"]\n{NRI_ON}{CDI_ON}')
    write_file(root / "etc/containerd/conf.d/cdi.toml", CDI_ON.replace("true", "false"))
    assert_only(troubles(root), "failed cdi")


def test_a_broken_runtime_configuration_is_named(root):
    write_file(root / CONTAINERD, "[unclosed")
    assert "config.toml as TOML" in troubles(root)[0]


def test_the_socket_is_found_through_an_absolute_link_and_missed_when_gone(root):
    (root / "var/run").rename(root / "run")
    (root / "var/run").symlink_to(root.parent / "outside")
    assert troubles(root) == []
    (root / "run/nri/nri.sock").unlink()
    assert_only(troubles(root), "failed nri", "no NRI socket")


def test_a_moved_socket_needs_a_chart_value(root):
    write_file(root / CONTAINERD, f'{CDI_ON}{NRI_ON}socket_path = "/run/other/nri.sock"')
    make_socket(root / "run/other/nri.sock")
    assert_only(troubles(root), "warning nri", "host.nriSocket")


def test_a_kubelet_in_another_directory(root):
    (root / "var/lib/kubelet").rename(root / "kubelet")
    assert [line.partition(":")[0] for line in troubles(root)] == ["unknown cpu-manager", "unknown reservation"]
    assert troubles(root, "--kubelet-dir", root / "kubelet") == []


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ('reservedCPUs: "1,9"', ("failed reservation", 'set reservedCPUs: "0,8"')),
        ("reservedCPUCount: 4", ("warning reservation", "a full node refuses pods")),
        ('reservedCPUs: "0,8,99"', ("failed config", "99 are not online")),
    ],
)
def test_a_proposed_configuration_is_held_against_the_node(root, tmp_path, config, expected):
    write_file(tmp_path / "config.yaml", config)
    assert_only(troubles(root, "--config", tmp_path / "config.yaml"), *expected)


@pytest.mark.parametrize(
    ("keys", "kubelet", "result"),
    [
        ({}, {"kubeReserved": {"cpu": "1500m"}}, "ok"),
        ({}, {"reservedSystemCPUs": "2-3"}, "ok"),
        ({}, {}, "warning"),
        ({"reservedCPUCount": 1}, {"kubeReserved": {"cpu": "2"}}, "warning"),
        ({"reservedCPUs": "0-1"}, {"reservedSystemCPUs": "2-3"}, "failed"),
    ],
)
def test_reservations_are_compared_without_a_topology(keys, kubelet, result):
    settings = KubeletSettings.from_config(kubelet)
    assert check_reservation(Reservation.planned(read_config(keys), settings, None), settings).result == result


@pytest.mark.parametrize(
    ("named", "results"),
    [
        ("containerd://1.6.36", ["failed"]),
        ("docker://27.1.0", ["failed"]),
        ("containerd://1.7.24-k3s1", ["ok", "unknown", "unknown"]),
        ("containerd://2.1.4", ["ok", "ok", "ok"]),
        ("cri-o://1.29.1", ["ok", "unknown", "ok"]),
        ("cri-o://1.34.0", ["ok", "ok", "ok"]),
    ],
)
def test_from_afar_the_runtimes_version_tells_its_defaults(named, results):
    assert [finding.result for finding in check_runtime(RuntimeVersion.parse(named), None, False)] == results


def test_containerd_1_has_cdi_off_by_default(root):
    write_file(root / CONTAINERD, NRI_ON)
    assert list(check_runtime(RuntimeVersion.parse("containerd://1.7.24"), root, False))[-1].result == "failed"


def test_the_nodes_text_cannot_steer_the_terminal(root):
    write_file(root / "opt/nri/plugins/10-balloons\x1b[2J[bold]", "")
    assert "10-balloons\\x1b[2J[bold]" in doctor("--host-root", root).stdout


def test_bad_input_exits_with_2(root, tmp_path):
    write_file(tmp_path / "config.yaml", "reservedCpus: 0")
    for arguments, message in [
        ([], "name a node"),
        (["node1", "--kubelet-dir", root], "pass --host-root too"),
        (["--host-root", root, "--config", tmp_path / "config.yaml"], 'did you mean "reservedCPUs"'),
    ]:
        run = doctor(*arguments)
        assert (run.exit_code, message in run.stderr) == (2, True)


@pytest.mark.parametrize(
    ("isolated", "config", "expected"),
    [
        ("6-7,14-15", "{}", ["no pod may use isolated CPUs", "ordinary pods have only 10 CPUs"]),
        ("6-7,14-15", "isolatedNamespaces: [dpdk]", ["request numapin.dev/exclusive-cpus"]),
        ("1-7,9-15", "{}", ["list namespaces in isolatedNamespaces", "shared containers run on the reserved CPUs 0,8"]),
    ],
)
def test_isolcpus_is_a_warning_with_its_fix(root, tmp_path, isolated, config, expected):
    write_file(root / "sys/devices/system/cpu/isolated", isolated)
    write_file(tmp_path / "config.yaml", config)
    found = troubles(root, "--config", tmp_path / "config.yaml")
    for finding, words in zip(found, expected, strict=True):
        assert_only([finding], "warning isolcpus", words)


def test_the_rest_of_a_fraction_that_the_kubelet_reserves_must_be_usable(root, tmp_path):
    write_file(root / "var/lib/kubelet/config.yaml", "kubeReserved: {cpu: 90m}")
    assert troubles(root) == []
    assert "hands out 910m of the reserved CPUs, which shared" in doctor("--host-root", root).stdout
    write_file(tmp_path / "config.yaml", "sharedOnReserved: 0")
    assert_only(troubles(root, "--config", tmp_path / "config.yaml"), "warning reservation", "may use 0m")


@pytest.mark.parametrize(
    ("namespace", "ready", "results"),
    [("ours", "True", ["ok"]), ("ours", "False", ["warning"]), ("other", "False", [])],
)
def test_a_guard_that_is_not_ready_is_a_warning(namespace, ready, results):
    labels = {"app.kubernetes.io/name": "numapin", "app.kubernetes.io/component": "guard"}
    pod = {
        "metadata": {"namespace": namespace, "name": "guard", "labels": labels},
        "status": {"conditions": [{"type": "Ready", "status": ready}]},
    }
    assert [each.result for each in check_guard(Installation("ours", "", None), [pod])] == results
