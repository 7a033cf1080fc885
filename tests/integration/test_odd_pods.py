from numapin.cluster.listing import list_cluster
from tests.support.live_node import UNTOUCHED


def test_a_pod_with_deep_managed_fields_hides_no_other(control_plane, node):
    node.bind_pod("odd")
    uid = node.bind_pod("job", {"cpu": "2", "memory": "1Gi"}, restartPolicy="Never")
    fields = '{"f:a":' * 1100 + "{}" + "}" * 1100
    entry = f'{{"manager":"m","operation":"Update","apiVersion":"v1","fieldsType":"FieldsV1","fieldsV1":{fields}}}'
    patch = f'{{"metadata":{{"managedFields":[{entry}]}}}}'
    stored = control_plane.run(
        "kubectl",
        "patch",
        "pod",
        "odd",
        "-n",
        node.namespace,
        "--type=merge",
        "-p",
        patch,
        "-ojsonpath={.metadata.managedFields}",
    )
    assert stored.count("f:a") == 1100

    job = node.start().run("job", cpu=2, uid=uid, annotations={"numapin.dev/zones": "1:strict"})
    node.wait_for((6, 12, 6))
    node.set_phase("odd", "Running")
    found = list_cluster(node.client, [node.name])
    assert (len(found.nodes), found.warnings) == (1, [])
    node.runtime.stop_container(job)
    node.set_phase("job", "Succeeded")
    node.wait_for(UNTOUCHED)
