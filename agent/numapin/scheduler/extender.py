"""The decisions behind filter, prioritize and bind. There is no HTTP here, and no waiting.

A dry run takes a fraction of a millisecond, and kube-scheduler offers up to 500 nodes. So answers are remembered, and
in a large cluster the search for new ones ends once enough nodes have been asked and one of them is clean.
"""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from numapin.scheduler.pods import ClusterPod
from numapin.scheduler.verdicts import CLEAN, Prospect, Verdict
from numapin.scheduler.view import ClusterView

BEST = 10
ALWAYS_ASKED = 100  # as many nodes as kube-scheduler always looks at
ENOUGH_DRY_RUNS = 8
_GUESS_SECONDS = 5.0
_SLOW_BIND_SECONDS = 600.0  # how long kube-scheduler waits for volumes and devices


class Filtered(NamedTuple):
    passed: list[str]
    refused: dict[str, str]
    """Each with the reason. A node that was not asked is in neither."""


class Extender:
    def __init__(self, view: ClusterView) -> None:
        self.view = view
        self.filter_listeners: list[Callable[[ClusterPod, Sequence[str], Mapping[str, str]], None]] = []
        """Hear the pod, the nodes that passed and those that did not."""
        self.vetoes: list[Callable[[ClusterPod], Mapping[str, str]]] = []
        """Give further nodes that are closed to a pod, each with the reason."""
        self.guessed: str | None = None
        """The last pod that was booked by a guess, until its bind says where it goes."""
        self.dry_runs = 0
        self._filtered: tuple[ClusterPod, dict[str, Verdict | None]] | None = None

    def filter(self, pod: ClusterPod, names: Sequence[str]) -> Filtered:
        """Refuses only the nodes whose agent would refuse the pod."""
        self._drop_guess(pod)
        closed = {name: reason for veto in self.vetoes for name, reason in veto(pod).items()}
        refused = {name: closed[name] for name in names if name in closed} if closed else {}
        verdicts = self._verdicts(pod, [name for name in names if name not in refused] if refused else names)
        refused |= {name: verdict.refusal for name, verdict in verdicts.items() if verdict and verdict.refusal}
        passed = [name for name in names if name in verdicts and name not in refused]
        self._filtered = pod, verdicts
        if len(passed) == 1:  # prioritize is not called then
            self._guess(pod, passed[0])
        for listener in self.filter_listeners:
            listener(pod, passed, refused)
        return Filtered(passed, refused)

    def prioritize(self, pod: ClusterPod, names: Sequence[str]) -> dict[str, int]:
        """All the best nodes get the same score, so that kube-scheduler's own scores choose among them."""
        self.view.forget(pod.uid)
        filtered, self._filtered = self._filtered, None
        verdicts = filtered[1] if filtered and filtered[0] == pod else self._verdicts(pod, names)
        # A node with no agent pins nothing, so it is as good as any only for a pod on shared CPUs.
        unknown = None if pod.demand.may_be_exclusive else CLEAN
        ranks = {
            name: (verdict.flaws, None if pod.has_preferences else verdict.slack)
            for name in names
            if name in verdicts and (verdict := verdicts[name] or unknown) and not verdict.refusal
        }
        top = min(ranks.values(), default=None)
        best = [name for name, rank in ranks.items() if rank == top]
        if best:
            self._guess(pod, best[0])
        return dict.fromkeys(names, 0) | dict.fromkeys(best, BEST)

    def binding(self, uid: str, name: str) -> None:
        """Moves the pod's booking to the node that kube-scheduler has chosen."""
        if pod := self.view.assumed_pod(uid) or self.view.pods.get(uid):
            self.view.assume(pod, name, _SLOW_BIND_SECONDS)
        if self.guessed == uid:
            self.guessed = None

    def bind_failed(self, uid: str, *, in_doubt: bool) -> None:
        """A Binding that may have been stored keeps its booking until the watch would have shown it."""
        if in_doubt and (pod := self.view.assumed_pod(uid)):
            self.view.assume(pod, self.view.assumed[uid].node, _GUESS_SECONDS)
        else:
            self.view.forget(uid)

    def _guess(self, pod: ClusterPod, name: str) -> None:
        self.view.assume(pod, name, _SLOW_BIND_SECONDS if pod.binds_slowly else _GUESS_SECONDS)
        self.guessed = pod.uid

    def _drop_guess(self, pod: ClusterPod) -> None:
        """The pod's own earlier attempt is over. A pod that the API server does not have will never be bound."""
        self.view.forget(pod.uid)
        if self.guessed and self.guessed not in self.view.pods:
            self.view.forget(self.guessed)
        self.guessed = None
        self.view.expire()

    def _verdicts(self, pod: ClusterPod, names: Sequence[str]) -> dict[str, Verdict | None]:
        """None for a node that publishes no state, or that was not asked and cannot refuse the pod."""
        demand, prospect_of, has_claims = pod.demand, self.view.prospect, bool(pod.claims)
        verdicts: dict[str, Verdict | None] = {}
        unasked: list[tuple[str, Prospect]] = []
        for name in names:
            if (prospect := prospect_of(name)) is None:
                verdicts[name] = None
            elif not has_claims and (verdict := prospect.remembered(demand)):
                verdicts[name] = verdict
            else:
                unasked.append((name, prospect))
        is_bounded = len(names) > ALWAYS_ASKED and not (pod.has_preferences and demand.may_be_exclusive)
        if is_bounded:
            unasked.sort(key=_most_promising(pod))
        has_clean = any(verdict and _is_clean(verdict) for verdict in verdicts.values())
        enough = self.dry_runs + ENOUGH_DRY_RUNS
        for name, prospect in unasked:
            verdict = None if has_claims else prospect.remembered(demand)  # a node in the same state may have answered
            if verdict is None and not (is_bounded and has_clean and self.dry_runs >= enough):
                verdict = self.view.verdict(pod, name)
                self.dry_runs += 1
                has_clean |= _is_clean(verdict)
            if verdict or not prospect.may_refuse(demand):
                verdicts[name] = verdict
        return verdicts


def _is_clean(verdict: Verdict) -> bool:
    return not verdict.refusal and verdict.flaws == CLEAN.flaws


def _most_promising(pod: ClusterPod) -> Callable[[tuple[str, Prospect]], float]:
    """Orders the nodes by their tightest NUMA node with room for the pod's largest container."""
    containers = pod.needs.template.pod.containers.values()
    size = max((each.resources.cpu_request // 1000 for each in containers), default=0) or 1

    def room(entry: tuple[str, Prospect]) -> float:
        zones = entry[1].zone_room
        place = bisect_left(zones, size)
        return zones[place] if place < len(zones) else float("inf")

    return room
