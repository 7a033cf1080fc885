"""Claims allocated by the real scheduler, with the chart's classes, and an agent that has only the chart's rights."""

import contextlib
import json
from unittest import mock

import pytest

from numapin.dra.claims import claim_path
from numapin.placement.devices import ANY_DRIVER
from numapin.reporting.slices import SLICES
from numapin.topology.cpuset import parse_cpulist, union
from numapin.topology.example import synthetic
from tests.support.agent import eventually
from tests.support.control_plane import ControlPlane
from tests.support.kubelet import FakeKubelet, allocated_claim
from tests.support.live_node import UNTOUCHED, LiveNode
from tests.support.proxy import Request
from tests.support.runtime import BURSTABLE
from tests.support.shared import CHECKOUT
from tests.support.snapshots import pod_manifest, zone_of

NUMA_NODE = "resource.kubernetes.io/numaNode"
NODE_1 = parse_cpulist("4-7,12-15")
COMPATIBLE = {"draCPUCompatibility": True}


def cluster_with(directory, gates):
    with ControlPlane(directory, f"{gates},DRAExtendedResource=true") as cluster:
        cluster.start_scheduler()
        install = ["install", "numapin", CHECKOUT / "deploy/helm/numapin", "--namespace=kube-system", "--values=-"]
        cluster.run("helm", *install, stdin=json.dumps({"config": {"dra": COMPATIBLE}}))
        yield cluster


@pytest.fixture(scope="module")
def consumable(tmp_path_factory):
    yield from cluster_with(tmp_path_factory.mktemp("consumable"), "DRAConsumableCapacity=true")


@pytest.fixture(scope="module")
def without_capacity(tmp_path_factory):
    yield from cluster_with(tmp_path_factory.mktemp("without-capacity"), "DRAConsumableCapacity=false")


class ScheduledNode(LiveNode):
    def __init__(self, cluster, topology=None):
        super().__init__(cluster, topology)
        agent = pod_manifest(self.name, nodeName=self.name, serviceAccountName="numapin")
        self.client.create("/api/v1/namespaces/kube-system/pods", agent)
        bound = ["--bound-object-kind=Pod", f"--bound-object-name={self.name}"]
        self.proxy.upstream_token = cluster.run(
            "kubectl", "create", "token", "numapin", "-nkube-system", *bound
        ).strip()

    def schedule(self, name, *requests, **devices):
        """Returns the claim, once its pod is bound."""
        self._submit(name, {"requests": requests} | devices)
        eventually(lambda: self._pod(name)["spec"].get("nodeName"), 60)
        return self.stored_claim(name)

    def stays_pending(self, name, *requests):
        self._submit(name, {"requests": requests})
        return self.is_left_pending(name)

    def ask_for(self, name, resource, **amounts):
        """A pod with a container for each amount of the extended resource."""
        containers = [
            {"name": each, "image": "none", "resources": {"limits": {resource: str(amount)}}}
            for each, amount in amounts.items()
        ]
        here = {"kubernetes.io/hostname": self.name}
        self.client.create(self.pods, pod_manifest(name, containers=containers, nodeSelector=here))

    def cpus_by_container(self, name, kubelet):
        """Runs such a pod as the kubelet would."""
        eventually(lambda: self._pod(name)["spec"].get("nodeName"), 60)
        pod = self._pod(name)
        implied = pod["status"]["extendedResourceClaimStatus"]
        claim = self.stored_claim(implied["resourceClaimName"])
        sandbox = self.runtime.run_pod(name, BURSTABLE, namespace=self.namespace, uid=pod["metadata"]["uid"])
        return {
            each["containerName"]: self.runtime.run_container(
                sandbox, each["containerName"], env=kubelet.prepare(claim, each["requestName"])
            ).cpus
            for each in implied["requestMappings"]
        }

    def is_left_pending(self, name):
        def verdict():
            pod = self._pod(name)
            return pod if pod["spec"].get("nodeName") or "cannot allocate all claims" in str(pod["status"]) else None

        return "nodeName" not in eventually(verdict, 60)["spec"]

    def cpus_of(self, claim, kubelet=None):
        name, variables = claim["metadata"]["name"], (kubelet or self.kubelet).prepare(claim)
        return self.run(name, BURSTABLE, uid=self._pod(name)["metadata"]["uid"], env=variables).cpus

    def _submit(self, name, devices):
        claims = f"/apis/resource.k8s.io/v1/namespaces/{self.namespace}/resourceclaims"
        self.client.create(claims, {"metadata": {"name": name}, "spec": {"devices": devices}})
        here = {"kubernetes.io/hostname": self.name}
        self.client.create(self.pods, pod_manifest(name, claim=name, nodeSelector=here))

    def _pod(self, name):
        return self.client.get(f"{self.pods}/{name}")


def request(name="cpus", device_class="cpu.numapin.dev", zone=None, capacity=None, count=1):
    exactly = {"deviceClassName": device_class, "count": count}
    if zone is not None:
        expression = f'device.attributes["resource.kubernetes.io"].numaNode == {zone}'
        exactly["selectors"] = [{"cel": {"expression": expression}}]
    if capacity:
        exactly["capacity"] = {"requests": capacity}
    return {"name": name, "exactly": exactly}


def start(node, device, **config):
    node.start(**config)
    eventually(lambda: device in node.devices())


def test_the_manuals_example_is_valid(consumable):
    example = (CHECKOUT / "docs/claims.md").read_text().split("```yaml")[1].split("```")[0]
    assert "pod/db created" in consumable.run("kubectl", "create", "--dry-run=server", "--filename=-", stdin=example)


def test_a_claim_for_a_whole_zone_leaves_a_further_one_pending(consumable):
    with ScheduledNode(consumable) as node:
        start(node, "numa-1")
        assert node.cpus_of(node.schedule("whole", request(zone=1, capacity={"cpu": "8"}))) == NODE_1
        node.wait_for((0, 6, 8))
        assert zone_of(node.topology(), 1)["shared cpuset"] == ""
        assert node.stays_pending("further", request(zone=1))
        assert node.cpus_of(node.schedule("rounded", request(capacity={"cpu": "1500m"}))).bit_count() == 2
        eventually(lambda: node.stored_claim("whole")["status"].get("devices"))
        eventually(node.events)


def test_a_zone_that_claims_have_filled_blocks_no_other(consumable):
    with ScheduledNode(consumable) as node:
        start(node, "numa-1")
        node.cpus_of(node.schedule("both", request("a", zone=0, capacity={"cpu": "6"}), request("b", zone=1)))
        assert node.cpus_of(node.schedule("rest", request(capacity={"cpu": "7"}))).bit_count() == 7


def test_a_claim_is_rounded_up_to_whole_cores_where_the_node_requires_them(consumable):
    with ScheduledNode(consumable) as node:
        start(node, "numa-1", wholeCores="require")
        assert node.cpus_of(node.schedule("odd", request(zone=1, capacity={"cpu": "3"}))) == parse_cpulist("4-5,12-13")


def test_a_zone_that_plain_pods_have_filled_takes_no_claim(consumable):
    with ScheduledNode(consumable) as node:
        node.start().run("plain", cpu=8)
        node.wait_for((0, 6, 0))
        node.schedule("elsewhere", request(zone=0))
        assert node.stays_pending("late", request(zone=1))


def test_isolated_cpus_are_matched_with_another_drivers_device(consumable):
    with ScheduledNode(consumable, synthetic(2, 1, 4, 2, isolated=parse_cpulist("3,7,11,15"))) as node:
        pool = {"name": node.name, "generation": 1, "resourceSliceCount": 1}
        devices = [{"name": "vf0", "attributes": {NUMA_NODE: {"int": 1}}}]
        spec = {"driver": "nic.example.com", "nodeName": node.name, "pool": pool, "devices": devices}
        node.client.create(SLICES, {"metadata": {"name": f"{node.name}-nics"}, "spec": spec})
        selectors = [{"cel": {"expression": 'device.driver == "nic.example.com"'}}]
        nics = {"metadata": {"name": "nics"}, "spec": {"selectors": selectors}}
        node.client.create("/apis/resource.k8s.io/v1/deviceclasses", nics)
        start(node, "numa-1-isolated", isolatedNamespaces=[node.namespace])

        cpus = request(device_class="isolated-cpu.numapin.dev", capacity={"cpu": "2"})
        claim = node.schedule("dpdk", cpus, request("nic", "nics"), constraints=[{"matchAttribute": NUMA_NODE}])
        assert node.cpus_of(claim) == parse_cpulist("7,15")


def test_a_claim_written_for_dra_driver_cpu_draws_on_the_same_cpus(consumable):
    with ScheduledNode(consumable) as node:
        start(node, "cpudevnuma001", dra=COMPATIBLE)
        claim = node.schedule("theirs", request(device_class="dra.cpu", zone=1, capacity={"dra.cpu/cpu": "6"}))
        cpus = node.cpus_of(claim, FakeKubelet(node.root, "dra.cpu").register())
        assert (cpus & NODE_1).bit_count() == 6
        node.wait_for((2, 8, 2))


def test_without_consumable_capacity_a_claim_counts_cores(without_capacity):
    with ScheduledNode(without_capacity) as node:
        node.start(dra=COMPATIBLE).run("plain", cpu=1, annotations={"numapin.dev/zones": "1:strict"})
        eventually(lambda: "core-5" in node.devices() and "core-4" not in node.devices())
        assert node.cpus_of(node.schedule("cores", request(zone=1, count=2))) == parse_cpulist("5-6,13-14")
        assert node.stays_pending("too-many", request(zone=1, count=2))
        theirs = node.schedule("theirs", request(device_class="dra.cpu", zone=0, count=2))
        assert node.cpus_of(theirs, FakeKubelet(node.root, "dra.cpu").register()) == parse_cpulist("1,9")


def test_more_cores_than_fit_one_slice_can_all_be_claimed(without_capacity):
    with ScheduledNode(without_capacity, synthetic(2, 1, 80, 2)) as node:
        start(node, "core-159", dra={"nodeAllocatable": True})
        assert len(node.slices()) == 2
        assert node.cpus_of(node.schedule("large", request(zone=1, count=32))).bit_count() == 64
        assert "DRANodeAllocatableResources" in node.agent.log


@pytest.mark.parametrize("gates", ["without_capacity", "consumable"])
def test_the_extended_resource_gives_each_container_that_many_cpus(request, gates):
    with ScheduledNode(request.getfixturevalue(gates)) as node:
        start(node, "any-13", dra={"extendedResource": True})
        kubelet = FakeKubelet(node.root, ANY_DRIVER).register()
        node.ask_for("first", "numapin.dev/cpus", small=1, large=8, other=1)
        cpus = node.cpus_by_container("first", kubelet)
        assert [cpus[name].bit_count() for name in ("small", "other")] == [1, 1]
        assert (cpus["large"], union(cpus.values()).bit_count()) == (NODE_1, 10)
        node.ask_for("too-many", "numapin.dev/cpus", app=5)
        assert node.is_left_pending("too-many")
        node.ask_for("rest", "numapin.dev/cpus", app=4)
        assert node.cpus_by_container("rest", kubelet)["app"].bit_count() == 4


def test_an_extended_resource_on_a_class_of_cores_counts_cpus_too(without_capacity):
    with ScheduledNode(without_capacity) as node:
        selectors = [{"cel": {"expression": 'device.driver == "cpu.numapin.dev"'}}]
        fast = {
            "metadata": {"name": "fast"},
            "spec": {"selectors": selectors, "extendedResourceName": "example.com/fast"},
        }
        node.client.create("/apis/resource.k8s.io/v1/deviceclasses", fast)
        start(node, "core-1")
        node.ask_for("pod", "example.com/fast", a=2, b=1)
        cpus = node.cpus_by_container("pod", node.kubelet)
        assert (cpus["a"].bit_count(), cpus["b"].bit_count(), cpus["a"] & cpus["b"]) == (2, 1, 0)


def test_cores_can_be_counted_where_the_cluster_has_consumable_capacity(consumable):
    with ScheduledNode(consumable) as node:
        start(node, "core-4", dra={"deviceShape": "cores"})
        assert node.cpus_of(node.schedule("cores", request(zone=1, count=2))) == parse_cpulist("4-5,12-13")
        assert node.stays_pending("too-many", request(zone=1, count=3))


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")], ids=["compact", "spaced"])
def test_the_status_leaves_the_allocation_and_other_drivers_entries_as_they_are(consumable, separators):
    def spelled(value):
        return json.dumps(value, separators=separators).encode()

    def send(method, path, value):
        request = Request(method, path, spelled(value), "application/json", 0)
        as_administrator = mock.patch.object(node.proxy, "upstream_token", consumable.token)
        with as_administrator, contextlib.closing(node.proxy.forward(request)) as upstream:
            response = upstream.getresponse()
            assert response.status < 300, response.read()
            return json.load(response)

    with ScheduledNode(consumable) as node:
        parameters, data = {"wholeCores": "require", "coreKind": "performance"}, {"z": 1, "a": [2, 3]}
        claim = allocated_claim("db", {"numa-1": 2, "nic:vf0": None}, parameters, node.namespace, node.name)
        claim["status"]["allocation"]["devices"]["results"][1]["driver"] = "nic.example.com"
        claim["status"]["devices"] = [{"driver": "nic.example.com", "pool": node.name, "device": "vf0", "data": data}]
        path = claim_path(node.namespace, "db")
        stored = send("POST", path.rpartition("/")[0], claim)
        claim = send("PUT", f"{path}/status", stored | {"status": claim["status"]})

        node.start().kubelet.prepare(claim)
        shown = eventually(lambda: node.stored_claim("db")["status"]["devices"][1:])
        assert [(entry["device"], entry["data"]) for entry in shown] == [("numa-1", {"cpuset": "4,12"})]
        encoded = node.client.get_protobuf(path)
        assert (spelled(parameters) in encoded, spelled(data) in encoded) == (True, True)


def test_a_missing_crd_is_named_and_holds_up_nothing_else(consumable):
    consumable.remove_crd()
    with ScheduledNode(consumable) as node:
        try:
            node.start().wait_for((None, 14, 8))
            eventually(lambda: "no NodeResourceTopology CRD" in node.agent.log)
        finally:
            consumable.install_crd()
        node.wait_for(UNTOUCHED)
