"""What the guard costs: it is called for every creation, and runs on every node."""

import contextlib
import itertools
import re
import time
from pathlib import Path

from bench.agents import workloads
from bench.agents.figures import Row, checked, compared, duration, mebibytes, p50, percentile
from bench.agents.latency import BASELINE, PAUSE_MICROS, ROUNDS, Samples, numapin_and_baseline
from bench.agents.nodes import NUMAPIN, Bench, Node
from tests.support.guard import Guard

_CONTAINERS = 250


def cost(bench: Bench) -> list[Row]:
    with numapin_and_baseline(bench, _CONTAINERS) as nodes, bench.node(NUMAPIN) as guarded:
        guarded.start()
        guarded.populate(workloads.residents(_CONTAINERS))
        with contextlib.redirect_stdout(None), Guard(guarded.paths.root) as guard:  # it prints its log
            guarded.driver.wait_for_plugin()
            nodes["guarded"] = guarded
            taken = {name: Samples() for name in nodes}
            cpu_before = _cpu_seconds(guard)
            for _, name in itertools.product(range(ROUNDS), nodes):
                taken[name].take(nodes[name], "shared", bench.samples(100))
            cpu_seconds = (_cpu_seconds(guard) - cpu_before) / (ROUNDS * bench.samples(100))
            alone = _creations_without_agent(guarded, bench.samples(500))
            peak = _peak_bytes(guard)
    return [
        _added(taken, 0.5, at_most=1),
        _added(taken, 0.1),  # less disturbed by other work on the machine
        Row("The guard's CPU time for each create", duration(cpu_seconds)),
        Row("Shared create while the agent is away, p50", duration(p50(alone))),
        checked("The guard's peak resident memory", mebibytes(peak), "at most 35 MiB", peak <= 35 << 20),
    ]


def _added(taken: dict[str, Samples], fraction: float, at_most: float | None = None) -> Row:
    with_guard, without, baseline = (
        [percentile(seconds, fraction) for seconds in taken[name].seconds] for name in ("guarded", "numapin", BASELINE)
    )
    added = [[one - other] for one, other in zip(with_guard, without, strict=True)]
    what = f"What the guard adds to a shared create, p{fraction * 100:.0f}"
    return compared(what, added, BASELINE, [[each] for each in baseline], at_most=at_most)


def _creations_without_agent(node: Node, count: int) -> list[float]:
    node.kill()
    visitors = (workloads.visitor("shared", -number) for number in range(1, count + 1))
    steps = [step for each in visitors for step in workloads.lifetime_steps(each, PAUSE_MICROS)]
    results = zip(steps, node.driver.run(steps), strict=True)
    return [result["nanos"] / 1e9 for step, result in results if step["do"] == "CreateContainer"]


def _cpu_seconds(guard: Guard) -> float:
    return time.clock_gettime(~guard.process.pid << 3 | 2)  # as clock_getcpuclockid(3) builds the clock's id


def _peak_bytes(guard: Guard) -> int:
    match = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{guard.process.pid}/status").read_text())
    assert match, "the guard has ended"
    return int(match[1]) << 10
