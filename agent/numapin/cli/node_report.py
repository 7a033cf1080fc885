"""A node's status as text: the map of its CPUs, then who is on them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from rich.text import Text

from numapin.cli.cpu_map import CpuMap, Mark, owner_marks
from numapin.cli.output import Part, table
from numapin.control.views import ClaimView, ContainerView, InstanceView, NamedPoolView, Reasoning, Settings, Status
from numapin.model.workloads import NO_QUOTA
from numapin.text import counted, printable
from numapin.topology.cpuset import format_cpulist, lowest, union

MODE_WORDS = {"enforce": "enforcing", "observe": "observing", "released": "released"}


def describe_node(status: Status) -> Iterator[Part]:
    summary = status.summary
    state = Text(MODE_WORDS[summary.mode], "green" if summary.mode == "enforce" else "yellow")
    facts = [Text(printable(summary.node), "bold"), state if summary.ready else Text("not ready", "red")]
    versions = (Text(printable(text), "dim") for text in (f"numapin {summary.version}", status.runtime) if text)
    if summary.mode == "enforce" and summary.isolation == "partitions":
        facts.append(Text("cpuset partitions", "green"))
    yield Text("   ").join([*facts, *versions])
    for problem in summary.problems:
        yield Text.assemble(("problem: ", "red"), printable(problem))
    for finding in summary.findings:
        if finding.severity == "info":
            yield Text.assemble(("note: ", "blue"), printable(str(finding)))
    for pool in status.named_pools:
        if pool.shortfall:
            yield Text.assemble(("problem: ", "red"), printable(pool.shortfall))
    if summary.mode == "observe":
        yield "Nothing is pinned or offered. This is what enforcing would do."
    marks = marks_of(summary.claims, status.containers, status.named_pools)
    yield ""
    yield from CpuMap(status.topology.layout(), summary.pools, marks).lines(status.zones)
    if rows := [*_exclusive_rows(status, marks), *_pooled_rows(status.containers)]:
        yield from ("", table(("", "POOL", "CPUS", "MEMS", "OWNER"), rows))
    yield from _describe_pending(status)
    if status.advice:
        yield from ("", Text("The rebalancer advises", "bold"))
    for move in status.advice:
        effect = f"imbalance {move.before:.2f} -> {move.after:.2f}"
        yield printable(f"moving {move.workload} from {move.source} to {move.target}: {effect}")


def marks_of(
    claims: Iterable[ClaimView], containers: Iterable[ContainerView], pools: Iterable[NamedPoolView]
) -> dict[int, Mark]:
    """By each owner's CPUs, from left to right."""
    granted = [*(claim.cpus for claim in claims), *(container.own_cpus for container in containers)]
    granted += (instance.cpus for pool in pools for instance in pool.instances)
    in_order = sorted(set(filter(None, granted)), key=lowest)
    return dict(zip(in_order, owner_marks(len(in_order)), strict=True))


def cpulist(mask: int) -> str:
    return format_cpulist(mask) or "-"


def describe_change(before: Settings | None, after: Settings) -> str:
    """The settings that differ. One that `after` leaves alone does not."""
    before = before or Settings(0, 0, 0)
    changes = [
        f"{name} {format_cpulist(old) or 'any'} -> {format_cpulist(new)}"
        for name, old, new in (("CPUs", before.cpus, after.cpus), ("memory nodes", before.mems, after.mems))
        if new and new != old
    ]
    if after.quota and after.quota != before.quota:
        changes.append("quota lifted" if after.quota == NO_QUOTA else "quota restored")
    return ", ".join(changes)


def _exclusive_rows(status: Status, marks: dict[int, Mark]) -> Iterator[list[str | Text]]:
    rows = {claim.cpus: _claim_cells(claim, status.containers) for claim in status.summary.claims}
    for container in status.containers:
        name = with_unmet(container.name + ("" if container.running else " (stopped)"), container.reasoning)
        rows[container.own_cpus] = [container.pool, cpulist(container.own_cpus), cpulist(container.intended.mems), name]
    for pool in status.named_pools:
        rows |= {each.cpus: _instance_cells(pool, each, status.containers) for each in pool.instances}
    return ([mark.text(), *rows[cpus]] for cpus, mark in marks.items())


def _instance_cells(
    pool: NamedPoolView, instance: InstanceView, containers: Iterable[ContainerView]
) -> list[str | Text]:
    members = [each for each in containers if each.own_cpus == instance.cpus]
    names = [each.name + ("" if each.running else " (stopped)") for each in members]
    unmet = dict.fromkeys((*instance.reasoning.unmet, *(note for each in members for note in each.reasoning.unmet)))
    owner = with_unmet(_first_of(names or ["spare"]), replace(instance.reasoning, unmet=tuple(unmet)))
    name = printable(pool.name) + ("" if pool.configured else " (removed)")
    return [name, cpulist(instance.cpus), cpulist(union(each.intended.mems for each in members)), owner]


def pool_name(container: ContainerView) -> str:
    """The named pool whose CPUs it runs on, or else its built-in pool, with the named pool that it is in."""
    if container.instance or not container.named_pool:
        return printable(container.named_pool or container.pool)
    return printable(f"{container.pool} ({container.named_pool})")


def _claim_cells(claim: ClaimView, containers: Iterable[ContainerView]) -> list[str | Text]:
    users = [each for each in containers if each.namespace == claim.namespace and claim.name in each.claims]
    used_by = _first_of([f"{user.pod}/{user.container}" for user in users] or ["no container"])
    owner = with_unmet(f"{claim.namespace}/{claim.name} for {used_by}", claim.reasoning)
    return ["claim", cpulist(claim.cpus), cpulist(union(user.intended.mems for user in users)), owner]


def with_unmet(name: str, reasoning: Reasoning) -> Text:
    return Text.assemble(printable(name), *((f"\n! {printable(unmet)}", "yellow") for unmet in reasoning.unmet))


def _pooled_rows(containers: Iterable[ContainerView]) -> Iterator[list[str | Text]]:
    """A node has hundreds of containers but few distinct cpusets."""
    groups = defaultdict(list)
    for container in containers:
        if not container.own_cpus and not container.claims:
            groups[pool_name(container), container.intended.cpus, container.intended.mems].append(container.name)
    for (pool, cpus, mems), names in sorted(groups.items()):
        yield ["", pool, cpulist(cpus), cpulist(mems), _first_of(names)]


def _describe_pending(status: Status) -> Iterator[Part]:
    groups = defaultdict(list)
    for container in status.containers:
        if container.pending and not container.deferred:
            groups[describe_change(container.actual, container.intended)].append(container.name)
    if groups:
        title = "Would change" if status.summary.mode == "observe" else "Waiting for the runtime"
        yield from ("", Text(f"{title}: {counted(sum(map(len, groups.values())), 'container')}", "bold"))
        yield table(("CHANGE", "CONTAINERS"), ((change, _first_of(names)) for change, names in groups.items()))
    if deferred := status.summary.deferred_updates:
        yield from ("", Text(f"Being updated in the background: {counted(deferred, 'container')}", "dim"))


def _first_of(names: Sequence[str]) -> str:
    return printable(names[0]) + (f" and {len(names) - 1} more" if len(names) > 1 else "")
