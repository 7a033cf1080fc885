"""Known answers: the project's own in cases.json, and Proxmox's, which are read from beside the checkout."""

import json
from pathlib import Path

import pytest

from numapin.scheduling import (
    ApartRule,
    Balancer,
    CompiledRules,
    Conflict,
    Move,
    Placement,
    SchedulingError,
    ScoredMove,
    TogetherRule,
    Usage,
    Workload,
    WorkloadStats,
    ZoneRule,
    ZoneStats,
    all_started,
    best_moves,
    compile_rules,
    identity,
    imbalance,
    possible_moves,
    rank_zones,
    select_zone,
    starting_as_started,
    topsis_scores,
)
from numapin.scheduling.moves import imbalance_order
from numapin.scheduling.topsis import best_first
from tests.support.shared import SHARED

AGGREGATORS = {"identity": identity, "all-started": all_started, "starting-as-started": starting_as_started}
OWN = json.loads(Path(__file__).with_name("cases.json").read_text())
REFERENCE = {
    section: listed
    for path in (SHARED / "scheduling").glob("*.json")
    for section, listed in json.loads(path.read_text()).items()
}


def cases(*sections):
    params = [
        pytest.param(case, id=f"{source}-{case.get('name', index)}")
        for source, listed in (("own", OWN), ("reference", REFERENCE))
        for section in sections
        for index, case in enumerate(listed.get(section, ()))
    ]
    if not REFERENCE:
        params.append(pytest.param(None, id="reference", marks=pytest.mark.skip("../shared/scheduling is absent")))
    return pytest.mark.parametrize("case", params)


def zones_of(case):
    return [ZoneStats(**zone) for zone in case["zones"]]


def usage_of(zones):
    usage = Usage()
    for zone in zones:
        usage.add_zone(zone)
    return usage


def rule_of(rule):
    if rule["type"] == "zone":
        return ZoneRule(rule["id"], rule["workloads"], rule["zones"], rule["strict"], enabled=rule["enabled"])
    kind = TogetherRule if rule["type"] == "together" else ApartRule
    return kind(rule["id"], rule["workloads"], enabled=rule["enabled"])


def perform(usage, step, default_stats=None):
    name, stats = step.get("workload"), WorkloadStats(**step.get("stats", default_stats or {}))
    match step["op"]:
        case "add_zone":
            usage.add_zone(ZoneStats(step["zone"]))
        case "remove_zone":
            usage.remove_zone(step["zone"])
        case "add_workload":
            usage.add_workload(name, Workload(stats, Placement(*step["zones"]), step["state"]))
        case "remove_workload":
            usage.remove_workload(name)
        case "add_usage" if name in usage.workloads:
            usage.begin_move(name, step["zone"])
        case "add_usage":
            usage.add_workload(name, Workload(stats, Placement(step["zone"])))
        case unknown:
            pytest.fail(f"unknown operation {unknown}")


def contents(usage):
    members = {zone: usage.members(zone) for zone in usage.zones}
    return members, {name: list(workload.placement.zones) for name, workload in usage.workloads.items()}


@cases("start_ranking", "start_degenerate")
def test_start_ranking(case):
    ranked = rank_zones(zones_of(case), WorkloadStats(**case["workload"]))

    assert [zone.name for zone in ranked] == case["expected_order"]
    if "computed_scores" in case:
        assert dict(ranked) == pytest.approx(case["computed_scores"], abs=1e-9)
    else:
        assert [zone.score for zone in ranked] == case["expected_scores"]


@cases("usage")
def test_usage(case):
    usage = Usage()
    for step in case["steps"]:
        if step["op"] == "check":
            assert contents(usage) == (step["members"], step["placements"])
        elif step["expect"] == "ok":
            perform(usage, step)
        else:
            before = contents(usage)
            with pytest.raises(SchedulingError) as raised:
                perform(usage, step)
            assert raised.value.kind == step["expect"]
            assert contents(usage) == before


@cases("aggregators")
def test_aggregators(case):
    usage = usage_of(zones_of(case))
    for workload in case["workloads"]:
        perform(usage, {"op": "add_workload", **workload})

    for name, expected in case["expected"].items():
        assert usage.aggregate(AGGREGATORS[name]) == [ZoneStats(**zone) for zone in expected]


@cases("start_sequences")
def test_start_sequence(case):
    usage = usage_of(zones_of(case))
    for step in case["steps"]:
        if step["op"] == "rank":
            ranked = rank_zones(usage.aggregate(AGGREGATORS[case["aggregator"]]), WorkloadStats(**case["workload"]))
            assert [zone.name for zone in ranked] == step["expected_order"]
        else:
            perform(usage, step, case["workload"])


@cases("topsis")
def test_topsis(case):
    if "expected_error" in case:
        with pytest.raises(SchedulingError) as raised:
            topsis_scores(case["matrix"], case["weights"])
        assert raised.value.kind == case["expected_error"]
    else:
        assert list(best_first(topsis_scores(case["matrix"], case["weights"]), int)) == case["expected_order"]


@cases("imbalance")
def test_imbalance(case):
    assert imbalance(zones_of(case)) == pytest.approx(case["cv"], abs=1e-15)
    assert imbalance(zones_of(case), normalised=True) == pytest.approx(case["normalised"], abs=1e-15)


@cases("migration")
@pytest.mark.parametrize("method", ["bruteforce", "topsis"])
def test_migration(case, method):
    moves = [Move(**move | {"stats": WorkloadStats(**move["stats"])}) for move in case["candidates"]]
    order = case[f"{method}_order"]

    found = best_moves(zones_of(case), moves, 10, method)

    assert [scored.move for scored in found] == [moves[index] for index in order]
    after = [case["computed_cv_after"][index] for index in order]
    assert [scored.imbalance for scored in found] == pytest.approx(after, abs=1e-15)


@cases("migration_order")
def test_migration_order(case):
    entries = [
        ScoredMove(Move(entry["workload"], entry["source"], entry["target"], WorkloadStats()), entry["imbalance"])
        for entry in case["entries"]
    ]

    assert sorted(entries, key=imbalance_order) == [entries[index] for index in case["expected_order"]]


@cases("rebalancer")
def test_rebalancer(case):
    config = case["config"]
    balancer = Balancer(config["threshold"], config["margin"], config["hold"], config["method"])
    rules = compile_rules(map(rule_of, case["rules"]), [zone["name"] for zone in case["zones"]])
    workloads, made = {}, []
    for phase in case["phases"]:
        for name, figures in phase["set"].items():
            workloads.setdefault(name, {}).update(figures)
        for _ in range(phase["rounds"]):
            usage = simulated_usage(case["zones"], workloads, config["mode"])
            if best := balancer.round(usage.aggregate(), possible_moves(usage, rules)):
                before, after = round(imbalance(usage.aggregate()), 2), round(best.imbalance, 2)
                made.append(
                    {"workload": best.move.workload, "target": best.move.target, "cv_before": before, "cv_after": after}
                )
                for name in (best.move.workload, *best.move.companions):
                    workloads[name]["zone"] = best.move.target

    assert made == case["expected_moves"]


def simulated_usage(zones, workloads, mode):
    cpu, mem = ("maxcpu", "maxmem") if mode == "static" else ("cpu", "mem")
    usage = Usage()
    for zone in zones:
        here = {
            name: WorkloadStats(figures[cpu], figures["maxcpu"], figures[mem], figures["maxmem"])
            for name, figures in workloads.items()
            if figures["zone"] == zone["name"]
        }
        total = sum(here.values(), WorkloadStats())
        usage.add_zone(ZoneStats(**zone, cpu=total.cpu, mem=total.mem))
        for name, stats in here.items():
            usage.add_workload(name, Workload(stats, Placement(zone["name"])))
    return usage


@cases("selection")
def test_selection(case):
    chosen = select_zone(
        case["workload"],
        CompiledRules(**case["compiled"]),
        {zone: case["scores"][zone] for zone in case["online"]},
        {name: Placement(*zones) for name, zones in case["placements"].items()},
        **{key: case[key] for key in ("current", "preference", "failback", "failed", "return_to")},
    )

    assert chosen == case["expected"]


@cases("cases", "closure_cases")
def test_rules(case):
    compiled = compile_rules(map(rule_of, case["rules"]), case["zones"])

    assert {rule: list(reasons) for rule, reasons in compiled.dropped.items()} == case["dropped"]
    assert {
        "zone": compiled.zone,
        "together": {name: sorted(others) for name, others in compiled.together.items()},
        "apart": {name: sorted(others) for name, others in compiled.apart.items()},
    } == case["compiled"]


@pytest.mark.skipif(not REFERENCE, reason="../shared/scheduling is absent")
def test_the_reasons_for_dropping_a_rule_are_the_reference_s():
    assert list(Conflict) == REFERENCE["reason_kinds"]
