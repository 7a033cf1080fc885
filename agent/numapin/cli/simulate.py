"""`numapin simulate`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import click
from rich.text import Text

from numapin.cli import options
from numapin.cli.collector import without_collector
from numapin.cli.config_input import read_config_file
from numapin.cli.node_report import CpuMap, Mark, cpulist, describe_change, marks_of, pool_name, with_unmet
from numapin.cli.output import Part, print_data, progress, show, table, warn
from numapin.control.describing import claims_of, container_views, named_pools_of, pools_of, zones_of
from numapin.control.snapshot import NodeSnapshot, read_snapshot
from numapin.control.views import ClaimView, ContainerView, NamedPoolView
from numapin.documents import read_file, source_name
from numapin.errors import InputError
from numapin.host.devices import DeviceLocator
from numapin.host.kubelet import KubeletSettings, LaunchFinder, read_kubelet
from numapin.host.paths import HostPaths
from numapin.host.sysfs import read_topology
from numapin.kube.client import Json
from numapin.quantity import parse_bytes, rounded_bytes
from numapin.simulation.manifests import Manifests
from numapin.simulation.node import SimulatedContainer, SimulatedNode
from numapin.text import counted, printable, quoted
from numapin.topology.cpuset import format_cpulist
from numapin.topology.example import two_socket

_NODE_NAME = "simulated"

Changes = Sequence[ContainerView] | None
"""What a new configuration does to a snapshot's containers; None when that was not asked."""


def _read_labels(_context: click.Context, _option: click.Parameter, given: Sequence[str]) -> dict[str, str]:
    for label in given:
        if "=" not in label:
            raise click.BadParameter(f"{quoted(label)} is not KEY=VALUE")
    return dict(label.partition("=")[::2] for label in given)


@click.command()
@click.argument("manifest_files", metavar="[MANIFEST]...", nargs=-1, type=options.FILE)
@click.option("--example-machine", is_flag=True, help="Use a built-in machine: 2 sockets, 16 CPUs and 32 GiB.")
@options.host_root
@click.option("--from", "snapshot_file", type=options.FILE, metavar="FILE", help="Start from a node's snapshot.")
@options.config
@click.option(
    "--node-label",
    "labels",
    multiple=True,
    callback=_read_labels,
    metavar="KEY=VALUE",
    help="For the configuration's overrides; may be repeated.",
)
@click.option("-n", "--namespace", type=options.NAME, default="default", help="For objects that name none.")
@options.output
def command(
    manifest_files: Sequence[Path],
    example_machine: bool,
    host_root: Path | None,
    snapshot_file: Path | None,
    config: Path | None,
    labels: Mapping[str, str],
    namespace: str,
    output: str | None,
) -> None:
    """Show which CPUs the pods of some manifests would get on this machine, and what the node would report.

    Nothing is changed, and no cluster is needed. "-" reads standard input.

    \b
      numapin simulate --example-machine examples/demo.yaml
      helm template my-chart | numapin simulate -
      numapin simulate --from worker-1.json --config new.yaml   # what would that change?
    """
    if sum(map(bool, (example_machine, host_root, snapshot_file))) > 1:
        raise InputError("choose one of --example-machine, --host-root and --from")
    if not manifest_files and not snapshot_file:
        raise InputError('name a manifest ("-" reads standard input), or a snapshot with --from')
    with progress("Simulating"), without_collector():
        manifests = _read_manifests(manifest_files, namespace)
        node, saved_labels = _replay(snapshot_file) if snapshot_file else (_empty_node(example_machine, host_root), {})
        changes = None
        if config:
            changed = _reconfigure(node, config, {**saved_labels, **labels})
            changes = changed if snapshot_file else None
        elif manifest_files:
            node.enforce(node.manager.plan.config)
        node.run(manifests)
    for warning in (*manifests.warnings, *node.warnings):
        warn(printable(warning))
    if output:
        print_data(simulation_json(node, changes), output)
    else:
        show(*describe_simulation(node, changes))


def _read_manifests(files: Sequence[Path], namespace: str) -> Manifests:
    manifests = Manifests(namespace)
    for file in files:
        manifests.add(manifests.parse(read_file(file), source_name(file)), source_name(file))
    if files and not manifests.has_objects:
        found = f"only {', '.join(manifests.skipped)}" if manifests.skipped else "nothing"
        raise InputError(
            f"{', '.join(map(source_name, files))}: found {found}; pods, their controllers or claims are needed"
        )
    return manifests


def _empty_node(example_machine: bool, host_root: Path | None) -> SimulatedNode:
    if example_machine:
        return SimulatedNode(NodeSnapshot.of_idle_node(_NODE_NAME, two_socket(), KubeletSettings()))
    paths = HostPaths.under(host_root or Path("/"))
    kubelet = read_kubelet(paths.kubelet_dir, LaunchFinder(paths)())
    idle = NodeSnapshot.of_idle_node(_NODE_NAME, read_topology(paths.sys), kubelet)
    return SimulatedNode(idle, DeviceLocator(paths.sys).named)


def _replay(file: Path) -> tuple[SimulatedNode, Mapping[str, str]]:
    saved = read_snapshot(file)
    with _blaming(file):
        return SimulatedNode(saved), saved.labels


def _reconfigure(node: SimulatedNode, file: Path, labels: Mapping[str, str]) -> list[ContainerView]:
    config = read_config_file(file).for_node(labels)
    with _blaming(file):
        return node.enforce(config)


@contextmanager
def _blaming(file: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{source_name(file)}: {error}") from None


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
    marks = marks_of(claims, container_views(manager, brief=True), pools)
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
