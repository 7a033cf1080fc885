"""Any value of a manifest or a snapshot, replaced by any other, gives a result or a message."""

import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from numapin.control.snapshot import NodeSnapshot, take_snapshot
from numapin.host.kubelet import KubeletSettings
from numapin.topology.example import two_socket
from tests.support.builders import Node, pod_object, spec
from tests.support.cli import run
from tests.support.manifests import ask, claim, container, pod, user

STRANGE = [
    None,
    True,
    -1,
    0,
    3,
    10**25,
    1.5,
    "",
    "x",
    "0-4000",
    "\ud800\x1b",
    [],
    [None],
    ["x"],
    {},
    {"x": 1},
    {"1": 1},
]


def manifests():
    parameters = [{"opaque": {"driver": "cpu.numapin.dev", "parameters": {"wholeCores": "require"}}}]
    setup = container("setup", 2, restartPolicy="Always")
    database = pod("db", container(cpu=2), annotations={"numapin.dev/zones": "1"}, initContainers=[setup])
    deployment = {"kind": "Deployment", "metadata": {"name": "web"}, "spec": {"replicas": 2, "template": pod("web")}}
    return [database, deployment, claim("c", ask(2), config=parameters), user("p", "c")]


def snapshot():
    node = Node()
    database = node.guaranteed(2)
    node.burstable(limit=1, claim_tokens=(node.claim("fast", {1: 2}).token,))
    node.manager.pods_listed([pod_object(database.sandbox, main=spec(2))])
    idle = NodeSnapshot.of_idle_node("node1", two_socket(), KubeletSettings())
    return take_snapshot(idle, node.manager, {}, node.devices.get).to_json()


def places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


def check(document, options, place, value):
    damaged = copy.deepcopy(document)
    every = list(places(damaged))
    parent, key = every[place % len(every)]
    parent[key] = value
    result = run("simulate", *options, "-", stdin=json.dumps(damaged))
    assert result.exit_code == 0 or result.stderr.startswith("error: standard input")
    assert "\x1b" not in result.output


@pytest.mark.parametrize(("make", "option"), [(manifests, "--example-machine"), (snapshot, "--from")])
@settings(derandomize=True, max_examples=60, deadline=None)
@given(place=st.integers(0, 1000), value=st.sampled_from(STRANGE))
def test_there_is_no_traceback(make, option, place, value):
    check(make(), [option], place, value)
