"""Other programs' files are read as those programs read them."""

import json

import pytest
from click.testing import CliRunner

from numapin.cli.main import numapin
from numapin.errors import InputError
from numapin.host.go_yaml import parse_go_yaml
from numapin.simulation.manifests import Manifests

POD = "kind: Pod\nmetadata: {name: db}\nspec: {containers: [{name: main, resources: {limits: {cpu: 2, memory: 1Gi}}}]}"


def parse(text):
    warnings = []
    return parse_go_yaml(text.encode(), "f", "kubectl", warnings.append), warnings


def read(text):
    manifests = Manifests("default")
    manifests.add(manifests.parse(text.encode(), "f"), "f")
    return manifests


def template(name):
    return f"{{spec: {{containers: [{{name: {name}}}]}}}}"


def test_scalars_are_those_of_kubectl():
    """The values are what kubectl 1.32 prints for this text."""
    [values], _ = parse(
        "[010, 08, 0o10, 0x1F, 0b11, 1_000, 1e3, 1.0, .5, y, n, on, oN, 1:30, 2026-01-01, -010, _1, !a 1]"
    )
    assert (
        json.dumps(values)
        == '[8, 8, 8, 31, 3, 1000, 1000, 1, 0.5, true, false, true, "oN", "1:30", "2026-01-01", -8, "_1", "1"]'
    )


def test_only_surprises_are_warned_of():
    _, warnings = parse("a: [0644, 0.50, 2.0, True, 'no']\nb: no\nc: 010")
    assert [warning.partition(";")[0] for warning in warnings] == [
        "f, line 2: kubectl reads no as false",
        "f, line 3: kubectl reads 010 as 8",
    ]
    assert parse("- no\n" * 50)[1][10:] == ["f: 40 more such warnings are left out"]


@pytest.mark.parametrize("text", ["a: {b: 1}\na: {c: 2}", '{"a": {"b": 1},\n"a": {"c": 2}}'])
def test_the_last_of_a_repeated_key_counts(text):
    assert parse(text) == ([{"a": {"c": 2}}], ['f, line 2: kubectl keeps only the last value of the repeated key "a"'])


def test_a_merge_overwrites_the_keys_before_it():
    assert parse("[&a {x: 1}, {x: 0, <<: *a}, {<<: *a, x: 0}]") == ([[{"x": 1}, {"x": 1}, {"x": 0}]], [])


def test_a_label_that_kubectl_would_refuse_is_named():
    [warning] = read(POD.replace("db}", "db, labels: {rack: 7}}")).warnings
    assert 'kubectl refuses this until the value of "rack" is put in quotes' in warning


def test_indentation_with_no_break_spaces_is_refused():
    with pytest.raises(InputError, match="has an invisible character"):
        read(POD + "\n\xa0\xa0resources: {}")


@pytest.mark.parametrize(
    ("group", "kind", "spec", "pods"),
    [
        (
            "leaderworkerset.x-k8s.io",
            "LeaderWorkerSet",
            f"replicas: 2, leaderWorkerTemplate: {{size: 2, leaderTemplate: {template('l')}, "
            f"workerTemplate: {template('w')}}}",
            "x-0/l x-0-1/w x-1/l x-1-1/w",
        ),
        (
            "leaderworkerset.x-k8s.io",
            "LeaderWorkerSet",
            f"leaderWorkerTemplate: {{workerTemplate: {template('w')}}}",
            "x-0/w",
        ),
        (
            "kubeflow.org",
            "PyTorchJob",
            f"pytorchReplicaSpecs: {{Master: {{template: {template('m')}}}, "
            f"Worker: {{replicas: 2, template: {template('w')}}}}}",
            "x-master-0/m x-worker-0/w x-worker-1/w",
        ),
        ("kubeflow.org", "MPIJob", f"mpiReplicaSpecs: {{Launcher: {{template: {template('l')}}}}}", "x-launcher-0/l"),
    ],
)
def test_operators_kinds_make_their_pods(group, kind, spec, pods):
    made = read(f"apiVersion: {group}/v1\nkind: {kind}\nmetadata: {{name: x}}\nspec: {{{spec}}}").pods
    assert " ".join(f"{each.name}/{each.template.spec.containers[0].name}" for each in made) == pods


@pytest.mark.parametrize("spec", [f"groups: [{{template: {template('w')}}}]", "resources: {limits: {cpu: 2}}"])
def test_a_skipped_kind_that_may_make_pods_is_named(spec):
    [warning] = read(f"{POD}\n---\napiVersion: example.com/v1\nkind: Cluster\nspec: {{{spec}}}").warnings
    assert '"Cluster"' in warning


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("isolation: {enabled: true}\nconfig: {reservedCPUs: 0-1, rebalance: {mode: off}}", '"cpus": "2,10"'),
        ("config: {}\nconfig: {reservedCPUs: 0-1}", "Helm keeps only the last value"),
        ("config:\nimage: {}", '"cpus": "1,9"'),
        ("kind: ConfigMap\ndata: {config.yaml: 'reservedCPUs: 0-1'}", '"cpus": "2,10"'),
        ("config:\nreservedCPUs: 0-1", 'Helm ignores "reservedCPUs"'),
        ("config:\n\xa0\xa0mode: observe", "indent it with spaces"),
        ("mode: enforce\nmode: observe", "given twice"),
    ],
)
def test_the_configuration_may_come_in_the_charts_files(text, expected, tmp_path):
    (path := tmp_path / "values.yaml").write_text(text)
    arguments = ["simulate", "--example-machine", "--config", str(path), "-o", "json", "-"]
    result = CliRunner().invoke(numapin, arguments, input=POD)
    assert expected in result.stdout + result.stderr
    assert "reads off" not in result.stderr
