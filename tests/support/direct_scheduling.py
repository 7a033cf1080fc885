"""The scheduling formulas as they are defined, visiting every zone for every alternative.

The library's fast forms are checked against these, and bench/scheduling.py times both.
"""

from math import fsum, sqrt, trunc

WEIGHTS = (1, 2, 5, 10)


def topsis(rows, weights):
    """Every column is minimised."""
    if not rows:
        return []
    lengths = [sqrt(fsum(value**2 for value in column)) for column in zip(*rows, strict=True)]
    factors = [weight / sum(weights) / length for weight, length in zip(weights, lengths, strict=True)]
    weighted = [[value * factor for value, factor in zip(row, factors, strict=True)] for row in rows]
    best = [min(column) for column in zip(*weighted, strict=True)]
    worst = [max(column) for column in zip(*weighted, strict=True)]
    distances = [(_distance(row, best), _distance(row, worst)) for row in weighted]
    return [to_worst / (to_best + to_worst) if to_worst else 0.0 for to_best, to_worst in distances]


def start_scores(zones, workload, weights=WEIGHTS):
    cpu, memory = _loads(zones)
    rows = []
    for index, zone in enumerate(zones):
        cpu_after, memory_after = list(cpu), list(memory)
        cpu_after[index] = (zone.cpu + (workload.maxcpu or zone.maxcpu)) / zone.maxcpu
        memory_after[index] = (zone.mem + workload.maxmem) / zone.maxmem
        rows.append(_criteria(cpu_after) + _criteria(memory_after))
    return {zone.name: score for zone, score in zip(zones, topsis(rows, weights), strict=True)}


def imbalances_after(zones, moves):
    loads = [zone.load for zone in zones]
    results = []
    for changes in _changes(zones, moves):
        after = list(loads)
        for index, cpu, memory in changes:
            after[index] = (cpu + memory) / 2
        results.append(variation(after))
    return results


def move_scores(zones, moves, weights=WEIGHTS):
    cpu, memory = _loads(zones)
    rows = []
    for changes in _changes(zones, moves):
        cpu_after, memory_after = list(cpu), list(memory)
        for index, cpu_load, memory_load in changes:
            cpu_after[index], memory_after[index] = cpu_load, memory_load
        rows.append(_criteria(cpu_after) + _criteria(memory_after))
    return topsis(rows, weights)


def best_move(zones, moves, method):
    if method == "topsis":
        costs = [-score for score in move_scores(zones, moves)]
    else:
        costs = [trunc(after * 1e15) for after in imbalances_after(zones, moves)]
    return min(zip(costs, moves, strict=True), key=lambda pair: (pair[0], pair[1].workload, pair[1].target))[1]


def variation(loads):
    mean = fsum(loads) / len(loads)
    return sqrt(fsum([(load - mean) * (load - mean) for load in loads]) / len(loads)) / mean if mean else 0.0


def _changes(zones, moves):
    """For each move: the index, CPU load and memory load of its source and of its target."""
    by_name = {zone.name: (index, zone) for index, zone in enumerate(zones)}
    for move in moves:
        yield [
            (
                index,
                max(0, zone.cpu + sign * move.stats.cpu) / zone.maxcpu,
                max(0, zone.mem + sign * move.stats.mem) / zone.maxmem,
            )
            for sign, (index, zone) in ((-1, by_name[move.source]), (1, by_name[move.target]))
        ]


def _loads(zones):
    return [zone.cpu / zone.maxcpu for zone in zones], [zone.mem / zone.maxmem for zone in zones]


def _criteria(loads):
    return [1 + sqrt(fsum([load * load for load in loads]) / len(loads)), 1 + max(loads)]


def _distance(one, other):
    return sqrt(fsum((a - b) ** 2 for a, b in zip(one, other, strict=True)))
