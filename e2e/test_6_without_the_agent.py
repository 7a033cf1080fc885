"""No container starts unpinned through a restart of the runtime or a reboot, even if numapin's image is missing."""

import json

from e2e.harness import node
from e2e.harness.manifests import FIRST_CPUS, burstable, guaranteed
from e2e.harness.residents import DB_CPUS, SHARED
from e2e.harness.shell import eventually

STATIC_PODS = "/etc/kubernetes/manifests"


def test_the_runtime_starts_the_guard_and_the_node_comes_up_without_the_image(cluster, agent, pods):
    def assert_waiting():
        for attempt in eventually():
            with attempt:
                assert "numapin-guard" in pods.container("newcomer")["state"]["waiting"]["message"]

    pods.start(guaranteed("owner", 2, script=FIRST_CPUS))
    own = pods.first_cpus("owner")

    with agent.without_image():
        cluster.node.sh(f"systemctl stop {cluster.node.runtime.unit}")
        pods.create(burstable("sharer", script=FIRST_CPUS), guaranteed("newcomer", 2, script=FIRST_CPUS))
        cluster.node.sh(f"systemctl start {cluster.node.runtime.unit}")

        for attempt in eventually():
            with attempt:
                assert pods.first_cpus("sharer") == SHARED - own
        assert_waiting()

        static = json.dumps(guaranteed("static", 2, script=FIRST_CPUS))
        cluster.node.sh(f"mkdir -p {STATIC_PODS}; systemctl stop kubelet; cat >{STATIC_PODS}/pod.json", stdin=static)
        cluster.node.reboot()

        for attempt in eventually():
            with attempt:
                assert pods.first_cpus("owner", restart=1) == own
                assert pods.first_cpus("sharer", restart=1) == SHARED - own
                assert pods.container(f"static-{node.NAME}")["ready"]
                assert pods.cgroup("db").cpus == DB_CPUS
        assert_waiting()
        cluster.kubectl("wait", "--for=condition=Ready", "node", node.NAME)
        cluster.node.sh(f"rm {STATIC_PODS}/pod.json")

    for attempt in eventually():
        with attempt:
            assert pods.first_cpus("newcomer") in node.CORES
            assert pods.cgroup("sharer").cpus == SHARED - own - pods.first_cpus("newcomer")
    assert (pods.cgroup("owner").cpus, pods.container("owner")["restartCount"]) == (own, 1)
    assert "boot-guard" not in str(agent.status()["summary"]["findings"])


def test_the_agent_removes_the_startup_taint(cluster, agent, pods):
    cluster.kubectl("taint", "node", node.NAME, "numapin.dev/not-ready:NoSchedule")

    pods.start(guaranteed("patient", 2, script=FIRST_CPUS))

    assert not cluster.get("node", node.NAME)["spec"].get("taints")
