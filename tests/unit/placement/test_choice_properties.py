"""The choice against a search of every subset, on small irregular machines."""

from itertools import combinations
from random import Random

import pytest

from numapin.errors import Refusal
from numapin.placement.choice import CpuRequest, choose_cpus, drop_newest, shortcomings
from numapin.topology.cpuset import mask_of, members, union
from tests.support.machines import random_machine

SEEDS = range(4)
CASES_PER_SEED = 600


def touched(groups, cpus):
    return [group for group in groups if group & cpus]


def node_count(machine, cpus):
    return len(touched((node.cpus for node in machine.nodes), cpus))


def is_whole(machine, cpus):
    return union(touched(machine.cores, cpus)) == cpus


def is_even(machine, cpus, request):
    shares = [(node.cpus & cpus).bit_count() for node in machine.nodes if node.cpus & cpus]
    steps = {1, *(core.bit_count() for core in machine.cores if request.whole_cores)}
    return len(shares) == request.spread and any(
        max(shares) - min(shares) <= step and all(share % step == 0 for share in shares) for step in steps
    )


def meets(machine, cpus, request):
    return (
        (not request.whole_cores or is_whole(machine, cpus))
        and (not request.single_node or node_count(machine, cpus) == 1)
        and (not request.single_cache or len(touched(machine.caches, cpus)) == 1)
        and (not request.spread or is_even(machine, cpus, request))
    )


def solutions(machine, free, request):
    additions = combinations(members(free), request.count - request.held.bit_count())
    return [cpus for added in additions if meets(machine, cpus := request.held | mask_of(added), request)]


def random_cases(seed):
    random = Random(seed)
    for _ in range(CASES_PER_SEED):
        machine = random_machine(random, 12)
        free = mask_of(cpu for cpu in members(machine.online) if random.random() < 0.85)
        held = 0
        if random.random() < 0.3:
            held = union(random.choices(machine.cores, k=random.randint(1, 2))) & random.choice([-1, free])
        free &= ~held
        spread = random.choice([0, 0, 0, 0, 1, 2, 2, 3])
        most = free.bit_count() // 2 if spread else free.bit_count()  # or nearly every spread would be refused
        request = CpuRequest(
            count=max(1, spread, held.bit_count() + random.randint(0, most)),
            whole_cores=random.random() < 0.4,
            single_node=random.random() < 0.15,
            single_cache=random.random() < 0.2,
            spread=spread,
            held=held,
        )
        rank = {node.id: (random.randint(0, 1),) for node in machine.nodes} if random.random() < 0.3 else None
        try:
            chosen = choose_cpus(machine, free, request, rank)
        except Refusal:
            chosen = None
        yield machine, request, rank, chosen, solutions(machine, free, request)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_request_is_met_whenever_it_can_be(seed):
    for machine, request, _, chosen, possible in random_cases(seed):
        assert chosen.cpus in possible if chosen else not possible, (machine, request)
        if chosen:
            assert chosen.passed_over.keys() == {node.id for node in machine.nodes if not node.cpus & chosen.cpus}


@pytest.mark.parametrize("seed", SEEDS)
def test_no_other_choice_has_fewer_nodes(seed):
    for machine, request, _, chosen, possible in random_cases(seed):
        if chosen:
            fewest = min(node_count(machine, cpus) for cpus in possible)
            # Required whole cores of mixed sizes make the fewest of several nodes a knapsack problem.
            if fewest == 1 or not request.whole_cores or len({core.bit_count() for core in machine.cores}) == 1:
                assert node_count(machine, chosen.cpus) == fewest, (machine, request)


@pytest.mark.parametrize("seed", SEEDS)
def test_whole_cores_in_one_cache_of_one_node_are_never_overlooked(seed):
    def is_ideal(machine, cpus):
        return is_whole(machine, cpus) and node_count(machine, cpus) == len(touched(machine.caches, cpus)) == 1

    for machine, request, rank, chosen, possible in random_cases(seed):
        if not rank and any(is_ideal(machine, cpus) for cpus in possible):
            assert is_ideal(machine, chosen.cpus), (machine, request)
            assert not any(shortcomings(machine, chosen.cpus))


def test_shrinking_keeps_the_oldest_cpus():
    random = Random(0)
    for _ in range(CASES_PER_SEED):
        machine = random_machine(random, 12)
        portions = [0, 0, 0]
        for cpu in members(machine.online):
            portions[random.randrange(3)] |= 1 << cpu
        portions = list(filter(None, portions))
        count = random.randint(1, machine.online.bit_count())
        *older, newest = drop_newest(machine, portions, count)
        assert older == portions[: len(older)]
        assert newest
        assert not newest & ~portions[len(older)]
        assert (union(older) | newest).bit_count() == count
