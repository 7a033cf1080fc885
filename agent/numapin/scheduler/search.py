"""Which of the offered nodes are asked about a pod.

A dry run takes about half a millisecond, and kube-scheduler offers 500 nodes in a large cluster. Remembered answers
cost nothing, and are always used. Above ALWAYS_ASKED nodes, new dry runs stop once a good node is known, just as
kube-scheduler stops once it has found enough nodes. While no node has passed, they go on to the last.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence

from numapin.scheduler.pods import ClusterPod, Preference
from numapin.scheduler.verdicts import Prospect, Verdict
from numapin.scheduler.view import ClusterView

ALWAYS_ASKED = 100  # as many nodes as kube-scheduler always looks for
ENOUGH_DRY_RUNS = 5


def ask_nodes(view: ClusterView, pod: ClusterPod, names: Sequence[str]) -> dict[str, Verdict | None]:
    """None for a node that publishes no state. One that is not asked is None if it cannot refuse, or else absent."""
    demand, can_remember = pod.demand, not pod.claims
    verdicts: dict[str, Verdict | None] = {}
    unasked: list[tuple[str, Prospect]] = []
    for name in names:
        if (prospect := view.prospect(name)) is None:
            verdicts[name] = None
        elif can_remember and (verdict := prospect.remembered(demand)):
            verdicts[name] = verdict
        else:
            unasked.append((name, prospect))
    if len(names) > ALWAYS_ASKED and not _wants_all(pod, unasked):
        return _with_some(view, pod, unasked, verdicts)
    return verdicts | {name: view.verdict(pod, name) for name, _ in unasked}


def _wants_all(pod: ClusterPod, nodes: list[tuple[str, Prospect]]) -> bool:
    """A node that is left out could be the very one that the pod prefers."""
    return pod.preference is Preference.SOME_NODES and any(each.may_refuse(pod.demand) for _, each in nodes)


def _with_some(
    view: ClusterView, pod: ClusterPod, unasked: list[tuple[str, Prospect]], verdicts: dict[str, Verdict | None]
) -> dict[str, Verdict | None]:
    demand, containers = pod.demand, pod.needs.template.pod.containers.values()
    size = max(1, *(each.resources.cpu_request // 1000 for each in containers))
    passed = [verdict for verdict in verdicts.values() if verdict and not verdict.refusal]
    has_passed, has_clean = bool(passed), any(verdict.is_clean for verdict in passed)
    asked: dict[Prospect, Verdict] = {}
    for name, prospect in sorted(unasked, key=lambda node: _turn(node[1], pod, size)):
        may_refuse = prospect.may_refuse(demand)
        is_enough = len(asked) >= ENOUGH_DRY_RUNS and (
            has_clean
            or not may_refuse
            or (has_passed and (prospect.zone_room[-1] < size or len(asked) >= ALWAYS_ASKED))
        )
        if prospect not in asked and not is_enough:
            asked[prospect] = verdict = view.verdict(pod, name)
            has_passed, has_clean = has_passed or not verdict.refusal, has_clean or verdict.is_clean
        if prospect in asked or not may_refuse:
            verdicts[name] = asked.get(prospect)
    return verdicts


def _turn(prospect: Prospect, pod: ClusterPod, size: int) -> float:
    """Counts of free CPUs only decide who is asked first."""
    zones = prospect.zone_room
    if not pod.demand.may_be_exclusive:  # those that are not asked pass as clean, so ask the fullest
        return zones[-1]
    if zones[-1] < size:
        return math.inf
    if pod.preference is Preference.SPREAD:  # kube-scheduler's own order takes the failure zones in turn
        return 0
    return zones[bisect_left(zones, size)]
