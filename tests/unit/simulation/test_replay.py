import json

import pytest

from numapin.control.snapshot import NodeSnapshot, take_snapshot
from numapin.host.kubelet import KubeletSettings
from numapin.model.workloads import Role
from numapin.reporting.topology import render
from numapin.topology.example import two_socket
from tests.support.builders import Node, demand, pod_object, spec
from tests.support.cli import run, run_json
from tests.support.manifests import container, placed, pod


@pytest.fixture
def save(tmp_path):
    def save(node, labels=None, **kubelet):
        idle = NodeSnapshot.of_idle_node("node1", two_socket(), KubeletSettings(**kubelet))
        saved = take_snapshot(idle, node.manager, labels or {}, node.devices.get).to_json()
        (tmp_path / "node.json").write_text(json.dumps(saved))
        return tmp_path / "node.json"

    return save


@pytest.fixture
def with_config(tmp_path):
    def with_config(text):
        (tmp_path / "new.yaml").write_text(text)
        return "--config", tmp_path / "new.yaml"

    return with_config


def test_a_replay_reaches_the_same_containers_and_report(save):
    node = Node(devices={"eth0": 0b10}, wholeCores="require", sharedMemory="local")
    gone = node.guaranteed(2)
    database = node.guaranteed(4)
    node.delete(gone)
    node.burstable(0.5, limit=1, annotations={"device": "eth0", "near-device": "require"})
    node.burstable(claim_tokens=(node.claim("fast", {1: 2}).token,))
    node.create(node.pod("agent", namespace="numapin"), "agent", demand(0.1))
    node.stop(node.guaranteed(2))
    node.manager.pods_listed([pod_object(database.sandbox, setup=spec(1, role=Role.INIT, finished=True), main=spec(4))])

    replayed = run_json("simulate", "--from", save(node))
    assert {row["pod"]: (row["cpus"], row["mems"]) for row in replayed["containers"]} == {
        each.sandbox.name: (each.cpus, each.mems) for each in node.running.values()
    }
    assert all(";" not in row["reason"] or "shares" in row["reason"] for row in replayed["containers"])
    assert replayed["nrt"] == render(node.snapshots[-1], "node1")


def test_manifests_are_placed_beside_what_runs(save):
    node = Node()
    node.guaranteed(6)
    assert placed(pod("new", container(cpu=2)), options=("--from", save(node)))["new/main"] == "4,12"


def test_a_new_configuration_lists_what_it_changes(save, with_config):
    node = Node()
    node.guaranteed(2)
    web = node.burstable()
    replay = ("simulate", "--from", save(node, {"tier": "fast"}))
    assert run_json(*replay, *with_config('reservedCPUs: "0,8"'))["changes"] == []
    wider = with_config("overrides: [{matchLabels: {tier: fast}, config: {reservedCPUs: [0, 4, 8, 12]}}]")
    [change] = run_json(*replay, *wider)["changes"]
    assert (change["pod"], change["before"]["cpus"]) == (web.sandbox.name, "2-7,10-15")
    assert change["after"]["cpus"] == "2-3,5-7,10-11,13-15"
    assert "CPUs 2-7,10-15 -> 2-3,5-7,10-11,13-15" in run(*replay, *wider).stdout


def test_a_configuration_without_a_reservation_has_the_kubelets(save, with_config):
    node = Node(reservedCPUCount=4)
    node.burstable()
    saved = save(node, reserved_millis=3500)
    assert run_json("simulate", "--from", saved, *with_config("wholeCores: require"))["changes"] == []


def test_a_configuration_that_would_evict_is_refused_as_the_agent_would(save, with_config):
    node = Node()
    node.guaranteed(2)
    result = run("simulate", "--from", save(node), *with_config("reservedCPUs: 0-1"))
    assert result.exit_code == 2
    assert "new.yaml: reservedCPUs would take CPUs that are granted" in result.stderr


def test_leaving_observe_mode_is_previewed(save, with_config):
    node = Node(mode="observe")
    node.guaranteed(2)
    [change] = run_json("simulate", "--from", save(node), *with_config("mode: enforce"))["changes"]
    assert (change["before"]["cpus"], change["after"]["cpus"]) == ("", "1,9")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda saved: saved.pop("kind"), "is not a snapshot"),
        (lambda saved: saved.update(format=2), "reads format 1, not 2"),
        (lambda saved: saved["topology"].pop("cores"), "the topology lacks 'cores'"),
        (lambda saved: saved["config"].update(wholeCore=1), 'did you mean "wholeCores"?'),
        (lambda saved: saved["grants"].extend(saved["grants"]), "CPUs 1,9 are granted twice"),
        (lambda saved: saved["grants"][0].pop("mems"), "lacks the key 'mems'"),
        (lambda saved: saved["sandboxes"][0].update(qos="Gold"), 'sandboxes[0].qos: "Gold" is not allowed'),
        (lambda saved: saved["sandboxes"][0]["containers"][0]["settings"].update(cpus="0-99999999999"), "is above"),
    ],
)
def test_a_damaged_snapshot_is_refused_by_name(save, damage, message):
    node = Node()
    node.guaranteed(2)
    path = save(node)
    damage(saved := json.loads(path.read_text()))
    path.write_text(json.dumps(saved))
    result = run("simulate", "--from", path)
    assert (result.exit_code, result.stderr.startswith(f"error: {path}")) == (2, True)
    assert message in result.stderr
