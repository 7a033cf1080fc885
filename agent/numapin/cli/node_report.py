"""A node's status as text: the map of its CPUs, then who is on them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from rich.text import Text

from numapin.app.views import ClaimView, ContainerView, Reasoning, Settings, Status
from numapin.cli.cpu_map import CpuMap, Mark, owner_marks
from numapin.cli.output import Part, table
from numapin.policy.workloads import NO_QUOTA
from numapin.text import counted, printable
from numapin.topology.cpuset import format_cpulist, lowest, union

MODE_WORDS = {"enforce": "enforcing", "observe": "observing", "released": "released"}

_NAMES_PER_GROUP = 3


def describe_node(status: Status) -> Iterator[Part]:
    summary = status.summary
    state = Text(MODE_WORDS[summary.mode], "green" if summary.mode == "enforce" else "yellow")
    facts = [Text(printable(summary.node), "bold"), state if summary.ready else Text("not ready", "red")]
    versions = (Text(printable(text), "dim") for text in (f"numapin {summary.version}", status.runtime) if text)
    yield Text("   ").join([*facts, *versions])
    for problem in summary.problems:
        yield Text.assemble(("problem: ", "red"), printable(problem))
    if summary.mode == "observe":
        yield "Nothing is pinned or offered. This is what enforcing would do."
    marks = marks_of(summary.claims, status.containers)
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


def marks_of(claims: Iterable[ClaimView], containers: Iterable[ContainerView]) -> dict[int, Mark]:
    """By each owner's CPUs, from left to right."""
    granted = [*(claim.cpus for claim in claims), *(container.own_cpus for container in containers)]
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
    return ([mark.text(), *rows[cpus]] for cpus, mark in marks.items())


def _claim_cells(claim: ClaimView, containers: Iterable[ContainerView]) -> list[str | Text]:
    users = [each for each in containers if each.namespace == claim.namespace and claim.name in each.claims]
    used_by = _some([f"{user.pod}/{user.container}" for user in users]) or "no container"
    owner = with_unmet(f"{claim.namespace}/{claim.name} for {used_by}", claim.reasoning)
    return ["claim", cpulist(claim.cpus), cpulist(union(user.intended.mems for user in users)), owner]


def with_unmet(name: str, reasoning: Reasoning) -> Text:
    return Text.assemble(printable(name), *((f"\n! {printable(unmet)}", "yellow") for unmet in reasoning.unmet))


def _pooled_rows(containers: Iterable[ContainerView]) -> Iterator[list[str | Text]]:
    pooled = (each for each in containers if not each.own_cpus and not each.claims)
    groups = _grouped(pooled, lambda each: (each.pool, cpulist(each.intended.cpus), cpulist(each.intended.mems)))
    return (["", *cells, names] for cells, names in groups)


def _describe_pending(status: Status) -> Iterator[Part]:
    if pending := [container for container in status.containers if container.pending]:
        title = "Would change" if status.summary.mode == "observe" else "Waiting for the runtime"
        yield from ("", Text(f"{title}: {counted(len(pending), 'container')}", "bold"))
        groups = _grouped(pending, lambda each: (describe_change(each.actual, each.intended),))
        yield table(("CHANGE", "CONTAINERS"), ([*cells, names] for cells, names in groups))


def _grouped(
    containers: Iterable[ContainerView], cells_of: Callable[[ContainerView], tuple[str, ...]]
) -> list[tuple[tuple[str, ...], str]]:
    """A node has hundreds of containers but few distinct cpusets."""
    groups = defaultdict(list)
    for container in containers:
        groups[cells_of(container)].append(container.name)
    return [(tuple(map(printable, cells)), _some(groups[cells], "\n")) for cells in sorted(groups)]


def _some(names: Sequence[str], separator: str = ", ") -> str:
    if len(names) > _NAMES_PER_GROUP + 1:
        names = [*names[:_NAMES_PER_GROUP], f"and {len(names) - _NAMES_PER_GROUP} more"]
    return separator.join(map(printable, names))
