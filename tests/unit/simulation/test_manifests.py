import json

import pytest

from numapin.documents import parse_documents
from numapin.errors import InputError
from numapin.simulation import schema
from numapin.simulation.manifests import Manifests

SPEC = "{containers: [{name: main}]}"
TEMPLATE = f"template: {{spec: {SPEC}}}"


def read(text):
    manifests = Manifests("default")
    manifests.add(parse_documents(text.encode(), "app.yaml"), "app.yaml")
    return manifests


def pod(container):
    return f"kind: Pod\nmetadata: {{name: db}}\nspec: {{containers: [{{name: main, {container}}}]}}\n"


@pytest.mark.parametrize(
    ("kind", "spec", "names"),
    [
        ("Pod", SPEC, ["x"]),
        ("Deployment", f"{{{TEMPLATE}}}", ["x-0"]),
        ("Deployment", f"{{replicas: 0, {TEMPLATE}}}", []),
        ("StatefulSet", f"{{replicas: '2', {TEMPLATE}}}", ["x-0", "x-1"]),
        ("ReplicaSet", f"{{replicas: 2.0, {TEMPLATE}}}", ["x-0", "x-1"]),
        ("ReplicationController", f"{{replicas: null, {TEMPLATE}}}", ["x-0"]),
        ("DaemonSet", f"{{{TEMPLATE}}}", ["x-0"]),
        ("Job", f"{{parallelism: 3, completions: 2, {TEMPLATE}}}", ["x-0", "x-1"]),
        ("CronJob", f"{{jobTemplate: {{spec: {{parallelism: 2, {TEMPLATE}}}}}}}", ["x-0", "x-1"]),
    ],
)
def test_each_kind_makes_its_pods(kind, spec, names):
    manifests = read(f"kind: {kind}\nmetadata: {{name: x, namespace: shop}}\nspec: {spec}")
    assert [(made.namespace, made.name) for made in manifests.pods] == [("shop", name) for name in names]


def test_lists_are_opened():
    bare = {"metadata": {"name": "a"}, "spec": {"containers": [{"name": "main"}]}}
    whole = {"kind": "Pod", **bare}
    for listing in ({"kind": "List", "items": [whole]}, {"kind": "PodList", "items": [bare]}, [whole]):
        assert [made.name for made in read(json.dumps(listing)).pods] == ["a"]


def test_other_kinds_are_skipped_and_counted():
    manifests = read("kind: Service\n---\nkind: Service\n---\napiVersion: batch.volcano.sh/v1alpha1\nkind: Job\n")
    assert (manifests.pods, manifests.skipped) == ([], {"Service": 2, "Job": 1})
    assert [warning.partition(":")[0] for warning in manifests.warnings] == ["app.yaml, document 3 is skipped"]


def test_no_key_or_kind_of_kubernetes_itself_is_taken_for_a_slip():
    from kubernetes.client import V1Container, V1JobSpec, V1ObjectMeta, V1PodSpec, V1StatefulSetSpec

    pairs = [(V1Container, schema.ContainerSpec), (V1PodSpec, schema.PodSpec), (V1ObjectMeta, schema.Metadata)]
    for theirs, ours in [*pairs, (V1JobSpec, schema.ControllerSpec), (V1StatefulSetSpec, schema.ControllerSpec)]:
        known = tuple(field.alias for field in ours.model_fields.values())
        assert [key for key in theirs.attribute_map.values() if key not in known and schema.slip_for(key, known)] == []
    for kind in ("ResourceSlice", "ResourceQuota", "PodTemplate", "ControllerRevision", "DeviceTaintRule", "Node"):
        assert read(f"kind: {kind}").skipped == {kind: 1}


def test_fields_that_do_not_bear_on_placement_pass():
    assert read(pod("image: x, restartPolicyRules: [], resizePolicy: [], env: [], resources: null")).pods


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (pod("resources: {limits: {cpu: 2 cores}}"), 'Pod db: spec.containers[0].resources.limits.cpu: "2 cores" is'),
        (pod("resources: {limits: {memory: 1GB}}"), 'limits.memory: "1GB" has an unknown unit'),
        (pod("resources: {limits: {CPU: 2}}"), 'limits.CPU: unknown resource; did you mean "cpu"?'),
        (pod("resources: {limit: {cpu: 2}}"), 'unknown key "limit"; did you mean "limits"?'),
        (pod("resources: {cpu: 2}"), "resources.cpu: unknown key; use one of: requests, limits, claims"),
        (pod("resource: {}"), 'unknown key "resource"; did you mean "resources"?'),
        (pod("resources: null, limits: {cpu: 2}"), '"limits" belongs under "resources"'),
        (pod("resources: [cpu]"), "resources: it should be a mapping"),
        (pod("resources: {requests: {cpu: 2}, limits: {cpu: 1}}"), "is above its limit"),
        (pod("resources: {claims: [{name: cpus}]}"), "is not among the pod's resourceClaims"),
        (pod("}, {name: main"), 'two containers are named "main"'),
        (pod("") + "---\n" + pod(""), "Pod db is already defined in app.yaml, document 1"),
        (pod("").replace("Pod", "pod"), 'kind: "pod" is unknown; did you mean "Pod"?'),
        ("kind: Deploymnet", 'did you mean "Deployment"?'),
        (pod("").replace("db", '"\\e[2J"'), 'metadata.name: "\\x1b[2J" is not a valid name'),
        ("kind: Pod\nspec: {}", "app.yaml, document 1: metadata.name: this key is required"),
        ("reservedCPUs: 0", "app.yaml, document 1: kind: this key is required"),
        ("just text", "app.yaml, document 1: it should be a mapping"),
        (f"kind: Deployment\nmetadata: {{name: x}}\nspec: {{replicas: -1, {TEMPLATE}}}", "spec.replicas: it should be"),
        (f"kind: Deployment\nmetadata: {{name: x}}\nspec: {{replicas: {10**12}, {TEMPLATE}}}", "at most 5000"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_mistake_is_named_with_its_file_and_key(text, message):
    with pytest.raises(InputError) as refused:
        read(text)
    assert str(refused.value).startswith("app.yaml")
    assert message in str(refused.value)
