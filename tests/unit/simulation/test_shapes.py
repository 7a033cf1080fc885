import json

import pytest

from numapin.control.snapshot import NodeSnapshot
from numapin.host.kubelet import KubeletSettings
from numapin.topology.example import synthetic, two_socket
from tests.support.manifests import ask, claim, placed, pod, user

SAME_NODE = [{"matchAttribute": "resource.kubernetes.io/numaNode"}]


@pytest.fixture
def simulate(tmp_path):
    def run(*objects, topology=None, shapes=None, **dra):
        saved = NodeSnapshot.of_idle_node("node1", topology or two_socket(), KubeletSettings()).to_json()
        (tmp_path / "node.json").write_text(json.dumps(saved | {"divisibleDevices": shapes or {}}))
        (tmp_path / "config.yaml").write_text(json.dumps({"dra": dra}))
        return placed(*objects, options=("--from", tmp_path / "node.json", "--config", tmp_path / "config.yaml"))

    return run


def asking(name, amount, resource="numapin.dev/cpus", **more):
    return {"name": name, "resources": {"limits": {resource: amount}}, **more}


@pytest.mark.parametrize(
    ("setting", "on_node", "cpus"),
    [("cores", True, "1-2,9-10"), ("numa", False, "1,4"), ("auto", False, "1-2,9-10"), ("auto", True, "1,4")],
)
def test_the_shape_is_the_settings_or_else_the_saved_nodes(simulate, setting, on_node, cpus):
    objects = claim("c", ask(count=2)), user("p", "c")
    assert simulate(*objects, shapes={"cpu.numapin.dev": on_node}, deviceShape=setting) == {"p/main": cpus}


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        (ask(4), "this node offers cores, so ask for a count of them"),
        (ask(count=8), "needs 8 devices such as core-1, but the node has 7 free"),
        (
            ask(capacity={"requests": {"cpu.numapin.dev/cpu": 2}}),
            'has no capacity "cpu.numapin.dev/cpu"; ask for "cpu"',
        ),
        (ask(device_class="any-cpu.numapin.dev"), "needs `dra.extendedResource: true`"),
    ],
)
def test_a_claim_for_cores_that_stays_pending_says_why(simulate, asked, message):
    assert message in simulate(claim("c", asked), user("p", "c"), deviceShape="cores")["p/main"]


def test_many_cores_of_one_numa_node_are_found_past_one_that_has_too_few(simulate):
    objects = claim("c", ask(count=16), ask(count=16), constraints=SAME_NODE), user("p", "c")
    assert simulate(*objects, topology=synthetic(2, 1, 32, 2), deviceShape="cores") == {"p/main": "32-63,96-127"}


def test_each_container_gets_its_amount_of_the_extended_resource(simulate):
    manifest = pod("p", asking("a", 4), asking("b", "2"), initContainers=[asking("init", 2)])
    result = simulate(manifest, pod("late", asking("a", 9)), extendedResource=True)
    assert "needs 9 devices such as any-0, but the node has 8 free" in result.pop("late/a")
    assert result == {"p/init": "1-2,9-10", "p/a": "1-2,9-10", "p/b": "3,11"}


def test_a_class_is_an_extended_resource_by_its_own_name_too(simulate):
    selector = {"cel": {"expression": 'device.driver == "cpu.numapin.dev"'}}
    spec = {"selectors": [selector], "extendedResourceName": "example.com/fast"}
    fast = {"kind": "DeviceClass", "metadata": {"name": "fast"}, "spec": spec}
    implicit = "deviceclass.resource.kubernetes.io/cpu.numapin.dev"
    manifest = pod("p", asking("a", 2, implicit), asking("b", 2, "example.com/fast"))
    assert simulate(fast, manifest, deviceShape="cores") == {"p/a": "1,9", "p/b": "3,11"}
