import doctest
import math

import pytest

import numapin.scheduling
from numapin.scheduling import (
    ApartRule,
    Balancer,
    CompiledRules,
    Conflict,
    Move,
    Placement,
    RuleCache,
    SchedulingError,
    State,
    TogetherRule,
    Usage,
    Weights,
    Workload,
    WorkloadStats,
    ZoneRule,
    ZoneStats,
    best_moves,
    compile_rules,
    imbalance,
    possible_moves,
    rank_zones,
    select_zone,
    topsis_scores,
)
from tests.support.shared import CHECKOUT

BUSY, IDLE, NO_CPUS = ZoneStats("busy", 4, 4, 0, 8), ZoneStats("idle", 0, 4, 0, 8), ZoneStats("cxl", 0, 0, 0, 8)
JOB = WorkloadStats(cpu=2, maxcpu=2)
MANUAL = CHECKOUT / "docs/development/library.md"


def usage_with(**placements):
    usage = Usage()
    for name in "abc":
        usage.add_zone(ZoneStats(name, maxcpu=4, maxmem=8))
    for name, zones in placements.items():
        usage.add_workload(name, Workload(JOB, Placement(*zones)))
    return usage


@pytest.mark.parametrize("figure", [math.nan, math.inf, -1, 1e31, 10**400, "2", None, True])
def test_a_bad_figure_is_named(figure):
    with pytest.raises(SchedulingError, match="maxmem must be a number from 0"):
        ZoneStats("a", maxmem=figure)
    with pytest.raises(SchedulingError, match="cpu must be a number from 0"):
        WorkloadStats(cpu=figure)
    with pytest.raises(SchedulingError, match="highest_cpu must be a number from 0"):
        Weights(highest_cpu=figure)


@pytest.mark.parametrize(
    ("kind", "attempt"),
    [
        ("zero-weights", lambda: Weights(0, 0, 0, 0)),
        ("duplicate-zone", lambda: rank_zones([BUSY, BUSY], JOB)),
        ("bad-name", lambda: ZoneStats(0)),
        ("bad-name", lambda: compile_rules([], "ab")),
        ("unknown-zone", lambda: best_moves([BUSY], [Move("w", "busy", "gone", JOB)])),
        ("same-zone", lambda: best_moves([BUSY], [Move("w", "busy", "busy", JOB)])),
        ("no-capacity", lambda: best_moves([BUSY, NO_CPUS], [Move("w", "busy", "cxl", JOB)], method="topsis")),
        ("bad-figure", lambda: best_moves([BUSY], [], limit=-1)),
        ("bad-figure", lambda: Balancer(threshold=math.nan)),
        ("bad-figure", lambda: topsis_scores([[1], [math.nan]], [1])),
        ("bad-figure", lambda: topsis_scores([[1, 2], [1]], [1, 1])),
        ("bad-figure", lambda: select_zone("w", CompiledRules(), {"a": math.nan}, {})),
        ("bad-choice", lambda: best_moves([BUSY], [], method="brute")),
        ("bad-choice", lambda: Workload(JOB, Placement("a"), "running")),
        ("bad-rule", lambda: ApartRule("r", "w1")),
        ("bad-rule", lambda: ZoneRule("r", ["w"], {})),
        ("bad-rule", lambda: ZoneRule("r", ["w"], ["a"])),
        ("bad-rule", lambda: ZoneRule("r", ["w"], {"a": -1})),
        ("bad-rule", lambda: compile_rules([ApartRule("r", ["a", "b"]), TogetherRule("r", ["c", "d"])], ["a"])),
        ("bad-rule", lambda: RuleCache().compile([{"type": "apart"}], ["a"])),
        ("unknown-workload", lambda: usage_with().begin_move("w", "a")),
        ("not-moving", lambda: usage_with(w="a").finish_move("w")),
    ],
)
def test_unusable_input_raises_its_kind(kind, attempt):
    with pytest.raises(SchedulingError) as raised:
        attempt()

    assert raised.value.kind == kind


def test_a_zone_without_capacity_comes_last_and_changes_no_figure():
    assert rank_zones([NO_CPUS, BUSY, IDLE], JOB) == [("idle", 1), ("busy", 0), ("cxl", 0)]
    assert imbalance([NO_CPUS, BUSY, IDLE]) == 1


def test_extreme_figures_give_finite_scores():
    zones = [ZoneStats("a", 1e30, 1e-9, 1e30, 1e-9), ZoneStats("b", 5e-324, 1e30, 0, 1e30)]
    huge = WorkloadStats(1e30, 1e30, 1e30, 1e30)

    assert rank_zones(zones, huge) == [("b", 1), ("a", 0)]
    assert best_moves(zones, [Move("w", "a", "b", huge)])[0].imbalance == 1


def test_rounding_noise_is_not_stretched_into_a_preference():
    zones = [ZoneStats("a", 0.1 + 0.2, 1, 0, 1), ZoneStats("b", 0.3, 1, 0, 1)]

    assert rank_zones(zones, WorkloadStats(maxcpu=0.6)) == [("a", 0), ("b", 0)]


def test_weights_decide_between_cpu_and_memory():
    zones = [ZoneStats("free-cpu", 0, 4, 6, 8), ZoneStats("free-memory", 3, 4, 0, 8)]
    workload = WorkloadStats(maxcpu=1, maxmem=2)

    assert rank_zones(zones, workload)[0].name == "free-memory"
    assert rank_zones(zones, workload, Weights(5, 10, 1, 2))[0].name == "free-cpu"


def test_a_finished_move_leaves_the_source():
    usage = usage_with(w="a")

    usage.begin_move("w", "b")
    usage.finish_move("w")

    assert (usage.members("a"), usage.members("b")) == ([], ["w"])


def test_partners_move_as_one_bundle_and_avoid_both_zones_of_a_moving_rival():
    rules = compile_rules([TogetherRule("t", ["w1", "w2"]), ApartRule("x", ["w2", "w3"])], ["a", "b", "c"])

    assert list(possible_moves(usage_with(w1="a", w2="a", w3="b"), rules, fixed={"w3"})) == [
        Move("w1", "a", "c", JOB + JOB, ("w2",))
    ]
    assert list(possible_moves(usage_with(w1="a", w2="a", w3="bc"), rules)) == []


@pytest.mark.parametrize(("partner", "fixed"), [("b", ()), ("ab", ()), ("a", ["w2"])])
def test_a_bundle_stays_while_a_partner_is_elsewhere_moving_or_fixed(partner, fixed):
    rules = compile_rules([TogetherRule("t", ["w1", "w2"])], ["a", "b", "c"])

    assert list(possible_moves(usage_with(w1="a", w2=partner), rules, fixed)) == []


def test_a_stopped_partner_is_not_part_of_the_bundle():
    usage = usage_with(w2="a")
    usage.add_workload("w1", Workload(JOB, Placement("b"), State.STOPPED))
    rules = compile_rules([TogetherRule("t", ["w1", "w2"])], usage.zones)

    assert list(possible_moves(usage, rules)) == [Move("w2", "a", "b", JOB), Move("w2", "a", "c", JOB)]


def test_a_calm_round_starts_the_hold_afresh():
    balancer, moves = Balancer(hold=2), [Move("w", "busy", "idle", JOB)]
    rounds = [[BUSY, IDLE], [IDLE], [BUSY, IDLE], [BUSY, IDLE], [BUSY, IDLE]]

    assert [balancer.round(zones, moves) is not None for zones in rounds] == [False, False, False, True, False]


def test_rules_are_compiled_again_only_when_their_digest_changes():
    cache = RuleCache()
    first = cache.compile([ApartRule("r", ["w1", "w2"]), ZoneRule("z", ["w3"], {"a": 0})], ["a", "b"])

    assert cache.compile([ZoneRule("z", ["w3"], {"a": 0}), ApartRule("r", ["w2", "w1"])], ["b", "a"]) is first
    strict = [ApartRule("r", ["w1", "w2"]), ZoneRule("z", ["w3"], {"a": 0}, strict=True)]
    assert cache.compile(strict, ["a", "b"]).zone == {"w3": {"a": 0}}
    assert cache.compile(strict, ["a"]).dropped == {"r": (Conflict.MORE_WORKLOADS_THAN_ZONES,)}


def test_best_effort_keeps_a_crowded_rule_and_drops_a_contradiction():
    rules = [ApartRule("crowd", ["w1", "w2", "w3"]), ApartRule("x", ["w4", "w5"]), TogetherRule("t", ["w4", "w5"])]

    compiled = compile_rules(rules, ["a", "b"], best_effort=True)

    assert compiled.apart["w1"] == {"w2", "w3"}
    assert list(compiled.dropped) == ["t", "x"]


def test_the_manual_s_examples_run():
    results = doctest.testfile(str(MANUAL), module_relative=False)

    assert results.attempted
    assert not results.failed


def test_the_manual_has_every_public_name():
    assert [name for name in numapin.scheduling.__all__ if f"`{name}" not in MANUAL.read_text()] == []
