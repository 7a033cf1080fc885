"""`numapin rank`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import click

from numapin.cli import options
from numapin.cli.collector import without_collector
from numapin.cli.output import Part, print_data, progress, show, table, warn
from numapin.cluster.listing import list_cluster
from numapin.cluster.nodes import CPU, Misfit
from numapin.cluster.pods import ClusterPod, read_cluster_pod, read_selector, selects
from numapin.cluster.ranking import RankedNode, first_nodes, rank_nodes, unchecked, zone_needs
from numapin.cluster.scoring import ALWAYS_OFFERED
from numapin.cluster.usage_file import read_usage
from numapin.documents import read_file, source_name
from numapin.errors import InputError, NumapinError
from numapin.extender.api import DEFAULT_SCHEDULER, SCHEDULER_NAME, webhook_namespaces
from numapin.kube.client import ApiError, Json, KubeClient, connect
from numapin.quantity import format_millis
from numapin.scheduling import rank_zones
from numapin.simulation.manifests import Manifests
from numapin.text import counted, printable, quoted

_TIMEOUT = 60.0
_EXAMPLES = 3

extended_scheduler = click.option(
    "--scheduler-name",
    "extended",
    type=options.NAME,
    default=SCHEDULER_NAME,
    show_default=True,
    help="The scheduler that calls numapin's extender. Its pods are ranked as the extender ranks them.",
)


@click.command()
@click.argument("manifest", metavar="[POD.yaml]", required=False, type=options.FILE)
@click.option("--usage", type=options.FILE, metavar="FILE", help="Rank the zones of this file, with no cluster.")
@click.option("--limit", type=click.IntRange(1), default=10, show_default=True, help="Nodes to show as text.")
@extended_scheduler
@options.output
@options.kubeconfig
@options.context
def command(
    manifest: Path | None,
    usage: Path | None,
    limit: int,
    extended: str,
    output: str | None,
    kubeconfig: Path | None,
    context: str | None,
) -> None:
    """Rank the nodes and zones where a pod would fit aligned, and say why the others do not.

    Nothing in the cluster changes. The exit status is 1 if no node fits.

    \b
      numapin rank pod.yaml
      numapin rank --usage usage.yaml -o json
    """
    if usage and not manifest:
        _rank_offline(usage, output)
        return
    if usage or not manifest:
        raise click.UsageError("give either a pod's manifest or --usage FILE")
    pod, client = _read_pod(manifest), connect(kubeconfig, context, _TIMEOUT)
    demand = pod.demand
    click.get_current_context().with_resource(without_collector())
    with progress("Listing the cluster") as report:
        found = list_cluster(client, progress=report, with_states=False)
        is_steered = _scheduler_of(pod, client) == extended
    # Only a pod that says nothing to numapin is likely to fit wherever the zones' figures say so.
    asks_few = len(found.nodes) > ALWAYS_OFFERED and not (output or is_steered or demand.annotations or demand.devices)
    if asks_few:
        ranked, unasked, misfits = first_nodes(demand, found.nodes, found.with_state, limit)
    else:
        found.read_states()
        ranked, misfits = rank_nodes(demand, found.nodes, (found.view, pod) if is_steered else None)
        unasked = 0
    ignored = (f"the ranking ignores {each}" for each in unchecked(demand, found.nodes))
    for warning in (*zone_needs(demand).complaints, *ignored, *found.warnings):
        warn(warning)
    misfits = dict(sorted((misfits | {name: Misfit(why) for name, why in found.unusable.items()}).items()))
    if output:
        print_data(_as_data(ranked, misfits), output)
    else:
        show(*_describe_ranked(ranked, limit, unasked), *_describe_misfits(misfits))
    if not ranked:
        raise NumapinError("the pod fits aligned on no node")


def _scheduler_of(pod: ClusterPod, client: KubeClient) -> str:
    if pod.scheduler_name not in ("", DEFAULT_SCHEDULER):
        return pod.scheduler_name
    try:
        terms = webhook_namespaces(client)
    except ApiError:  # few users may read webhooks; the manifest can name the scheduler
        return DEFAULT_SCHEDULER
    is_chosen = terms is not None and selects(
        read_selector({"matchExpressions": terms}), {"kubernetes.io/metadata.name": pod.namespace}
    )
    return SCHEDULER_NAME if is_chosen else DEFAULT_SCHEDULER


def _rank_offline(path: Path, output: str | None) -> None:
    zones, workload = read_usage(path)
    for zone in zones:
        if not zone.has_capacity:
            warn(f"the zone {quoted(zone.name)} has a maxcpu or maxmem of 0, so it comes last")
    ranked = rank_zones(zones, workload)
    if output:
        print_data([zone._asdict() for zone in ranked], output)
    else:
        show(table(("ZONE", "SCORE"), ((printable(name), f"{score:.3f}") for name, score in ranked)))


def _read_pod(path: Path) -> ClusterPod:
    manifests, source = Manifests("default"), source_name(path)
    documents = manifests.parse(read_file(path), source)
    if any(isinstance(document, dict) and "workload" in document for document in documents):
        raise InputError(f"{source} lists zones and a workload; pass it with --usage")
    manifests.add(documents, source)
    for warning in manifests.warnings:
        warn(printable(warning))
    if not manifests.pods:
        found = f"; it has only the kinds {', '.join(map(quoted, manifests.skipped))}" if manifests.skipped else ""
        raise InputError(f"{source} has no pod, and no controller with at least one replica{found}")
    pod = manifests.pods[0]
    for other in manifests.pods:
        if other.template != pod.template:
            raise InputError(f"{source} has different pods, such as {pod.name} and {other.name}; rank one at a time")
    document = pod.template.to_json()
    document["metadata"] |= {"namespace": pod.namespace, "name": pod.name}
    try:
        return read_cluster_pod(document)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


def _as_data(ranked: Sequence[RankedNode], misfits: Mapping[str, Misfit]) -> Json:
    return {
        "nodes": [
            {"name": node.name, "score": score, "zones": [zone._asdict() for zone in zones], "split": split}
            for node, score, zones, split in ranked
        ],
        "unfit": [{"name": name, **misfit._asdict()} for name, misfit in misfits.items()],
    }


def _describe_ranked(ranked: Sequence[RankedNode], limit: int, unasked: int) -> Iterator[Part]:
    rows = []
    for node, score, zones, split in ranked[:limit]:
        free = {zone.name: format_millis(zone.available[CPU]) for zone in node.zones}
        listed = (" + " if split else ", ").join(f"{zone.name} ({free[zone.name]})" for zone in zones)
        rows.append((node.name, f"{score:.3f}", f"{node.stats.load:.0%}", listed))
    if rows:
        yield table(("NODE", "SCORE", "BOOKED", "ZONES (FREE CPUS)"), rows)
    if len(ranked) > limit:
        yield f"and {len(ranked) - limit} more; raise --limit to see them"
    if unasked:
        yield f"and {unasked} more by their zones' figures; raise --limit to check and see them"


def _describe_misfits(misfits: Mapping[str, Misfit]) -> Iterator[Part]:
    by_reason = defaultdict(list)
    for name, (reason, detail) in misfits.items():
        by_reason[reason].append(f"{name} ({detail})" if detail else name)
    if by_reason:
        yield f"\n{counted(len(misfits), 'node')} ruled out:"
    for reason, names in sorted(by_reason.items(), key=lambda entry: -len(entry[1])):
        rest = f" and {len(names) - _EXAMPLES} more" if len(names) > _EXAMPLES else ""
        yield f"  {reason}: {', '.join(names[:_EXAMPLES])}{rest}"
