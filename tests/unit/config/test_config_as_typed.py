"""A configuration means what was typed, or is refused with the cause."""

import random
from fnmatch import fnmatchcase

import pytest

from numapin.config import affinity
from numapin.config.affinity import read_rules
from numapin.config.file import WrittenConfig, read_config
from numapin.errors import InputError
from numapin.monitor import config_source
from tests.support.builders import Node
from tests.support.problems import reported
from tests.unit.config.test_config import read


def rule(selector="{}", more=""):
    return f"rules: [{{name: r, type: apart, selector: {selector}, {more}}}]"


def selected(config, namespace="shop", **labels):
    return [int(each.id) for each in read_rules(namespace, labels, {}, config.rules, 1)[0].configured]


@pytest.mark.parametrize("typed", ['["team-*"]', "team-*", '"shop2, team-[a,b]"'])
def test_a_rules_namespaces_may_be_patterns(typed):
    config = read(rule(more=f"namespaces: {typed}"))
    assert (selected(config, "team-a"), selected(config, "shop")) == ([0], [])


@pytest.mark.parametrize("typed", ["kube-system, 007", "kube-system 007", '["kube-system,007"]', "[kube-system, 007]"])
def test_namespaces_however_they_were_listed(typed):
    assert read(f"reservedNamespaces: {typed}").reserved_namespaces == ("kube-system", "007")


@pytest.mark.parametrize("typed", ["07", "7", "1.10", "1.5", "1e3", "true", "True", "off", "0x1F"])
def test_a_label_is_as_typed(typed):
    override = f"overrides: [{{matchLabels: {{rack: {typed}}}, config: {{mode: observe}}}}]"
    assert (read(override, {"rack": typed}).mode, read(override, {"rack": "8"}).mode) == ("observe", "enforce")
    for selector in (
        f"matchLabels: {{rack: {typed}}}",
        f"matchExpressions: [{{key: rack, operator: In, values: [{typed}]}}]",
    ):
        assert selected(read(rule(f"{{{selector}}}")), rack=typed) == [0]


@pytest.mark.parametrize("typed", ["010", "+10", "10.0", "10.00", "1e1"])
def test_a_number_is_decimal_however_it_is_spelt(typed):
    config = read(f"rebalance: {{hold: {typed}, threshold: {typed}, maxMemoryMoved: {typed}}}\nliftQuota: False")
    assert (config.rebalance.hold, config.rebalance.threshold, config.rebalance.max_memory_moved) == (10, 10, 10)
    assert not config.lift_quota


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("overrides: [{matchLabels: {a: b}, config: {reservedCPUs: 1,9}}]", 'such as "1,9" in quotes'),
        ("{isolatedNamespaces: a,b}", "a comma ends a value"),
        ("{wholeCores:require}", 'did you mean "wholeCores"?'),
        ("rules: [{name: r, type: zones, selector: {}, zones: 0,1}]", "a comma ends a value"),
        ("rebalance:\n\xa0\xa0mode: auto", r"\xa0\xa0mode: unknown key"),
        ("isolatedNamespaces: Team_A", 'isolatedNamespaces: "Team_A" cannot match'),
        ("isolatedNamespaces: team-.*", "cannot match"),
        ('isolatedNamespaces: "[dpdk]"', "cannot match"),
        ("isolation: {namespaces: a;b}", "isolation.namespaces"),
        (rule("{matchLabels: {app: db-*}}"), 'rules[0].selector: "db-*" cannot match'),
        (rule("{matchExpressions: [{key: app=db, operator: Exists}]}"), "a label's key"),
        ("overrides: [{matchLabels: {a: b c}, config: {}}]", "overrides[0].matchLabels"),
        ("overrides: [{matchLabels: {a: b}, config: {reservedNamespaces: A}}]", "overrides[0].config.reservedNam"),
        ("rebalance: {hold: true}", "hold should be a number"),
        ("rebalance: {maxMemoryMoved: 500m}", "thousandths of a byte"),
    ],
)
def test_what_cannot_mean_what_was_typed_is_refused(text, message):
    with pytest.raises(InputError) as refused:
        read(text)
    assert message in str(refused.value)


def test_what_an_earlier_release_stored_still_opens():
    config = read_config({"isolatedNamespaces": ["Team_A"], "reservedNamespaces": ["kube-system, monitoring"]})
    assert (config.isolated_namespaces, config.reserved_namespaces) == (("Team_A",), ("kube-system", "monitoring"))


@pytest.mark.parametrize("text", ["mode: [", "mode: x", "reservedCPUs: 99"])
def test_a_refused_file_is_parsed_once(text, tmp_path, monkeypatch):
    parsed, parse = [], config_source.parse_documents
    monkeypatch.setattr(config_source, "parse_documents", lambda *given: parsed.append(given) or parse(*given))
    (path := tmp_path / "config.yaml").write_text(text)
    node, source = Node(), config_source.ConfigSource(path, tmp_path, None, "node1")
    for _ in range(3):
        source.apply(node.manager)
        assert reported(source)["config"]
    assert len(parsed) == 1
    path.write_text("mode: observe # mended")
    source.apply(node.manager)
    assert "config" not in reported(source)


def test_a_rules_zones_are_parsed_once_for_all_pods(monkeypatch):
    config, parsed = read("rules: [{name: r, type: zones, selector: {}, zones: 1}]"), []
    monkeypatch.setattr(affinity, "parse_zones", lambda text: parsed.append(text) or {1: 0})
    assert [selected(config, app=str(pod)) for pod in range(3)] == [[0]] * 3
    assert parsed == ["1"]


def test_random_rules_select_as_kubernetes_selectors_do():
    rng = random.Random(1)

    def labels():
        return {key: rng.choice("xyz") for key in rng.sample("abc", rng.randrange(3))}

    def expression():
        operator = rng.choice(["In", "NotIn", "Exists", "DoesNotExist"])
        values = rng.choices("xyz", k=2) if "In" in operator else []
        return {"key": rng.choice("abc"), "operator": operator, "values": values}

    def holds(each, pod):
        key, values = each["key"], each["values"]
        listed = pod.get(key) in values
        return {"In": listed, "NotIn": not listed, "Exists": key in pod, "DoesNotExist": key not in pod}[
            each["operator"]
        ]

    def selects(written, namespace, pod):
        return (
            any(fnmatchcase(namespace, pattern) for pattern in written["namespaces"] or "*")
            and written["selector"]["matchLabels"].items() <= pod.items()
            and all(holds(each, pod) for each in written["selector"]["matchExpressions"])
        )

    rules = [
        {
            "name": "r",
            "type": "apart",
            "namespaces": rng.sample(["t-*", "t-a", "shop"], rng.randrange(3)),
            "selector": {"matchLabels": labels(), "matchExpressions": [expression() for _ in range(rng.randrange(4))]},
        }
        for _ in range(200)
    ]
    config = read_config({"rules": rules})
    for _ in range(100):
        namespace, pod = rng.choice(["t-a", "t-b", "shop"]), labels()
        assert selected(config, namespace, **pod) == [
            n for n, each in enumerate(rules) if selects(each, namespace, pod)
        ]


def test_the_schema_allows_what_helm_passes_on():
    schema = WrittenConfig.model_json_schema()
    rebalance = schema["$defs"]["Rebalance"]["properties"]
    assert {"off", False, None} <= set(rebalance["mode"]["enum"])
    assert rebalance["threshold"]["type"] == ["number", "string", "null"]
    assert {"type": "null"} in schema["properties"]["rebalance"]["anyOf"]
    assert read_config({"rebalance": {"mode": False, "threshold": "0.5"}, "dra": None}).rebalance.threshold == 0.5
