"""`numapin doctor NODE` against a real API server, before and after the chart is installed."""

import json

import pytest
from click.testing import CliRunner

from numapin.cli.main import numapin
from tests.support.control_plane import TOPOLOGIES, ControlPlane, free_port, write_kubeconfig
from tests.support.shared import CHECKOUT
from tests.support.sysfs import write_file

NODE = "worker-1"
RBAC = "/apis/rbac.authorization.k8s.io/v1"
NODE_STATUS = {
    "capacity": {"cpu": "16"},
    "allocatable": {"cpu": "14"},
    "conditions": [{"type": "Ready", "status": "True"}],
    "nodeInfo": {"containerRuntimeVersion": "containerd://2.1.4", "kubeletVersion": "v1.34.3"},
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Its own, since the tests remove the CRD and RBAC. The gate is off, as by default in 1.34."""
    with ControlPlane(tmp_path_factory.mktemp("doctor"), gates="DRAConsumableCapacity=false") as started:
        # The node has no address, so the API server has nowhere to send a request for its kubelet.
        started.client.create("/api/v1/nodes", {"metadata": {"name": NODE}, "status": NODE_STATUS})
        yield started


@pytest.fixture
def installed(cluster):
    chart = CHECKOUT / "deploy/helm/numapin"
    cluster.run("helm", "install", "numapin", chart, "--namespace=kube-system", "--set=config.reservedCPUCount=4")
    yield cluster
    cluster.run("helm", "uninstall", "numapin", "--namespace=kube-system", "--no-hooks")


@pytest.fixture
def add_pod(cluster):
    names = []

    def add(name, container, node=NODE):
        pod = {"metadata": {"name": name}, "spec": {"nodeName": node, "containers": [{"name": "main", **container}]}}
        cluster.client.create("/api/v1/namespaces/kube-system/pods", pod)
        names.append(name)

    yield add
    cluster.run("kubectl", "delete", "pod", *names, "--namespace=kube-system", "--force")


def invoke(kubeconfig, *arguments):
    command = ["doctor", *map(str, arguments), "--kubeconfig", str(kubeconfig), "-o", "json"]
    return CliRunner().invoke(numapin, command, catch_exceptions=False)


def doctor(kubeconfig, *arguments):
    """The exit code, and each check's findings in words."""
    run = invoke(kubeconfig, NODE, *arguments)
    checks = {}
    for finding in json.loads(run.stdout)["findings"]:
        checks[finding["check"]] = checks.get(finding["check"], "") + "{result}: {message}; {fix}\n".format(**finding)
    return run.exit_code, checks


def not_ok(checks):
    return {check: text.partition(":")[0] for check, text in checks.items() if not text.startswith("ok")}


def test_a_fresh_cluster_is_a_go_and_is_left_as_it_was(cluster):
    code, checks = doctor(cluster.kubeconfig)
    # No kubelet runs, so none answers for its CPU manager.
    assert (code, not_ok(checks)) == (0, {"feature-gate": "warning", "cpu-manager": "unknown"})
    assert "DRAConsumableCapacity=true" in checks["feature-gate"]
    assert "numapin reserves 2 CPUs" in checks["reservation"]
    assert not list(cluster.client.list("/apis/resource.k8s.io/v1/resourceslices"))


def test_the_gate_is_seen_when_it_is_on(control_plane):
    control_plane.client.create("/api/v1/nodes", {"metadata": {"name": "doctor-gate"}, "status": NODE_STATUS})
    try:
        findings = json.loads(invoke(control_plane.kubeconfig, "doctor-gate").stdout)["findings"]
    finally:
        control_plane.client.delete("/api/v1/nodes/doctor-gate")
    assert [each["result"] for each in findings if each["check"] == "feature-gate"] == ["ok"]


def test_the_nodes_files_add_to_what_the_cluster_shows(cluster, tmp_path):
    write_file(tmp_path / "var/lib/kubelet/cpu_manager_state", '{"policyName": "static"}')
    code, checks = doctor(cluster.kubeconfig, "--host-root", tmp_path)
    assert code == 1
    assert "set cpuManagerPolicy: none" in checks["cpu-manager"]
    assert checks["dra"].startswith("ok")


def test_rivals_count_only_on_this_node(cluster, add_pod):
    add_pod("elsewhere", {"image": "example.com/dra-driver-cpu:v0.2.0"}, node="worker-2")
    assert doctor(cluster.kubeconfig)[0] == 0
    add_pod("policy", {"image": "example.com/nri-plugins/nri-resource-policy-topology-aware:v0.14.0"})
    add_pod("updater", {"image": "example.com/node-feature-discovery", "command": ["nfd-topology-updater"]})
    code, checks = doctor(cluster.kubeconfig)
    assert code == 1
    assert checks["rival-plugins"].startswith("failed: the pod kube-system/policy")
    assert checks["rival-exporters"].startswith("failed: the pod kube-system/updater")


def test_another_exporters_object_is_a_warning(cluster):
    kind = {"apiVersion": "topology.node.k8s.io/v1alpha2", "kind": "NodeResourceTopology"}
    cluster.client.create(TOPOLOGIES, kind | {"metadata": {"name": NODE}, "zones": []})
    try:
        assert not_ok(doctor(cluster.kubeconfig)[1])["rival-exporters"] == "warning"
    finally:
        cluster.client.delete(f"{TOPOLOGIES}/{NODE}")


def test_system_pods_that_overflow_the_reservation(cluster, add_pod, tmp_path):
    add_pod("dns", {"image": "dns", "resources": {"requests": {"cpu": "2100m"}}})
    assert "2100m" not in doctor(cluster.kubeconfig)[1]["reservation"]
    (tmp_path / "config.yaml").write_text("reservedNamespaces: [kube-*]")
    checks = doctor(cluster.kubeconfig, f"--config={tmp_path}/config.yaml")[1]
    assert "request 2100m, more than the 2 CPUs reserved" in checks["reservation"]


def test_the_installed_rights_and_configuration_are_checked(installed):
    code, checks = doctor(installed.kubeconfig)
    assert code == 0
    assert checks["rbac"].startswith("ok: the service account kube-system/numapin")
    assert "the kubelet reserves 2 CPUs, but numapin reserves 4 CPUs" in checks["reservation"]

    role = installed.client.get(f"{RBAC}/clusterroles/numapin")
    role["rules"] = [rule for rule in role["rules"] if "nodes/status" not in rule["resources"]]
    installed.client.put(f"{RBAC}/clusterroles/numapin", role)
    installed.client.patch("/api/v1/namespaces/kube-system/configmaps/numapin", {"data": {"config.yaml": "mode: on"}})
    code, checks = doctor(installed.kubeconfig)
    assert code == 1
    assert "may not patch nodes/status; run `helm upgrade`" in checks["rbac"]
    assert checks["config"].startswith("failed: the ConfigMap kube-system/numapin: mode")


def test_a_missing_crd_matters_only_once_the_chart_is_installed(installed):
    installed.remove_crd()
    try:
        assert "the chart will install" in doctor(installed.kubeconfig, "--agent-namespace=default")[1]["crd"]
        code, checks = doctor(installed.kubeconfig)
        assert code == 1
        assert checks["crd"].startswith("failed: the NodeResourceTopology CRD is missing")
    finally:
        installed.install_crd()


def test_what_a_user_may_not_see_is_unknown(cluster, tmp_path):
    cluster.run("kubectl", "create", "serviceaccount", "viewer")
    kubeconfig = cluster.kubeconfig_for(
        tmp_path / "viewer", cluster.run("kubectl", "create", "token", "viewer").strip()
    )
    code, checks = doctor(kubeconfig)
    assert (code, not_ok(checks)) == (1, {"node": "failed"})

    cluster.run("kubectl", "create", "clusterrole", "viewer", "--verb=get", "--resource=nodes")
    cluster.run(
        "kubectl", "create", "clusterrolebinding", "viewer", "--clusterrole=viewer", "--serviceaccount=default:viewer"
    )
    unseen = ["feature-gate", "rbac", "rival-plugins", "cpu-manager"]
    assert not_ok(doctor(kubeconfig)[1]) == dict.fromkeys(unseen, "unknown")

    cluster.run("kubectl", "create", "clusterrole", "lister", "--verb=list", "--resource=daemonsets")
    cluster.run(
        "kubectl", "create", "clusterrolebinding", "lister", "--clusterrole=lister", "--serviceaccount=default:viewer"
    )
    assert "have a cluster administrator install" in doctor(kubeconfig)[1]["rbac"]


def test_a_mistyped_node_is_bad_input(cluster):
    run = invoke(cluster.kubeconfig, "worker1")
    assert run.exit_code == 2
    assert 'did you mean "worker-1"?' in run.stderr


def test_an_api_server_that_does_not_answer_is_a_no_go(tmp_path):
    kubeconfig = write_kubeconfig(tmp_path / "kubeconfig", {"server": f"https://127.0.0.1:{free_port()}"}, {})
    code, checks = doctor(kubeconfig)
    assert code == 1
    assert "no answer from the API server" in checks["node"]
