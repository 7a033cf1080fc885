"""The published devices and the chart's classes, given to the allocator of a newer scheduler than the tests run."""

import random
import subprocess
import uuid

import pytest
import yaml

from numapin.errors import Refusal
from numapin.simulation.scheduler import Allocator
from numapin.simulation.schema import ClaimSpec
from numapin.topology.cpuset import parse_cpulist
from numapin.topology.example import synthetic
from tests.support.api_model import SLICE, ModelReporting
from tests.support.claim_node import ClaimNode
from tests.support.dra_allocator import dra_allocator
from tests.support.kubelet import ClaimFailed
from tests.support.manifests import NUMA_NODE, ask, claim
from tests.support.shared import CHECKOUT
from tests.support.tools import tool

PENDING = "Pending"
SAME_NODE = [{"matchAttribute": "resource.kubernetes.io/numaNode"}]
WHOLE_CORES = [{"opaque": {"driver": "cpu.numapin.dev", "parameters": {"wholeCores": "require"}}}]
EVERY_DRIVER = {"draCPUCompatibility": True, "extendedResource": True}


@pytest.fixture(scope="module")
def allocator():
    chart = [CHECKOUT / "deploy/helm/numapin", "--set=config.dra.draCPUCompatibility=true"]
    rendered = subprocess.check_output([tool("helm"), "template", *chart, "--show-only=templates/deviceclasses.yaml"])
    with dra_allocator() as allocate:
        yield lambda **question: allocate(classes=list(yaml.safe_load_all(rendered)), node="node1", **question)


class Cluster:
    def __init__(self, allocator, root, consumable_capacity=True, topology=None, **config):
        self.node = ClaimNode(root, topology, **config)
        self.reporting = ModelReporting(consumable_capacity=consumable_capacity)
        self._allocator = allocator
        self._allocated = []
        self.publish()

    def publish(self):
        self.reporting.publish(self.node.snapshots[-1])
        self.reporting.settle()

    def upgrade(self):
        """The gate comes on, the kubelet restarts, and the agent has been replaced while it was away."""
        self.reporting.api.consumable_capacity = True
        self.reporting.restart()
        self.publish()
        self.reporting.api.disturb(SLICE)

    def allocate(self, manifest):
        """The claim as the scheduler leaves it; None if it stays Pending."""
        self.publish()
        for request in manifest["spec"]["devices"]["requests"]:  # the API server's defaults
            for asked in request.get("firstAvailable") or [request["exactly"]]:
                if asked.setdefault("allocationMode", "ExactCount") == "ExactCount":
                    asked.setdefault("count", 1)
        manifest["metadata"] |= {"namespace": "default", "uid": str(uuid.uuid4())}
        slices = list(self.reporting.api.objects[SLICE].values())
        answer = self._allocator(slices=slices, allocated=self._allocated, claim=manifest)
        assert "error" not in answer
        self._allocated += answer.values()
        return manifest | {"status": answer} if answer else None

    def cpus(self, *asks, **devices):
        allocated = self.allocate(claim(f"claim-{len(self._allocated)}", *asks, **devices))
        return self.node.run_on(allocated, cpu=0).cpus if allocated else PENDING


@pytest.mark.parametrize(
    ("asked", "more", "cpus"),
    [
        (ask(count=2), {}, "1-2,9-10"),
        (ask(count=4), {"constraints": SAME_NODE}, "4-7,12-15"),
        (ask(count=4), {}, "1-4,9-12"),
        (ask(), {"config": WHOLE_CORES}, "1,9"),
        (ask(where='device.attributes["cpu.numapin.dev"].cache == 1'), {}, "4,12"),
        (ask(where='device.attributes["cpu.numapin.dev"].coreKind == "performance"'), {}, "1,9"),
        (ask(allocationMode="All"), {}, "1-7,9-15"),
        (ask(device_class="dra.cpu", count=4), {}, "1-2,9-10"),
        (ask(device_class="dra.cpu"), {}, "1"),
    ],
)
def test_a_claim_that_counts_means_the_same_after_a_cluster_upgrade(allocator, tmp_path, asked, more, cpus):
    cluster = Cluster(allocator, tmp_path, consumable_capacity=False, dra=EVERY_DRIVER)
    cluster.upgrade()
    assert cluster.cpus(asked, **more) == cpus


def test_a_new_cluster_takes_amounts(allocator, tmp_path):
    topology = synthetic(2, 1, 4, 2, isolated=parse_cpulist("7,15"))
    cluster = Cluster(allocator, tmp_path, topology=topology, isolatedNamespaces=["default"], dra=EVERY_DRIVER)
    assert cluster.cpus(ask("3500m", f"{NUMA_NODE} == 1")) == "4-5,12-13"
    assert cluster.cpus(ask(3, f"{NUMA_NODE} == 1")) == PENDING
    assert cluster.cpus(ask(capacity={"requests": {"cpu.numapin.dev/cpu": "1"}})) == PENDING
    assert cluster.cpus(ask(2, device_class="isolated-cpu.numapin.dev")) == "7,15"
    assert cluster.cpus(ask(device_class="dra.cpu", capacity={"requests": {"dra.cpu/cpu": "4"}})) == "1-2,9-10"
    assert cluster.cpus(ask(device_class="any-cpu.numapin.dev", count=5)) == PENDING
    assert cluster.cpus(ask(device_class="any-cpu.numapin.dev", count=4)) == "3,6,11,14"


def test_claims_of_the_old_shape_keep_their_cpus_from_those_of_the_new(allocator, tmp_path):
    cluster = Cluster(allocator, tmp_path, dra={"deviceShape": "cores"})
    assert cluster.cpus(ask(where=f"{NUMA_NODE} == 1", count=3)) == "4-6,12-14"
    cluster.node.reconfigure(dra={"deviceShape": "numa"})
    assert cluster.cpus(ask(3, f"{NUMA_NODE} == 1")) == PENDING
    assert cluster.cpus(ask(2, f"{NUMA_NODE} == 1")) == "7,15"


def random_ask(choose, shape):
    device_class = choose(["cpu.numapin.dev"] * 3 + ["dra.cpu", "any-cpu.numapin.dev"])
    if device_class == "any-cpu.numapin.dev":
        return ask(device_class=device_class, count=choose([1, 2, 3]))
    more = {"where": choose([None, None, f"{NUMA_NODE} == 0", f"{NUMA_NODE} == 1"]), "count": choose([1, 1, 1, 2, 3])}
    if device_class == "cpu.numapin.dev":
        return ask(choose([None, 1, 2, "2500m", 4]), **more)
    return ask(device_class=device_class, **more, **({"capacity": {"requests": {"dra.cpu/cpu": 2}}} if shape else {}))


@pytest.mark.parametrize("divisible", [False, True], ids=["cores", "numa"])
@pytest.mark.parametrize("whole_cores", ["prefer", "require"])
def test_simulate_allocates_what_the_scheduler_does(allocator, tmp_path, divisible, whole_cores):
    def results(allocation):
        keys = ("request", "driver", "device", "consumedCapacity")
        return allocation and [[each.get(key) or None for key in keys] for each in allocation["devices"]["results"]]

    shapes = (
        {"deviceShape": "numa", "draCPUMode": "grouped"}
        if divisible
        else {"deviceShape": "cores", "draCPUMode": "individual"}
    )
    outcomes = []
    for seed in range(10):
        choose = random.Random(seed).choice
        cluster = Cluster(allocator, tmp_path, wholeCores=whole_cores, dra=EVERY_DRIVER | shapes)
        cluster.node.guaranteed(2)
        for number in range(5):
            asks = [random_ask(choose, divisible) for _ in range(choose([1, 1, 2]))]
            manifest = claim(f"c{number}", *asks, constraints=choose([[], [], SAME_NODE]))
            try:
                spec = ClaimSpec.model_validate(manifest["spec"])
                simulated = Allocator(cluster.node.snapshots[-1], {}, "node1", {}).allocate(spec)
            except Refusal:
                simulated = None
            allocated = cluster.allocate(manifest)
            assert results(simulated) == results(allocated and allocated["status"]["allocation"]), manifest
            outcomes.append(bool(allocated))
            try:
                allocated and cluster.node.prepare(allocated)
            except ClaimFailed:
                break  # two drivers offered the same CPUs, or the claim split a core; only the scheduler has it booked
    assert min(outcomes.count(True), outcomes.count(False)) >= 5
