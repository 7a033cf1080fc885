import json

import pytest
from click.testing import CliRunner

from numapin.cli.main import numapin
from tests.support.cluster_objects import pod
from tests.support.shared import CHECKOUT

RANKINGS = json.loads((CHECKOUT / "tests/unit/scheduling/cases.json").read_text())["start_ranking"]
ZONE = {"name": "a", "cpu": 1.5, "maxcpu": 4, "mem": 1 << 30, "maxmem": 8 << 30}


def rank(content, *arguments):
    data = content if isinstance(content, str | bytes) else json.dumps(content)
    return CliRunner().invoke(numapin, ["rank", *(arguments or ("--usage", "-", "-o", "json"))], input=data)


@pytest.mark.parametrize("case", RANKINGS, ids=lambda case: case["name"])
def test_a_usage_file_is_ranked_offline(case):
    assert json.loads(rank(case).stdout) == [
        {"name": name, "score": pytest.approx(case["computed_scores"][name], abs=1e-9)}
        for name in case["expected_order"]
    ]


def test_quantities_in_a_file_from_windows_read_like_numbers():
    zones = [ZONE, ZONE | {"name": "0", "cpu": 3}, ZONE | {"name": "c", "mem": 0}]
    typed = """
        workload: {maxcpu: 500m, maxmem: 1Gi}
        zones:
        - {name: a, cpu: 1500m, maxcpu: "4", mem: 1Gi, maxmem: 8Gi}
        - {name: 0, cpu: 3, maxcpu: 4.0, mem: 1024Mi, maxmem: 8Gi}
        - {name: c, cpu: 1.5, maxcpu: 4, maxmem: 8Gi}
    """

    plain = rank({"zones": zones, "workload": {"maxcpu": 0.5, "maxmem": 1 << 30}})

    assert len(json.loads(plain.stdout)) == 3
    assert rank(typed.rstrip().replace("\n", "\r\n").encode("utf-16")).stdout == plain.stdout


def test_a_zone_without_capacity_comes_last_with_a_warning_and_names_stay_text():
    result = rank({"zones": [ZONE | {"name": "[red]\x1b", "maxcpu": 0}, ZONE], "workload": {}}, "--usage", "-")

    assert result.stdout.split() == ["ZONE", "SCORE", "a", "0.000", "[red]\\x1b", "0.000"]
    assert "so it comes last" in result.stderr


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"zones": [ZONE]}, "workload: this key is required"),
        ({"zones": [ZONE | {"cpu": -1}], "workload": {}}, "zones[0].cpu: it must be a number from 0"),
        ({"zones": [ZONE | {"cpu": float("nan")}], "workload": {}}, "nan"),
        ({"zones": [ZONE], "workload": {"maxCpu": 1}}, 'did you mean "maxcpu"?'),
        ({"zones": [ZONE], "workload": {"maxmem": "1GB"}}, "unknown unit"),
        ({"zones": [ZONE, ZONE], "workload": {}}, '2 are named "a"'),
        ({"zones": [{"name": "a", "maxcpu": 4}], "workload": {}}, "zones[0].maxmem: this key is required"),
        ({"zones": [ZONE | {"mem": None}], "workload": {}}, "zones[0].mem: it is empty"),
        ([], "it should be a mapping"),
        ("", "has 0 documents"),
    ],
)
def test_a_bad_usage_file_is_explained(content, message):
    result = rank(content)

    assert result.exit_code == 2
    assert message in result.stderr.replace("NaN", "nan")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"zones": [], "workload": {}}, "pass it with --usage"),
        ({"kind": "Service", "metadata": {"name": "web"}}, 'only the kinds "Service"'),
        ([pod("a", 1), pod("b", 2)], "rank one at a time"),
        (pod("a", "two"), "is not a quantity"),
    ],
)
def test_a_bad_manifest_is_explained_before_a_cluster_is_asked(content, message, tmp_path):
    result = rank(content, "-", f"--kubeconfig={tmp_path / 'none'}")

    assert result.exit_code == 2
    assert message in result.stderr
