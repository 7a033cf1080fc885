"""Times the scheduling library against the direct formulas. Run `python -m bench.scheduling` from the checkout."""

import random
import statistics
import sys
import time

from numapin.scheduling import Move, WorkloadStats, ZoneStats, best_moves, rank_zones
from tests.support import direct_scheduling as direct

GIB = 1 << 30
MOST_GROWTH = 25
LEAST_SPEEDUP = 20


def random_zones(count, generator):
    return [
        ZoneStats(f"zone-{index}", generator.uniform(4, 60), 64, generator.randrange(8, 240) * GIB, 256 * GIB)
        for index in range(count)
    ]


def random_moves(zones, count, generator):
    moves = []
    for index in range(count):
        source, target = generator.sample(zones, 2)
        stats = WorkloadStats(cpu=generator.uniform(0, 4), mem=generator.randrange(8 * GIB))
        moves.append(Move(f"workload-{index}", source.name, target.name, stats))
    return moves


def timed(repeats, function, *arguments):
    """The result, and the least CPU time of the repeats."""
    seconds = []
    for _ in range(repeats):
        start = time.process_time()
        result = function(*arguments)
        seconds.append(time.process_time() - start)
    return result, min(seconds)


def ranking_scales(generator):
    workload = WorkloadStats(maxcpu=4, maxmem=16 * GIB)
    few, many = random_zones(250, generator), random_zones(5000, generator)
    growth = {}
    for name, function, turns in (("library", rank_zones, 100), ("direct", direct.start_scores, 2)):
        # In turns, so that a slow spell of the machine hits both sizes.
        times = [[timed(1, function, zones, workload)[1] for zones in (few, many)] for _ in range(turns)]
        small, large = map(statistics.median, zip(*times, strict=True))
        growth[name] = large / small
        print(
            f"rank, {name}: 250 zones {small * 1e3:.2f} ms, 5,000 zones {large * 1e3:.1f} ms, {large / small:.1f} times"
        )
    return growth["library"] < MOST_GROWTH


def moves_are_fast(method, generator):
    zones = random_zones(500, generator)
    moves = random_moves(zones, 100_000, generator)
    found, fast = timed(5, best_moves, zones, moves, 1, method)
    expected, slow = timed(1, direct.best_move, zones, moves, method)
    same = found[0].move == expected
    print(
        f"best of 100,000 moves among 500 zones, {method}: library {fast:.3f} s, direct {slow:.2f} s, "
        f"{slow / fast:.0f} times faster, {'the same' if same else 'ANOTHER'} move"
    )
    return same and slow / fast >= LEAST_SPEEDUP


def main():
    generator = random.Random(1)
    met = [ranking_scales(generator), moves_are_fast("bruteforce", generator), moves_are_fast("topsis", generator)]
    print(
        f"targets (under {MOST_GROWTH} times as long, at least {LEAST_SPEEDUP} times faster):",
        "met" if all(met) else "MISSED",
    )
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
