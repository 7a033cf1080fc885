"""What the agent takes from its node."""

import time
from collections.abc import Iterator

from bench.agents import workloads
from bench.agents.figures import Row, checked, mebibytes
from bench.agents.nodes import NUMAPIN, Bench, Node
from tests.support import nri_driver

_BATCH = 500
_FLAT = 1 << 20


def idle(bench: Bench) -> Iterator[Row]:
    with bench.node(NUMAPIN) as node:
        residents = workloads.residents(250)
        node.start()
        node.populate(residents)
        _apply_to_cgroups(node, residents)
        time.sleep(3)
        seconds = 10 * bench.samples(6)  # whole passes of the rebalancer
        before = node.cpu_seconds()
        time.sleep(seconds)
        share = (node.cpu_seconds() - before) / seconds
    yield checked(
        f"Idle for {seconds} s, with the rebalancer advising", f"{share:.2%} of a CPU", "under 0.5%", share < 0.005
    )


def memory(bench: Bench) -> Iterator[Row]:
    batches = bench.samples(100_000 // _BATCH)
    with bench.node(NUMAPIN) as node:
        node.start()
        node.populate(workloads.residents(250))
        resident = []
        for batch in range(batches):
            numbers = range(batch * _BATCH, (batch + 1) * _BATCH)
            node.driver.run([step for number in numbers for step in _lifetime(number)])
            resident.append(node.resident_bytes("RssAnon"))  # pages of files can be reclaimed, and so hide a leak
        peak = node.resident_bytes("VmHWM")
    what = f"over {batches * _BATCH:,} container lifetimes"
    yield checked(f"Peak resident memory {what}", mebibytes(peak), "at most 100 MiB", peak <= 100 << 20)
    early, middle, last = resident[batches // 10], resident[batches // 2], resident[-1]
    figure = f"{mebibytes(early)} after a tenth, {mebibytes(middle)} after half, {mebibytes(last)} at the end"
    yield checked(f"Anonymous memory {what}", figure, "flat (within 1 MiB)", last - early <= _FLAT)


def _lifetime(number: int) -> list[workloads.Json]:
    visitor = workloads.visitor("shared" if number % 20 else "exclusive", number)
    return [*visitor.start_steps(), *nri_driver.end_steps(visitor.pod, visitor.containers[0])]


def _apply_to_cgroups(node: Node, residents: list[workloads.Workload]) -> None:
    """So that the check for drift has something to read."""
    cgroups, applied = node.cgroups, node.driver.inspect()["containers"]
    for resident in residents:
        cgroups.set_quota(resident.pod["linux"]["cgroup_parent"], -1)
        for container in resident.containers:
            path, settings = container["linux"]["cgroups_path"], applied[container["id"]]
            cgroups.set_cpuset(path, settings["cpus"], settings["mems"])
            cgroups.set_quota(path, settings["quota"] or -1)
