"""The nodes and zones where a pod would fit aligned, best first."""

from collections.abc import Iterable
from typing import NamedTuple

from numapin.cluster.fit import Fit, Misfit, fit
from numapin.cluster.needs import DEFAULTS, Needs
from numapin.cluster.nodes import Node, workload_stats
from numapin.scheduling import ZoneScore, rank_zones

WEIGHTS = DEFAULTS.weights.to_weights()


class RankedNode(NamedTuple):
    node: Node
    score: float
    zones: list[ZoneScore]
    split: bool


def rank_nodes(needs: Needs, nodes: Iterable[Node]) -> tuple[list[RankedNode], dict[str, Misfit]]:
    """Also gives why each other node does not fit."""
    workload = workload_stats(dict(needs.requests))
    fitting: dict[str, tuple[Node, Fit]] = {}
    misfits = {}
    for node in nodes:
        outcome = fit(needs, node)
        if isinstance(outcome, Fit):
            fitting[node.name] = node, outcome
        else:
            misfits[node.name] = outcome
    ranked = []
    for name, score in rank_zones((node.stats for node, _ in fitting.values()), workload, WEIGHTS):
        node, (zones, split, _) = fitting[name]
        ranked.append(RankedNode(node, score, rank_zones((zone.stats for zone in zones), workload, WEIGHTS), split))
    return ranked, misfits
