import itertools
import time

import pytest

from numapin.kube.client import NODES
from numapin.placement.capacity import EXCLUSIVE_CPUS
from numapin.reporting.reporter import PAUSE_SECONDS
from numapin.reporting.slices import SLICES
from numapin.reporting.topology import TOPOLOGIES, digest
from numapin.topology.cpuset import format_cpulist
from tests.support.agent import eventually
from tests.support.live_node import KINDS, UNTOUCHED
from tests.support.runtime import BURSTABLE, Refused
from tests.support.snapshots import attributes_of, zone_of


def on_node(number):
    return {"numapin.dev/zones": f"{number}:strict"}


def guaranteed(cpu):
    return {"cpu": str(cpu), "memory": "1Gi"}


def test_a_claim_shows_in_the_reports_and_its_release_restores_them(node):
    web = node.start().run("web", BURSTABLE, cpu=0.1)
    everything, claim = web.cpus, node.claim("db", {"numa-1": 2})
    db = node.run("db", BURSTABLE, env=node.kubelet.prepare(claim))
    node.wait_for((6, 11, 8))  # one CPU is kept for what web requests
    zone = zone_of(node.topology(), 1)
    assert (zone["exclusive cpuset"], zone["shared cpuset"], format_cpulist(db.cpus)) == ("4,12", "5-7,13-15", "4,12")
    (shown,) = eventually(lambda: node.stored_claim("db")["status"].get("devices"))
    assert shown["data"] == {"cpuset": "4,12"}

    node.runtime.delete(db)
    node.kubelet.unprepare(claim)
    node.wait_for((8, 13, 8))
    eventually(lambda: web.cpus == everything)
    owners = [stored["metadata"]["ownerReferences"][0]["uid"] for stored in (node.topology(), *node.slices())]
    assert owners == [node.node()["metadata"]["uid"]] * 2


def test_a_pod_that_fits_no_single_zone_is_kept_away_by_the_zones_figures(node):
    node.start(singleNUMANode="require")
    node.run("left", cpu=3, annotations=on_node(0))
    node.run("right", cpu=5, annotations=on_node(1))
    node.wait_for((3, 6, 3))
    topology = node.topology()
    assert attributes_of(topology)["topologyManagerPolicy"] == "single-numa-node"
    assert [zone_of(topology, number)["cpu"]["available"] for number in (0, 1)] == ["3", "3"]
    assert [zone_of(topology, number)["memory"]["capacity"] for number in (0, 1)] == ["16Gi", "16Gi"]

    with pytest.raises(Refused):
        node.run("large", cpu=4)
    (event,) = eventually(lambda: [event for event in node.events() if event["involvedObject"]["name"] == "large"])
    assert (event["type"], event["reason"]) == ("Warning", "PinningRefused")


def test_the_fingerprint_is_the_schedulers_and_never_ahead_of_the_figures(node):
    def fingerprint(topology):
        return attributes_of(topology).get("nodeTopologyPodsFingerprint")

    node.start(fingerprint={"informerMode": "Shared"}).wait_for(UNTOUCHED)
    since = node.topology()["metadata"]["resourceVersion"]
    node.bind_pod("burstable", {"cpu": "1"})
    node.set_phase("burstable", "Running")
    job = node.run("job", cpu=2, uid=node.bind_pod("job", guaranteed(2), restartPolicy="Never"), annotations=on_node(1))
    node.set_phase("job", "Running")
    with_job = digest([(node.namespace, "job")])
    eventually(lambda: fingerprint(node.topology()) == with_job)

    node.runtime.stop_container(job)
    node.set_phase("job", "Succeeded")
    eventually(lambda: fingerprint(node.topology()) == digest([]))
    states = [(fingerprint(each), zone_of(each, 1)["cpu"]["available"]) for each in node.history(TOPOLOGIES, since)]
    assert states[-2:] == [(with_job, "6"), (digest([]), "8")]
    assert (with_job, "8") not in states

    node.configure()  # the plugin's default informer also lists finished pods
    eventually(lambda: fingerprint(node.topology()) == with_job)


def test_extended_resources_survive_a_request_a_restart_and_being_zeroed(node):
    node.start().wait_for(UNTOUCHED)
    since = node.node()["metadata"]["resourceVersion"]
    uid = node.bind_pod("db", guaranteed(4) | {EXCLUSIVE_CPUS: "4"})
    node.set_phase("db", "Running")
    eventually(lambda: attributes_of(node.topology()).get("nodeTopologyPodsFingerprint") not in (None, digest([])))
    node.run("db", cpu=4, uid=uid, annotations=on_node(1))
    node.wait_for((4, 14, 4))
    assert node.agent.stop() == 0
    writes = len(node.proxy.writes(NODES))
    node.start()
    eventually(lambda: len(node.proxy.writes(NODES)) > writes)
    assert {each["status"]["allocatable"][EXCLUSIVE_CPUS] for each in node.history(NODES, since)} == {"14"}

    zero = {EXCLUSIVE_CPUS: "0"}
    node.client.patch(f"{NODES}/{node.name}/status", {"status": {"capacity": zero, "allocatable": zero}})
    node.wait_for((4, 14, 4))


def test_objects_that_are_deleted_or_edited_come_back_and_are_then_left_alone(node):
    node.start().wait_for(UNTOUCHED)
    (before,) = node.slices()
    node.client.delete(f"{SLICES}/{before['metadata']['name']}")
    node.client.delete(f"{TOPOLOGIES}/{node.name}")
    node.wait_for(UNTOUCHED)
    assert node.slices()[0]["spec"]["pool"]["generation"] > before["spec"]["pool"]["generation"]
    node.client.patch(f"{TOPOLOGIES}/{node.name}", {"metadata": {"labels": {"theirs": "kept"}}, "zones": []})
    eventually(lambda: node.topology()["zones"])
    assert node.topology()["metadata"]["labels"] == {"theirs": "kept"}

    writes = len(node.proxy.writes())
    node.client.patch(f"{NODES}/{node.name}", {"metadata": {"labels": {"unrelated": "change"}}})
    node.runtime.delete(node.run("web", BURSTABLE, cpu=0.1))
    time.sleep(4 * PAUSE_SECONDS)
    assert [each.path for each in node.proxy.writes()[writes:] if each.path.startswith(KINDS)] == []


def test_a_burst_is_coalesced_and_its_last_state_is_written(node):
    node.start().wait_for(UNTOUCHED)
    for number in range(60):
        node.runtime.delete(node.run(f"brief-{number}", cpu=1 + number % 4, annotations=on_node(1)))
    node.run("last", cpu=7, annotations=on_node(1))
    node.wait_for((1, 7, 1))
    for kind in KINDS:
        times = [write.time for write in node.proxy.writes(kind)]
        assert min(later - earlier for earlier, later in itertools.pairwise(times)) >= PAUSE_SECONDS


def test_a_zone_with_nothing_left_is_still_a_valid_device(node):
    node.start().run("all", cpu=8, annotations=on_node(1))
    node.wait_for((0, 6, 0))


def test_observe_mode_takes_back_everything(node):
    before = node.node()
    node.start().wait_for(UNTOUCHED)
    node.configure(mode="observe")
    node.wait_for((None, None, None))
    after = node.node()
    assert (after["status"], after["metadata"].get("annotations")) == (before["status"], None)


def test_kubectl_shows_each_zones_free_cpus(node, control_plane):
    node.start().run("db", cpu=2, annotations=on_node(1))
    node.wait_for((6, 12, 6))
    header, row = control_plane.run("kubectl", "get", "nrt", node.name).splitlines()
    assert row[header.index("FREE CPUS") :].split()[0] == "6,6"


def test_the_startup_taint_goes_once_the_agent_enforces(node):
    ours, theirs = ({"key": key, "effect": "NoSchedule"} for key in ("numapin.dev/not-ready", "example.com/gpu"))
    node.client.patch(f"{NODES}/{node.name}", {"spec": {"taints": [ours, theirs]}})
    node.start(mode="observe")
    time.sleep(4 * PAUSE_SECONDS)
    assert node.node()["spec"]["taints"] == [ours, theirs]

    node.agent.configure({"reservedCPUs": "0,8"})

    eventually(lambda: node.node()["spec"]["taints"] == [theirs])
    assert node.node()["status"]["allocatable"][EXCLUSIVE_CPUS]
