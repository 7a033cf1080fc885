"""Which of the offered nodes are asked about a pod.

A dry run takes about half a millisecond, and kube-scheduler offers 500 nodes in a large cluster. So above ALWAYS_ASKED
nodes the most promising are asked first, and new dry runs stop once a good node is known, just as kube-scheduler stops
once it has found enough nodes. While no node has passed, they go on to the last.
"""

import math
from collections.abc import Sequence

from numapin.scheduler.pods import ClusterPod, Preference
from numapin.scheduler.verdicts import Prospect, Slack, Verdict
from numapin.scheduler.view import ClusterView

ALWAYS_ASKED = 100  # as many nodes as kube-scheduler always looks for
ENOUGH_DRY_RUNS = 5
_EXACT_FIT = Verdict(slack=Slack(0, 0, 0))  # no node can do better


def ask_nodes(view: ClusterView, pod: ClusterPod, names: Sequence[str]) -> dict[str, Verdict | None]:
    """None for a node that publishes no state. One that is not asked is None if it cannot refuse, or else absent."""
    prospects = view.prospects(names)
    if pod.demand.may_be_refused:
        verdicts: dict[str, Verdict | None] = {name: None for name in names if name not in prospects}
    else:
        verdicts = {name: None for name in names if not (each := prospects.get(name)) or not each.selects_pods}
    # A node that is left out could be the very one that the pod prefers.
    wants_all = pod.preference is Preference.SOME_NODES and not prospects.keys() <= verdicts.keys()
    if wants_all or len(names) <= ALWAYS_ASKED:
        return verdicts | {name: view.verdict(pod, name) for name in prospects}
    _ask_some(view, pod, prospects, verdicts)
    return verdicts


def _ask_some(
    view: ClusterView, pod: ClusterPod, prospects: dict[str, Prospect], verdicts: dict[str, Verdict | None]
) -> None:
    size = max(1, *(each.resources.cpu_request // 1000 for each in pod.needs.template.pod.containers.values()))
    dry_runs, has_passed, has_clean, has_exact = 0, False, False, False
    for name in _in_turn(prospects, pod, size):
        prospect = prospects[name]
        verdict = None if pod.claims else prospect.remembered(pod.demand)
        if verdict is None:
            passes_anyway = name in verdicts
            if has_exact or (has_clean and passes_anyway):
                return
            has_little_hope = not prospect.zone_room >> size or dry_runs >= ALWAYS_ASKED
            if dry_runs >= ENOUGH_DRY_RUNS and (has_clean or passes_anyway or (has_passed and has_little_hope)):
                return
            verdict, dry_runs = view.verdict(pod, name), dry_runs + 1
        verdicts[name] = verdict
        has_passed, has_clean = has_passed or not verdict.refusal, has_clean or verdict.is_clean
        has_exact |= verdict == _EXACT_FIT and pod.preference is Preference.NONE


def _in_turn(prospects: dict[str, Prospect], pod: ClusterPod, size: int) -> list[str]:
    """Counts of free CPUs only decide who is asked first."""
    turns: dict[str, float]
    if not pod.demand.may_be_exclusive:  # those that are not asked pass as clean, so ask the fullest
        turns = {name: each.zone_room.bit_length() for name, each in prospects.items()}
    elif pod.preference is Preference.SPREAD:  # kube-scheduler's own order takes the failure zones in turn
        turns = {name: not each.zone_room >> size for name, each in prospects.items()}
    else:  # the lowest bit is the tightest NUMA node that fits
        turns = {name: (fits := each.zone_room >> size) & -fits or math.inf for name, each in prospects.items()}
    return sorted(turns, key=turns.__getitem__)
