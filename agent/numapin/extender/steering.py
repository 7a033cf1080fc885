"""The decisions behind filter, prioritize and bind. There is no HTTP here, and no waiting.

A dry run takes about half a millisecond, and kube-scheduler offers 500 nodes in a large cluster. So above ALWAYS_ASKED
nodes the most promising are asked first, and new dry runs stop once a good node is known, just as kube-scheduler stops
once it has found enough nodes. While no node has passed, they go on to the last.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from numapin.cluster.dry_runs import CLEAN, ExpectedNode, Slack, Verdict
from numapin.cluster.pods import ClusterPod, NodePreference
from numapin.cluster.view import ClusterView

ALWAYS_ASKED = 100  # as many nodes as kube-scheduler always looks for
ENOUGH_DRY_RUNS = 5
_EXACT_FIT = Verdict(slack=Slack(0, 0, 0))  # no node can do better
BEST = 10
_GUESS_SECONDS = 5.0
_SLOW_BIND_SECONDS = 600.0  # how long kube-scheduler waits for volumes and devices


class Filtered(NamedTuple):
    passed: list[str]
    refused: dict[str, str]
    """Each with the reason. A node that was not asked is in neither."""


class _Answers(NamedTuple):
    verdicts: dict[str, Verdict | None]
    """None for a node that publishes no state. One that is not asked is None if it cannot refuse, or else absent."""
    is_exclusive: bool
    """Some of the nodes would give the pod CPUs of its own."""


class Extender:
    def __init__(self, view: ClusterView) -> None:
        self.view = view
        self.filter_listeners: list[Callable[[ClusterPod, Sequence[str], Mapping[str, str]], None]] = []
        """Hear the pod, the nodes that passed and those that did not."""
        self.vetoes: list[Callable[[ClusterPod], Mapping[str, str]]] = []
        """Give further nodes that are closed to a pod, each with the reason."""
        self._guessed: str | None = None
        self._filtered: tuple[ClusterPod, _Answers] | None = None

    def filter(self, pod: ClusterPod, names: Sequence[str]) -> Filtered:
        """Refuses only the nodes whose agent would refuse the pod."""
        self._drop_guess(pod)
        closed = {name: reason for veto in self.vetoes for name, reason in veto(pod).items()}
        refused = {name: closed[name] for name in names if name in closed} if closed else {}
        answers = _ask_nodes(self.view, pod, [name for name in names if name not in refused] if refused else names)
        verdicts = answers.verdicts
        refused |= {name: verdict.refusal for name, verdict in verdicts.items() if verdict and verdict.refusal}
        passed = [name for name in names if name in verdicts and name not in refused]
        self._filtered = pod, answers
        if len(passed) == 1:  # prioritize is not called then
            self._guess(pod, passed[0])
        for listener in self.filter_listeners:
            listener(pod, passed, refused)
        return Filtered(passed, refused)

    def prioritize(self, pod: ClusterPod, names: Sequence[str]) -> dict[str, int]:
        """All the best nodes get the same score, so that kube-scheduler's own scores choose among them."""
        self.view.forget(pod.uid)
        filtered, self._filtered = self._filtered, None
        verdicts, is_exclusive = filtered[1] if filtered and filtered[0] == pod else _ask_nodes(self.view, pod, names)
        # A node with no agent pins nothing, so it is as good as any only for a pod on shared CPUs.
        unknown = None if is_exclusive else CLEAN
        packs = pod.demand.preference is NodePreference.NONE
        ranks = {
            name: (verdict.flaws, verdict.slack if packs else None)
            for name in names
            if name in verdicts and (verdict := verdicts[name] or unknown) and not verdict.refusal
        }
        top = min(ranks.values(), default=None)
        best = [name for name, rank in ranks.items() if rank == top]
        if pod.demand.binds_slowly and packs and is_exclusive:
            del best[1:]  # other pods are placed before its bind, so the guess has to be right
        if best:
            self._guess(pod, best[0])
        return dict.fromkeys(names, 0) | dict.fromkeys(best, BEST)

    def binding(self, uid: str, name: str) -> None:
        """Moves the pod's booking to the node that kube-scheduler has chosen."""
        if pod := self.view.assumed_pod(uid) or self.view.pods.get(uid):
            self.view.assume(pod, name, _SLOW_BIND_SECONDS)
        if self._guessed == uid:
            self._guessed = None

    def bind_failed(self, uid: str, *, in_doubt: bool) -> None:
        """A Binding that may have been stored keeps its booking until the watch would have shown it."""
        if in_doubt and (pod := self.view.assumed_pod(uid)):
            self.view.assume(pod, self.view.assumed[uid].node, _GUESS_SECONDS)
        else:
            self.view.forget(uid)

    def unsettled_guess(self) -> ClusterPod | None:
        """Returns the pod that was last booked by a guess, until its bind or the watch says where it went."""
        return self.view.assumed_pod(self._guessed) if self._guessed else None

    def _guess(self, pod: ClusterPod, name: str) -> None:
        self.view.assume(pod, name, _SLOW_BIND_SECONDS if pod.demand.binds_slowly else _GUESS_SECONDS)
        self._guessed = pod.uid

    def _drop_guess(self, pod: ClusterPod) -> None:
        """The pod's own earlier attempt is over. A pod that the API server does not have will never be bound."""
        self.view.forget(pod.uid)
        if self._guessed and self._guessed not in self.view.pods:
            self.view.forget(self._guessed)
        self._guessed = None
        self.view.expire()


def _ask_nodes(view: ClusterView, pod: ClusterPod, names: Sequence[str]) -> _Answers:
    nodes, demand = view.all_expected(names), pod.demand
    one_of_each_config = {each.config_id: each for each in nodes.values()}.values()
    is_exclusive = any(demand.is_exclusive_on(each.state) for each in one_of_each_config)
    # A node with no rules and no pools refuses a container on shared CPUs only for an annotation.
    if is_exclusive or demand.annotations:
        verdicts: dict[str, Verdict | None] = {name: None for name in names if name not in nodes}
    else:
        verdicts = {name: None for name in names if not (each := nodes.get(name)) or not each.selects_pods}
    # A node that is left out could be the very one that the pod prefers.
    wants_all = demand.preference is NodePreference.SOME_NODES and not nodes.keys() <= verdicts.keys()
    if wants_all or len(names) <= ALWAYS_ASKED:
        return _Answers(verdicts | {name: view.verdict(pod, name) for name in nodes}, is_exclusive)
    _ask_some(view, pod, nodes, answers := _Answers(verdicts, is_exclusive))
    return answers


def _ask_some(view: ClusterView, pod: ClusterPod, nodes: dict[str, ExpectedNode], answers: _Answers) -> None:
    demand, (verdicts, is_exclusive) = pod.demand, answers
    size = max(1, *(each.resources.cpu_request // 1000 for each in demand.pod.containers.values()))
    dry_runs, has_passed, has_clean, has_exact = 0, False, False, False
    for name in _in_turn(nodes, demand.preference, size, is_exclusive):
        node = nodes[name]
        verdict = None if demand.claims else node.remembered(demand)
        if verdict is None:
            passes_anyway = name in verdicts
            if has_exact or (has_clean and passes_anyway):
                return
            has_little_hope = not node.free_counts >> size or dry_runs >= ALWAYS_ASKED
            if dry_runs >= ENOUGH_DRY_RUNS and (has_clean or passes_anyway or (has_passed and has_little_hope)):
                return
            verdict, dry_runs = view.verdict(pod, name), dry_runs + 1
        verdicts[name] = verdict
        has_passed, has_clean = has_passed or not verdict.refusal, has_clean or verdict.is_clean
        has_exact |= verdict == _EXACT_FIT and demand.preference is NodePreference.NONE


def _in_turn(nodes: dict[str, ExpectedNode], preference: NodePreference, size: int, is_exclusive: bool) -> list[str]:
    """Counts of free CPUs only decide who is asked first."""
    turns: dict[str, float]
    if not is_exclusive:  # those that are not asked pass as clean, so ask the fullest
        turns = {name: each.free_counts.bit_length() for name, each in nodes.items()}
    elif preference is NodePreference.SPREAD:  # kube-scheduler's own order takes the failure zones in turn
        turns = {name: not each.free_counts >> size for name, each in nodes.items()}
    else:  # the lowest bit is the tightest NUMA node that fits
        turns = {name: (fits := each.free_counts >> size) & -fits or math.inf for name, each in nodes.items()}
    return sorted(turns, key=turns.__getitem__)
