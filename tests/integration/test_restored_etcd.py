from tests.support.agent import eventually
from tests.support.control_plane import ControlPlane
from tests.support.live_node import UNTOUCHED, LiveNode

ON_NODE_1 = {"numapin.dev/zones": "1:strict"}


def test_reports_and_pods_are_put_right_after_a_restore_of_etcd(tmp_path):
    with ControlPlane(tmp_path) as control_plane, LiveNode(control_plane) as node:
        uid = node.bind_pod("job", {"cpu": "2", "memory": "1Gi"}, restartPolicy="Never")
        node.start().wait_for(UNTOUCHED)
        control_plane.back_up()
        for number in range(100):  # so that the restored server stays behind the watches
            node.client.patch(f"{node.pods}/job", {"metadata": {"labels": {"n": str(number)}}})
        job = node.run("job", cpu=2, uid=uid, annotations=ON_NODE_1)
        node.wait_for((6, 12, 6))

        control_plane.restore()

        node.wait_for((6, 12, 6))
        eventually(
            lambda: any(
                each.get("path") == "/api/v1/pods" and "gone back" in each["message"] for each in node.agent.records()
            )
        )
        node.runtime.stop_container(job)
        node.set_phase("job", "Succeeded")
        node.wait_for(UNTOUCHED)
