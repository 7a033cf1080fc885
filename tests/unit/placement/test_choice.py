from dataclasses import replace

import pytest

from numapin.errors import Refusal
from numapin.placement.choice import CpuRequest, choose_cpus, drop_newest, shortcomings
from numapin.topology.cpuset import format_cpulist
from numapin.topology.cpuset import parse_cpulist as cpus
from numapin.topology.example import synthetic, two_socket

TWO_SOCKET = two_socket().layout()  # nodes 0-3,8-11 and 4-7,12-15; n and n+8 are siblings
TWO_CACHES_A_NODE = synthetic(1, 2, 4, 2, cores_per_cache=2).layout()  # the same, with caches 0-1,8-9 and so on
FOUR_NODES = synthetic(2, 2, 4, 1).layout()  # 0-3 and 4-7 in one socket, 8-11 and 12-15 in the other
TWO_NODES_A_CACHE = synthetic(2, 2, 4, 1, cores_per_cache=8).layout()
FOUR_THREADS = synthetic(1, 1, 4, 4).layout()  # cores 0,4,8,12 and so on
HYBRID = replace(
    synthetic(1, 1, 8, 1),
    cores=tuple(map(cpus, ["0", "1", "2", "3", "4-5", "6-7"])),
    core_kinds=(cpus("4-7"), cpus("0-3")),
).layout()


def choose(machine, free, count, rank=None, held="", **requirements):
    request = CpuRequest(count, held=cpus(held), **requirements)
    return format_cpulist(choose_cpus(machine, cpus(free), request, rank).cpus)


def refusal(*arguments, **requirements):
    with pytest.raises(Refusal) as caught:
        choose(*arguments, **requirements)
    return str(caught.value)


class TestOneNode:
    def test_takes_a_whole_core_of_the_fullest_node(self):
        assert choose(TWO_SOCKET, "0-5,8-13", 2) == "4,12"

    def test_a_whole_core_beats_a_tighter_fit(self):
        assert choose(TWO_SOCKET, "1-2,4-7,12-15", 2) == "4,12"

    def test_one_cache_beats_a_tighter_fit(self):
        assert choose(TWO_CACHES_A_NODE, "1-2,9-10,4-7,12-15", 4) == "4-5,12-13"

    def test_an_odd_cpu_goes_to_a_used_core_even_on_a_roomier_node(self):
        assert choose(TWO_SOCKET, "1,9,4-7,12-14", 1) == "7"

    def test_a_whole_core_beats_one_cache(self):
        assert choose(TWO_CACHES_A_NODE, "0,8,2,10,4,12,5,7", 4) == "0,2,8,10"

    def test_spans_the_caches_that_have_whole_cores(self):
        machine = synthetic(1, 1, 6, 2, cores_per_cache=2).layout()
        assert choose(machine, "0-1,6,2-3,8,4-5,10-11", 6) == "0,4-6,10-11"

    def test_threads_come_from_one_core(self):
        assert choose(FOUR_THREADS, "0,1,2,6,3,7,11,15", 2) == "2,6"
        assert choose(FOUR_THREADS, "0,1,3,7,11,15", 2) == "3,7"

    def test_the_fastest_cores_go_first_and_small_ones_make_up_an_odd_count(self):
        assert choose(HYBRID, "0-7", 2) == "4-5"
        assert choose(HYBRID, "0-7", 3) == "0,4-5"

    def test_slow_cores_do_not_win_by_having_a_small_cache(self):
        groups = (cpus("0-5"), cpus("6-7"))
        machine = replace(synthetic(1, 1, 8, 1), llc=groups, core_kinds=groups).layout()
        assert choose(machine, "0-7", 2) == "0-1"

    def test_rank_beats_cleanliness_but_not_one_node(self):
        rank = {0: (0,), 1: (1,)}
        assert choose(TWO_SOCKET, "1-2,4-7,12-15", 2, rank) == "1-2"
        assert choose(TWO_SOCKET, "1-2,4-7,12-15", 4, rank) == "4-5,12-13"

    def test_nodes_without_a_rank_come_last(self):
        assert choose(TWO_SOCKET, "1-7,9-15", 2, {1: (5,)}) == "4,12"

    def test_says_why_each_other_node_lost(self):
        machine = synthetic(5, 1, 2, 2).layout()
        rank = {node: (node == 4,) for node in range(5)}
        choice = choose_cpus(machine, cpus("0,2-3,4,14,15,6-9,16-19"), CpuRequest(2), rank)
        assert choice.cpus == cpus("4,14")
        assert {node: str(reason) for node, reason in choice.passed_over.items()} == {
            0: "has 1 free, of 2 needed",
            1: "would split a core",
            3: "also fits, but is not fuller, and emptier nodes are kept for larger pods",
            4: "ranks lower by the pod's rules, devices, memory or load",
        }


class TestSeveralNodes:
    def test_stays_in_one_socket_and_empties_the_fuller_node(self):
        assert choose(FOUR_NODES, "0-2,8-11,12-13", 5) == "8-10,12-13"

    def test_takes_the_tightest_pair(self):
        assert choose(synthetic(4, 1, 4, 1).layout(), "0-3,4-6,8-11,12-13", 5) == "4-6,12-13"

    def test_whole_cores_beat_one_socket(self):
        machine = synthetic(2, 2, 2, 2).layout()
        assert choose(machine, "0,8,2-3,4,12", 4) == "0,4,8,12"

    def test_whole_cores_are_found_behind_many_tighter_pairs(self):
        machine = synthetic(6, 2, 2, 2).layout()
        assert choose(machine, "0-23,44,46", 4) == "20,22,44,46"

    def test_includes_the_best_ranked_node(self):
        assert choose(FOUR_NODES, "0-11,15", 5, {3: (0,)}) == "8-11,15"

    def test_a_large_request_fills_neighbouring_nodes_of_a_large_machine(self):
        machine = synthetic(8, 8, 8, 2, cores_per_cache=4).layout()
        chosen = choose_cpus(machine, machine.online & ~machine.cores[0], CpuRequest(128)).cpus
        assert chosen in machine.packages


class TestRequirements:
    def test_a_core_with_a_taken_sibling_is_not_whole(self):
        assert refusal(TWO_SOCKET, "1-3,9", 4, whole_cores=True) == (
            "asked for 4 exclusive CPUs as whole cores, but 4 are free (4 on node 0), "
            "2 of them in whole cores of 2 CPUs"
        )

    def test_an_odd_count_is_not_whole_cores(self):
        assert "whole cores of 2 CPUs" in refusal(TWO_SOCKET, "0-15", 3, whole_cores=True)

    def test_a_core_with_an_offline_sibling_is_whole(self):
        machine = replace(two_socket(), online=cpus("0-14")).layout()
        assert choose(machine, "0-14", 3, whole_cores=True) == "4,7,12"

    def test_a_mix_of_sizes_is_found_where_largest_first_fails(self):
        machine = replace(synthetic(1, 1, 10, 1), cores=(cpus("0-3"), cpus("4-6"), cpus("7-9"))).layout()
        assert choose(machine, "0-9", 6, whole_cores=True) == "4-9"

    def test_a_mix_of_sizes_is_found_beyond_the_fewest_caches(self):
        cores = tuple(map(cpus, ["0-4", "5-6", "7-8", "9-10"]))
        machine = replace(synthetic(1, 1, 11, 1), cores=cores, llc=cores).layout()
        assert choose(machine, "0-10", 6, whole_cores=True, single_node=True) == "5-10"

    def test_one_node(self):
        assert refusal(TWO_SOCKET, "1-6", 4, single_node=True) == (
            "asked for 4 exclusive CPUs on one NUMA node, but 6 are free (3 on node 0, 3 on node 1)"
        )

    def test_one_cache_is_met_with_split_cores_if_need_be(self):
        assert choose(TWO_CACHES_A_NODE, "0-1,8,2,10", 3, single_cache=True) == "0-1,8"
        assert "at most 3 in one cache" in refusal(TWO_CACHES_A_NODE, "0-1,8,2,10", 4, single_cache=True)

    def test_one_cache_may_span_nodes(self):
        assert choose(TWO_NODES_A_CACHE, "0-3,9-13", 5, single_cache=True) == "9-13"

    def test_nothing_free(self):
        assert refusal(TWO_SOCKET, "", 1) == "asked for 1 exclusive CPU, but none is free"

    def test_a_refusal_stays_short_on_a_large_machine(self):
        machine = synthetic(8, 8, 8, 2).layout()
        assert len(refusal(machine, "0-1023", 10**9)) < 200


class TestSpread:
    def shares(self, machine, *arguments, **requirements):
        chosen = cpus(choose(machine, *arguments, **requirements))
        return [(node.cpus & chosen).bit_count() for node in machine.nodes]

    def test_shares_differ_by_one_cpu_and_the_larger_go_where_they_fit(self):
        assert self.shares(FOUR_NODES, "0-1,4-7,8,12-15", 8, spread=3) == [2, 3, 0, 3]

    def test_required_whole_cores_may_differ_by_one_core(self):
        assert self.shares(TWO_SOCKET, "0-15", 6, spread=2) == [3, 3]
        assert sorted(self.shares(TWO_SOCKET, "0-15", 6, spread=2, whole_cores=True)) == [2, 4]

    def test_an_uneven_spread_is_refused(self):
        assert "spread evenly over 2 NUMA nodes" in refusal(TWO_SOCKET, "0-4", 4, spread=2)

    def test_grows_on_the_nodes_that_it_has(self):
        assert self.shares(FOUR_NODES, "0-15", 4, spread=2, held="4,12") == [0, 2, 0, 2]


class TestResize:
    def test_growing_first_completes_its_own_core(self):
        assert choose(TWO_SOCKET, "1,13", 2, held="5") == "5,13"

    def test_growing_stays_in_its_cache_and_node(self):
        assert choose(TWO_CACHES_A_NODE, "1,9,4,12,7,15", 4, held="6,14") == "6-7,14-15"

    def test_growing_spills_to_the_nearest_node(self):
        assert choose(FOUR_NODES, "0,11,12-15", 4, held="9-10") == "9-12"

    def test_growing_out_of_a_required_node_is_refused(self):
        assert "keeping 1,9" in refusal(TWO_SOCKET, "4-7,12-15", 4, held="1,9", single_node=True)

    @pytest.mark.parametrize(
        ("portions", "count", "kept"),
        [
            (["5,13", "1,9"], 2, ["5,13"]),
            (["5,13", "1,9"], 4, ["5,13", "1,9"]),
            (["1-2,9-10"], 2, ["1,9"]),
            (["3", "1,9,11"], 2, ["3", "11"]),
            (["4,12", "1,9,5,13"], 4, ["4,12", "5,13"]),
            (["4,12"], 0, []),
        ],
    )
    def test_shrinking_gives_back_the_newest_and_keeps_cores_whole(self, portions, count, kept):
        assert list(map(format_cpulist, drop_newest(TWO_SOCKET, list(map(cpus, portions)), count))) == kept


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        ("0", set()),
        ("0-1,8", set()),
        ("0-1", {"split_core"}),
        ("0-2,8-10", set()),
        ("0,8,2,10", {"extra_cache"}),
        ("0,4,5", {"split_core", "several_nodes", "extra_cache"}),
    ],
)
def test_shortcomings_are_what_the_size_does_not_force(chosen, expected):
    found = shortcomings(TWO_CACHES_A_NODE, cpus(chosen))
    assert {name for name, applies in found._asdict().items() if applies} == expected
