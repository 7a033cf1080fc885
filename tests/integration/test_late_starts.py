"""The real agent, with Pod objects from a real API server, through a first install and a reboot."""

import yaml

from numapin.nri.late_starts import FILE_NAME
from numapin.topology.cpuset import format_cpulist, parse_cpulist
from numapin.topology.example import synthetic
from tests.support.agent import boot, eventually
from tests.support.guard import cri_that_stops
from tests.support.live_node import LiveNode
from tests.support.runtime import GUARANTEED
from tests.support.shared import CHECKOUT

ISOLATED = parse_cpulist("3,11")


def test_the_dpdk_example_gets_its_variable_after_a_reboot_but_is_not_stopped_by_the_install(control_plane):
    machine = synthetic(
        sockets=2,
        nodes_per_socket=1,
        cores_per_node=4,
        threads=2,
        hugepages_per_node={2 << 20: 1 << 30},
        isolated=ISOLATED,
    )
    manifest = yaml.safe_load((CHECKOUT / "examples/dpdk.yaml").read_text())
    manifest["metadata"]["annotations"].pop("numapin.dev/near-device", None)  # this machine has no NIC
    with LiveNode(control_plane, machine) as node, cri_that_stops(node.agent.paths.cri_socket) as stops:
        manifest["spec"] |= {"nodeName": node.name, "terminationGracePeriodSeconds": 7}
        stored = node.client.create(node.pods, manifest)["metadata"]
        runtime, identity = node.runtime, {key: stored[key] for key in ("namespace", "uid", "annotations")}

        def start_container(pod):
            return runtime.run_container(pod, "pmd", cpu=2, memory=128 << 20, hugepages={"2MB": 64 << 20})

        first = start_container(runtime.run_pod("dpdk", GUARANTEED, 2, **identity))
        node.start(isolatedNamespaces=[node.namespace])
        record = node.agent.paths.state_dir / FILE_NAME
        eventually(lambda: node.topology() and '"enforcing": true' in record.read_text())
        assert first.cpus == ISOLATED

        node.agent.kill()
        runtime.delete(first)
        boot(node.root)
        late = start_container(runtime.run_pod("dpdk", GUARANTEED, 2, **identity))
        node.start()
        eventually(lambda: "RestartedToPin" in [event["reason"] for event in node.events()])
        assert [(stop.container_id, stop.timeout) for stop in stops] == [(late.id, 7)]

        runtime.stop_container(late)
        assert start_container(late.pod).env["NUMAPIN_CPUS"] == format_cpulist(ISOLATED)
