from dataclasses import replace
from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from numapin.scheduling import (
    ApartRule,
    Balancer,
    Method,
    Move,
    Placement,
    Preference,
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
)
from numapin.scheduling.moves import ESTIMATE_ERROR, Spread
from tests.support import direct_scheduling as direct

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)

GIB = 1 << 30
ZONES = ["a", "b", "c", "d"]
WORKLOADS = [f"w{number}" for number in range(7)]

# Few distinct values, so that ties are common; tenths, so that sums round.
tenths = st.integers(0, 40).map(lambda number: number / 10)
gibibytes = st.integers(0, 8).map(lambda number: number * GIB)
workloads = st.builds(WorkloadStats, tenths, tenths, gibibytes, gibibytes)
methods = st.sampled_from(Method)
shufflers = st.randoms(use_true_random=True)


@st.composite
def zone_lists(draw):
    figures = st.tuples(tenths, st.sampled_from([3, 4, 16]), gibibytes, st.sampled_from([7 * GIB, 32 * GIB]))
    kinds = draw(st.lists(figures, min_size=1, max_size=6))
    listed = draw(st.lists(st.sampled_from(kinds), min_size=2, max_size=9))
    return [ZoneStats(f"z{index}", *kind) for index, kind in enumerate(listed)]


@st.composite
def zones_and_moves(draw):
    zones = draw(zone_lists())
    homes = draw(st.lists(st.tuples(st.sampled_from(zones), workloads), min_size=1, max_size=4))
    return zones, [
        Move(f"w{index}", home.name, target.name, stats)
        for index, (home, stats) in enumerate(homes)
        for target in zones
        if target is not home
    ]


@st.composite
def rule_lists(draw):
    members = st.lists(st.sampled_from(WORKLOADS), min_size=2, max_size=3, unique=True)
    priorities = st.dictionaries(st.sampled_from(ZONES), st.integers(0, 1), min_size=1)
    rule = st.one_of(
        st.builds(TogetherRule, st.just(""), members),
        st.builds(ApartRule, st.just(""), members),
        st.builds(ZoneRule, st.just(""), members, priorities, st.booleans()),
    )
    return [replace(each, id=f"r{index}") for index, each in enumerate(draw(st.lists(rule, max_size=5)))]


def shuffled(items, random):
    return random.sample(list(items), len(items))


@seeded
@given(zone_lists(), workloads, shufflers)
def test_the_order_of_zones_changes_no_score_by_a_single_bit(zones, workload, random):
    assert rank_zones(shuffled(zones, random), workload) == rank_zones(zones, workload)
    assert imbalance(shuffled(zones, random)) == imbalance(zones)


@seeded
@given(zones_and_moves(), methods, st.integers(1, 40), shufflers)
def test_the_order_of_moves_changes_nothing_and_a_limit_only_cuts_the_list(problem, method, limit, random):
    zones, moves = problem

    found = best_moves(shuffled(zones, random), shuffled(moves, random), limit, method)

    assert found == best_moves(zones, moves, len(moves), method)[:limit]


@seeded
@given(rule_lists(), st.booleans(), shufflers)
def test_the_order_of_rules_changes_nothing(rules, best_effort, random):
    mixed = compile_rules(shuffled(rules, random), shuffled(ZONES, random), best_effort=best_effort)

    assert mixed == compile_rules(rules, ZONES, best_effort=best_effort)


@seeded
@given(rule_lists(), st.lists(st.sampled_from(ZONES), min_size=7), st.sampled_from(Preference), shufflers)
def test_selection_keeps_the_rules_in_any_order(rules, homes, preference, random):
    compiled = compile_rules(rules, ZONES)
    placements = {name: Placement(zone) for name, zone in zip(WORKLOADS[1:], homes, strict=False)}
    scores = {zone: random.choice([0, 0.5]) for zone in ZONES}

    chosen = select_zone("w0", compiled, scores, placements, preference=preference)

    mixed = dict(shuffled(scores.items(), random)), dict(shuffled(placements.items(), random))
    assert chosen == select_zone("w0", compiled, *mixed, preference=preference)
    assert chosen is None or chosen in compiled.zone.get("w0", ZONES)
    assert all(placements[rival].zone != chosen for rival in compiled.apart.get("w0", ()))


@seeded
@given(rule_lists(), st.booleans())
def test_compiled_partners_are_symmetric_and_share_their_constraints(rules, best_effort):
    compiled = compile_rules(rules, ZONES, best_effort=best_effort)

    for one, other in combinations(WORKLOADS, 2):
        assert (one in compiled.apart.get(other, ())) == (other in compiled.apart.get(one, ()))
        if one in compiled.together.get(other, ()):
            assert compiled.together[one] | {one} == compiled.together[other] | {other}
            assert compiled.apart.get(one) == compiled.apart.get(other)
            assert compiled.zone.get(one) == compiled.zone.get(other)


@seeded
@given(zone_lists(), workloads, st.tuples(*[st.integers(1, 10)] * 4))
def test_start_scores_agree_with_the_direct_formula(zones, workload, weights):
    expected = direct.start_scores(zones, workload, weights)

    assert dict(rank_zones(zones, workload, Weights(*weights))) == pytest.approx(expected, abs=1e-9)


@seeded
@given(zones_and_moves())
def test_brute_force_agrees_with_the_direct_formula(problem):
    zones, moves = problem
    expected = dict(zip(moves, direct.imbalances_after(zones, moves), strict=True))

    found = best_moves(zones, moves, len(moves))

    assert dict(found) == pytest.approx(expected, abs=1e-14)
    assert [scored.imbalance for scored in found] == pytest.approx(sorted(expected.values()), abs=1e-14)


@seeded
@given(zones_and_moves())
def test_topsis_moves_agree_with_the_direct_formula(problem):
    zones, moves = problem
    expected = dict(zip(moves, direct.move_scores(zones, moves), strict=True))

    scores = [expected[scored.move] for scored in best_moves(zones, moves, len(moves), Method.TOPSIS)]

    assert scores == pytest.approx(sorted(expected.values(), reverse=True), abs=1e-8)


@seeded
@given(st.floats(1e-12, 10), st.integers(0, 500), st.floats(0, 1e6), st.floats(0, 1e-7))
def test_the_estimate_keeps_its_bound_at_perfect_balance(level, others, outlier, error):
    spread = Spread([outlier, 0.0, *[level] * others])
    shift = (outlier, level * (1 + error), 0.0, level)

    assert spread.estimate(shift) == pytest.approx(spread.exact(shift), abs=ESTIMATE_ERROR)


@seeded
@given(
    st.lists(st.tuples(st.sampled_from(ZONES[:2]), workloads), min_size=7, max_size=7),
    rule_lists(),
    methods,
    st.sampled_from([0, 0.1]),
)
def test_under_steady_load_the_moves_come_to_an_end(start, rules, method, margin):
    compiled = compile_rules(rules, ZONES)
    balancer = Balancer(threshold=0, margin=margin, hold=1, method=method)
    homes = {name: zone for name, (zone, _) in zip(WORKLOADS, start, strict=True)}
    stats = {name: figures for name, (_, figures) in zip(WORKLOADS, start, strict=True)}
    seen = []
    while homes not in seen:
        seen.append(dict(homes))
        usage = Usage()
        for cores, zone in enumerate(ZONES, start=4):
            total = sum((stats[name] for name in WORKLOADS if homes[name] == zone), WorkloadStats())
            usage.add_zone(ZoneStats(zone, total.cpu, cores, total.mem, 32 * GIB))
        for name in WORKLOADS:
            usage.add_workload(name, Workload(stats[name], Placement(homes[name])))
        best = balancer.round(usage.aggregate(), possible_moves(usage, compiled))
        if best is None:
            return
        homes.update(dict.fromkeys((best.move.workload, *best.move.companions), best.move.target))
    pytest.fail(f"the moves went round in a circle: {seen}")
