"""`numapin simulate`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import click

from numapin.cli import options
from numapin.cli.config_input import read_config_file
from numapin.cli.output import print_data, progress, show, warn
from numapin.cli.simulation_report import describe_simulation, simulation_json
from numapin.control.snapshot import NodeSnapshot, read_snapshot
from numapin.control.views import ContainerView
from numapin.documents import read_file, source_name
from numapin.errors import InputError
from numapin.host.devices import DeviceLocator
from numapin.host.kubelet import KubeletSettings, read_kubelet
from numapin.host.kubelet_launch import LaunchFinder
from numapin.host.paths import HostPaths
from numapin.host.sysfs import read_topology
from numapin.simulation.manifests import Manifests
from numapin.simulation.node import SimulatedNode
from numapin.text import printable, quoted
from numapin.topology.example import two_socket

_NODE_NAME = "simulated"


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
    with progress("Simulating"):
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
