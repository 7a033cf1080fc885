"""Sysfs dumps of real machines, against what hwloc and lscpu read from them."""

import json

import pytest
from click.testing import CliRunner

from numapin.cli.main import numapin
from numapin.topology.cpuset import members, parse_cpulist
from tests.support.sysfs import MACHINES, expected_topology, unpack_machine

KEYS = ("online", "isolated", "cores", "llc", "llc_level", "packages", "numa_nodes", "core_kinds")
POD = {
    "apiVersion": "v1",
    "kind": "Pod",
    "metadata": {"name": "pinned"},
    "spec": {"containers": [{"name": "main", "resources": {"limits": {"cpu": "1", "memory": "256Mi"}}}]},
}


@pytest.fixture(scope="module", params=MACHINES)
def machine(request, tmp_path_factory):
    return unpack_machine(request.param, tmp_path_factory.mktemp(request.param)), expected_topology(request.param)


def run(*arguments):
    result = CliRunner().invoke(numapin, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_the_json_agrees(machine):
    root, expected = machine
    found = json.loads(run("topology", "--host-root", root, "-o", "json"))
    assert {key: found[key] for key in KEYS} == {key: expected[key] for key in KEYS}


def test_the_text_counts_the_same_cores(machine):
    root, expected = machine
    text = run("topology", "--host-root", root)
    assert f" {len(expected['cores'])} cores of " in text
    assert f"Online:      {expected['online']}\n" in text


def test_a_container_can_be_placed(machine, tmp_path):
    root, expected = machine
    (tmp_path / "pod.json").write_text(json.dumps(POD))
    (placed,) = json.loads(run("simulate", "--host-root", root, tmp_path / "pod.json", "-o", "json"))["containers"]
    assert (placed["pool"], placed["error"]) == ("exclusive", None)
    cpus = parse_cpulist(placed["cpus"])
    assert (cpus & parse_cpulist(expected["online"])).bit_count() == cpus.bit_count() == 1
    nodes = expected["numa_nodes"] or {"0": {"cpus": expected["online"]}}
    (home, *_) = (int(node_id) for node_id, node in nodes.items() if cpus & parse_cpulist(node["cpus"]))
    assert home in members(parse_cpulist(placed["mems"]))
