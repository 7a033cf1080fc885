import resource
import shutil

import pytest

from numapin.dra.claims import claim_path
from numapin.model.workloads import CLAIM_VARIABLE
from numapin.reporting.slices import SLICES
from numapin.topology.cpuset import parse_cpulist
from tests.support.agent import boot, eventually
from tests.support.kubelet import ClaimFailed, FakeKubelet
from tests.support.live_node import UNTOUCHED
from tests.support.proxy import Answer
from tests.support.runtime import BURSTABLE

NODE_1 = parse_cpulist("4-7,12-15")


def test_a_claims_container_restarts_on_the_same_cpus_with_no_second_prepare(node):
    web, claim = node.start().run("web", BURSTABLE, cpu=0.1), node.claim("db", {"numa-1": 2})
    variables = node.kubelet.prepare(claim)
    first = node.run("db", BURSTABLE, env=variables)
    updates = eventually(lambda: not web.cpus & first.cpus and web.updates)

    node.runtime.stop_container(first)
    second = node.runtime.run_container(first.pod, env=variables)
    assert (second.cpus, second.cpus.bit_count(), web.updates) == (first.cpus, 2, updates)
    node.runtime.delete(second)
    assert not web.cpus & first.cpus
    node.kubelet.unprepare(claim)
    eventually(lambda: web.cpus & first.cpus)


def test_a_variable_in_a_pods_own_spec_is_no_claim_even_at_a_restart(node):
    claim = node.claim("db", {"numa-1": 2})
    db = node.start().run("db", BURSTABLE, env=node.kubelet.prepare(claim))
    held, uid = db.cpus, claim["metadata"]["uid"]
    node.agent.kill()
    forged = [f"{CLAIM_VARIABLE}unknown=4-7", f"{CLAIM_VARIABLE}{uid.replace('-', '_')}={uid}", f"DRA_CPUSET_{uid}=4-7"]
    forger = node.run("forger", BURSTABLE, env=forged)
    node.start()
    assert (db.cpus, forger.cpus) == (held, parse_cpulist("1-7,9-15") & ~held)
    node.wait_for((6, 12, 8))


def test_a_force_deleted_pods_cpus_are_not_given_twice(node):
    first = node.claim("first", {"numa-1": 8})
    running = node.start().run("first", BURSTABLE, env=node.kubelet.prepare(first))
    node.client.delete(claim_path(node.namespace, "first"))
    second = node.claim("second", {"numa-1": 8})
    with pytest.raises(ClaimFailed, match=f"claim {node.namespace}/first holds 4-7,12-15"):
        node.kubelet.prepare(second)

    node.runtime.delete(running)
    node.kubelet.unprepare(first)
    assert node.run("second", BURSTABLE, env=node.kubelet.prepare(second)).cpus == NODE_1


@pytest.mark.parametrize("prepared_again", [False, True])
def test_a_claim_survives_a_reboot(node, prepared_again):
    filler, claim = node.claim("filler", {"numa-1": 2}), node.claim("db", {"numa-1": 2})
    node.start().kubelet.prepare(filler)
    variables = node.kubelet.prepare(claim)
    before = node.run("db", BURSTABLE, env=variables)
    node.kubelet.unprepare(filler)  # so that a fresh choice would differ
    devices = node.kubelet.cdi_devices()
    node.agent.kill()
    node.runtime.delete(before)
    shutil.rmtree(node.agent.paths.cdi_dir)
    boot(node.root)

    node.proxy.interfere = lambda request: Answer(503) if request.path.startswith(SLICES) else None
    node.start()
    if prepared_again:
        assert node.kubelet.prepare(claim) == variables
    assert node.kubelet.cdi_devices() == devices
    assert node.run("db", BURSTABLE, env=variables).cpus == before.cpus


def test_a_lost_store_loses_no_claim_even_without_a_container(node):
    variables = node.start().kubelet.prepare(node.claim("db", {"numa-1": 8}))
    node.agent.kill()
    shutil.rmtree(node.agent.paths.state_dir)
    assert not node.start().run("plain", cpu=4).cpus & NODE_1
    assert node.run("db", BURSTABLE, env=variables).cpus == NODE_1


def test_an_unwritable_cdi_directory_fails_the_prepare_and_holds_nothing(node):
    claim, cdi_dir = node.claim("db", {"numa-1": 8}), node.agent.paths.cdi_dir
    cdi_dir.write_text("a file is in the way")
    with pytest.raises(ClaimFailed, match="cannot write a CDI file"):
        node.start().kubelet.prepare(claim)
    node.wait_for(UNTOUCHED)
    cdi_dir.unlink()
    assert node.kubelet.prepare(claim)


def test_a_full_disk_fails_claims_without_changing_them_and_stops_no_shared_container(node):
    held, refused = node.claim("held", {"numa-1": 2}), node.claim("refused", {"numa-1": 2})
    variables = node.start().kubelet.prepare(held)
    room = resource.prlimit(node.agent.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(node.agent.process.pid, resource.RLIMIT_FSIZE, (0, room[1]))
    for call, claim in ((node.kubelet.prepare, refused), (node.kubelet.prepare, held), (node.kubelet.unprepare, held)):
        with pytest.raises(ClaimFailed, match="cannot write"):
            call(claim)
    assert node.run("web", BURSTABLE, cpu=0.1).cpus == parse_cpulist("1-3,5-7,9-11,13-15")
    node.wait_for((6, 11, 8))  # one CPU is kept for what web requests

    resource.prlimit(node.agent.process.pid, resource.RLIMIT_FSIZE, room)
    assert node.kubelet.prepare(held) == variables
    node.kubelet.prepare(refused)
    node.wait_for((4, 9, 8))


def test_a_restarted_kubelet_of_either_version_finds_the_driver_and_the_slice_again(node):
    claim = node.claim("db", {"numa-1": 2})
    variables = node.start().kubelet.prepare(claim)
    assert node.kubelet.info.endpoint == "/var/lib/kubelet/plugins/cpu.numapin.dev/dra.sock"
    node.wait_for((6, 12, 8))
    node.client.delete(f"{SLICES}/{node.slices()[0]['metadata']['name']}")
    shutil.rmtree(node.agent.paths.kubelet_dir)

    older = FakeKubelet(node.root, version="v1beta1").register(error="not now")
    assert "[!]dra degraded" in node.agent.get("/readyz")[1]
    older.register()
    assert "[+]dra ok" in node.agent.get("/readyz")[1]
    assert older.prepare(claim) == variables
    node.wait_for((6, 12, 8))
    older.unprepare(claim)
    assert node.agent.stop() == 0
    assert list(node.agent.paths.kubelet_dir.rglob("*.sock")) == []


def test_parameters_shape_a_claim_over_two_zones_and_a_typo_is_named(node):
    node.start()
    with pytest.raises(ClaimFailed, match='did you mean "oneThreadPerCore"'):
        node.kubelet.prepare(node.claim("typo", {"numa-1": 2}, parameters={"oneThreadPerCores": True}))
    claim = node.claim("db", {"numa-0": 2, "numa-1": 4}, parameters={"oneThreadPerCore": True})
    assert node.run("db", BURSTABLE, env=node.kubelet.prepare(claim)).cpus == parse_cpulist("1,4-5")
    shown = eventually(lambda: node.stored_claim("db")["status"].get("devices"))
    assert [entry["data"] for entry in shown] == [{"cpuset": "1,4-5"}] * 2
