"""The result of a simulation, for programs and for people."""

from collections.abc import Iterator, Mapping, Sequence

from rich.text import Text

from numapin.cli.cpu_map import CpuMap, Mark
from numapin.cli.node_report import cpulist, describe_change, marks_of, pool_name, with_unmet
from numapin.cli.output import Part, table
from numapin.control.describing import claims_of, containers_of, named_pools_of, pools_of, zones_of
from numapin.control.views import ClaimView, ContainerView, NamedPoolView
from numapin.kube.client import Json
from numapin.quantity import parse_bytes, rounded_bytes
from numapin.simulation.node import SimulatedContainer, SimulatedNode
from numapin.text import counted, printable
from numapin.topology.cpuset import format_cpulist

Changes = Sequence[ContainerView] | None
"""What a new configuration does to a snapshot's containers; None when that was not asked."""


def simulation_json(node: SimulatedNode, changes: Changes) -> Json:
    result: Json = {"containers": list(map(_outcome_json, node.outcomes())), "nrt": node.node_resource_topology()}
    if pools := named_pools_of(node.manager):
        result["namedPools"] = [pool.to_json() for pool in pools]
    return result if changes is None else result | {"changes": list(map(_change_json, changes))}


def _outcome_json(outcome: SimulatedContainer) -> Json:
    view = outcome.view
    in_pool = {"namedPool": view.named_pool} if view and view.named_pool else {}
    return {
        "namespace": outcome.namespace,
        "pod": outcome.pod,
        "container": outcome.container,
        "pool": view.pool if view else None,
        "cpus": format_cpulist(view.intended.cpus) if view else "",
        "mems": format_cpulist(view.intended.mems) if view else "",
        "reason": "; ".join((view.reasoning.rule, *view.reasoning.unmet)) if view else "",
        "error": outcome.error,
        **in_pool,
    }


def _change_json(view: ContainerView) -> Json:
    shown = view.to_json()
    identity = {key: shown[key] for key in ("namespace", "pod", "container")}
    return identity | {"before": shown["actual"], "after": shown["intended"]}


def describe_simulation(node: SimulatedNode, changes: Changes) -> Iterator[Part]:
    manager = node.manager
    claims, pools = claims_of(manager), named_pools_of(manager)
    marks = marks_of(claims, containers_of(manager), pools)
    yield from CpuMap(manager.plan.machine, pools_of(manager), marks).lines(zones_of(manager, {}))
    rows = [_outcome_cells(outcome, marks, claims) for outcome in node.outcomes()]
    rows += (_unused_claim_cells(claim, marks) for claim in claims if claim.cpus and not claim.pods)
    rows += (row for pool in pools for row in _spare_rows(pool, marks))
    if rows:
        yield from ("", table(("", "CONTAINER", "POOL", "CPUS", "MEMS", "REASON"), rows))
    yield from ("", Text("NodeResourceTopology", "bold"))
    headers = ("ZONE", "FREE CPUS", "FREE MEMORY", "SHARED", "EXCLUSIVE", "RESERVED", "ISOLATED")
    yield table(headers, map(_zone_cells, node.node_resource_topology()["zones"]))
    if changes is not None:
        yield from ("", Text(f"The configuration would change {counted(len(changes), 'container')}", "bold"))
    if changes:
        changed = ((printable(view.name), describe_change(view.actual, view.intended)) for view in changes)
        yield table(("CONTAINER", "CHANGE"), changed)


def _outcome_cells(
    outcome: SimulatedContainer, marks: Mapping[int, Mark], claims: Sequence[ClaimView]
) -> list[str | Text]:
    name, view = printable(f"{outcome.namespace}/{outcome.pod}/{outcome.container}"), outcome.view
    if view is None:
        return ["", name, Text("refused", "red"), "-", "-", Text(printable(outcome.error or ""), "red")]
    owned = [
        view.own_cpus,
        *(each.cpus for each in claims if each.namespace == view.namespace and each.name in view.claims),
    ]
    its_marks = Text().join(marks[cpus].text() for cpus in owned if view.running and cpus in marks)
    cells = pool_name(view), cpulist(view.intended.cpus), cpulist(view.intended.mems)
    return [its_marks, name, *cells, with_unmet(view.reasoning.rule, view.reasoning)]


def _unused_claim_cells(claim: ClaimView, marks: Mapping[int, Mark]) -> list[str | Text]:
    rule = with_unmet(f"claim {claim.namespace}/{claim.name}", claim.reasoning)
    return [marks[claim.cpus].text(), "-", "claim", cpulist(claim.cpus), "-", rule]


def _spare_rows(pool: NamedPoolView, marks: Mapping[int, Mark]) -> Iterator[list[str | Text]]:
    for each in pool.instances:
        if not each.members:
            rule = with_unmet(each.reasoning.rule, each.reasoning)
            yield [marks[each.cpus].text(), "-", pool.name, cpulist(each.cpus), "-", rule]


def _zone_cells(zone: Json) -> list[str]:
    free = {resource["name"]: resource["available"] for resource in zone["resources"]}
    attributes = {attribute["name"]: attribute["value"] for attribute in zone["attributes"]}
    cpusets = (attributes[f"{pool} cpuset"] or "-" for pool in ("shared", "exclusive", "reserved", "isolated"))
    return [
        zone["name"],
        free["cpu"],
        rounded_bytes(parse_bytes(free["memory"])) if "memory" in free else "-",
        *cpusets,
    ]
