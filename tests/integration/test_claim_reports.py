"""What the node tells of its claims and devices: their shape, their health and the claims' status."""

import asyncio
import shutil

import pytest

from numapin.dra import status
from numapin.dra.claims import claim_path, read_claim
from numapin.dra.wire.dra_health_pb2 import HEALTHY, UNHEALTHY
from numapin.reporting.slices import SLICES, SliceSubject
from numapin.reporting.writer import SnapshotQueue, Writer
from tests.support.agent import eventually
from tests.support.builders import Node
from tests.support.cli import run_json
from tests.support.live_node import ClusterNode
from tests.support.snapshots import plan_of, snapshot
from tests.support.sysfs import write_file


@pytest.fixture
def bare_nodes(control_plane):
    nodes = [ClusterNode(control_plane) for _ in range(2)]
    yield nodes
    for each in nodes:
        each.remove()


def publish(node, **dra):
    queue = SnapshotQueue()
    queue.put(snapshot(plan=plan_of(dra=dra)))
    Writer(queue, SliceSubject(node.client, node.name)).step()
    return next(iter(node.devices()))


def test_a_new_node_takes_the_shape_of_the_others_unless_theirs_was_configured(bare_nodes):
    old, new = bare_nodes
    assert publish(old, deviceShape="cores") == "core-1"
    assert publish(new).startswith("numa-")
    new.client.delete(f"{SLICES}/{new.slices()[0]['metadata']['name']}")
    old.client.patch(f"{SLICES}/{old.slices()[0]['metadata']['name']}", {"metadata": {"labels": None}})  # as in 0.1.0
    assert publish(new) == "core-1"


def test_the_shape_outlasts_the_loss_of_the_store_and_the_slices_and_is_in_a_snapshot(node):
    node.start(dra={"deviceShape": "cores"})
    eventually(lambda: "core-1" in node.devices())
    node.agent.kill()
    shutil.rmtree(node.agent.paths.state_dir)
    node.client.delete(f"{SLICES}/{node.slices()[0]['metadata']['name']}")
    node.start(dra={"deviceShape": "auto"})
    assert "core-1" in eventually(node.devices)
    assert run_json("snapshot", "--host-root", node.root)["divisibleDevices"] == {"cpu.numapin.dev": False}


def test_both_versions_of_the_health_stream_tell_of_cpus_that_a_claim_has_lost(node):
    def wait_for(reports, health):
        for report in reports:
            if {each.device.device_name: each.health for each in report.devices} == health:
                return report
        raise AssertionError("the stream has ended")

    node.start().kubelet.prepare(node.claim("db", {"numa-1": 8}))
    with node.kubelet.health("v1") as newer, node.kubelet.health("v1alpha1") as older:
        report = wait_for(newer, {"numa-0": HEALTHY, "numa-1": HEALTHY})
        assert {each.device.pool_name for each in report.devices} == {node.name}
        write_file(node.root / "sys/devices/system/cpu/online", "0-14")
        for reports in (newer, older):
            report = wait_for(reports, {"numa-0": HEALTHY, "numa-1": UNHEALTHY})
            assert "CPUs 15 are no longer available" in report.devices[1].message
        assert node.agent.stop() == 0
        list(newer)  # raises unless the agent ended the stream in order


async def test_each_request_shows_its_cpus_again_after_the_status_was_taken_back(bare_nodes, monkeypatch):
    def shown():
        return [entry["data"]["cpuset"] for entry in node.stored_claim("db")["status"].get("devices", ())]

    monkeypatch.setattr(status, "_RECHECK_SECONDS", (0.1, 0.2))
    node, manager = bare_nodes[0], Node().manager
    manager.claim_allocated(read_claim(node.claim("db", {"a:numa-0": 2, "b:numa-1": 1}), manager.plan))
    writer = asyncio.create_task(status.StatusWriter(manager.snapshot, node.client, node.name).run())
    try:
        await asyncio.to_thread(eventually, lambda: shown() == ["1,9", "4"])
        (first, second) = node.stored_claim("db")["status"]["devices"]
        for earlier in (None, [first | {"data": {"cpuset": "2"}}, second]):  # as a restore of etcd may leave it
            node.client.patch(f"{claim_path(node.namespace, 'db')}/status", {"status": {"devices": earlier}})
            await asyncio.to_thread(eventually, lambda: shown() == ["1,9", "4"])
    finally:
        writer.cancel()
