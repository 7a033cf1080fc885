"""Picking CPUs core by core. Cores may differ in size, so they are counted, never derived from a thread count."""

from collections.abc import Sequence
from itertools import islice

from numapin.topology.cpuset import lowest, mask_of, members, union
from numapin.topology.machine import Machine


def best_mix(machine: Machine, whole: int, count: int) -> tuple[int, list[int]]:
    """The most CPUs, up to `count`, that cores in `whole` add up to, and how many cores of each class that takes."""
    if len(machine.core_classes) == 1:
        size = machine.core_classes[0][0]
        cores = min(count, whole.bit_count()) // size
        return cores * size, [cores]

    stock = [(size, min(count, (cpus & whole).bit_count()) // size) for size, cpus in machine.core_classes]
    totals = [1]  # bit n of totals[i]: the last i classes can add up to n
    for size, cores in reversed(stock):
        totals.append(union(totals[-1] << size * taken for taken in range(cores + 1)))
    best = left = (totals.pop() & (2 << count) - 1).bit_length() - 1
    mix = []
    for size, cores in stock:
        later = totals.pop()
        mix.append(next(taken for taken in range(min(cores, left // size), -1, -1) if later >> left - size * taken & 1))
        left -= size * mix[-1]
    return best, mix


def take_whole_cores(machine: Machine, parts: Sequence[int], whole: int, count: int) -> int:
    """Cores of `whole` with as near `count` CPUs as they can have, emptying the parts in order."""
    taken = 0
    for (_, alike), wanted in zip(machine.core_classes, best_mix(machine, whole, count)[1], strict=True):
        for part in parts:
            first_threads = part & whole & alike & machine.first_threads
            while wanted and first_threads:
                taken |= first_threads & -first_threads
                first_threads &= first_threads - 1
                wanted -= 1
    return machine.with_siblings(taken)


def take_threads(machine: Machine, parts: Sequence[int], whole: int, count: int) -> int:
    """`count` CPUs from as few cores as possible, breaking into a whole core only when no used one has room."""
    untouched = union(parts) & whole
    scraps = []
    for part in parts:
        used = part & ~whole
        while used:
            scraps.append(machine.core_of[lowest(used)] & used)
            used &= ~scraps[-1]
    if fitting := [scrap for scrap in scraps if scrap.bit_count() >= count]:
        return first_cpus(min(fitting, key=int.bit_count), count)
    if untouched:
        first = next(part & untouched for part in parts if part & untouched)
        return first_cpus(machine.core_of[lowest(first)], count)
    scraps.sort(key=int.bit_count, reverse=True)
    return mask_of(islice((cpu for scrap in scraps for cpu in members(scrap)), count))


def first_cpus(cpus: int, count: int) -> int:
    return mask_of(islice(members(cpus), count))
