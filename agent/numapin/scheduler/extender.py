"""The decisions behind filter, prioritize and bind. There is no HTTP here, and no waiting."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from numapin.scheduler.pods import ClusterPod, Preference
from numapin.scheduler.search import ask_nodes
from numapin.scheduler.verdicts import CLEAN, Verdict
from numapin.scheduler.view import ClusterView

BEST = 10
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
        self._guessed: str | None = None
        self._filtered: tuple[ClusterPod, dict[str, Verdict | None]] | None = None

    def filter(self, pod: ClusterPod, names: Sequence[str]) -> Filtered:
        """Refuses only the nodes whose agent would refuse the pod."""
        self._drop_guess(pod)
        closed = {name: reason for veto in self.vetoes for name, reason in veto(pod).items()}
        refused = {name: closed[name] for name in names if name in closed} if closed else {}
        verdicts = ask_nodes(self.view, pod, [name for name in names if name not in refused] if refused else names)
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
        verdicts = filtered[1] if filtered and filtered[0] == pod else ask_nodes(self.view, pod, names)
        # A node with no agent pins nothing, so it is as good as any only for a pod on shared CPUs.
        unknown = None if pod.demand.may_be_exclusive else CLEAN
        packs = pod.preference is Preference.NONE
        ranks = {
            name: (verdict.flaws, verdict.slack if packs else None)
            for name in names
            if name in verdicts and (verdict := verdicts[name] or unknown) and not verdict.refusal
        }
        top = min(ranks.values(), default=None)
        best = [name for name, rank in ranks.items() if rank == top]
        if pod.binds_slowly and packs and pod.demand.may_be_exclusive:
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
        """The pod that was last booked by a guess, while neither its bind nor the watch has said where it went."""
        return self.view.assumed_pod(self._guessed) if self._guessed else None

    def _guess(self, pod: ClusterPod, name: str) -> None:
        self.view.assume(pod, name, _SLOW_BIND_SECONDS if pod.binds_slowly else _GUESS_SECONDS)
        self._guessed = pod.uid

    def _drop_guess(self, pod: ClusterPod) -> None:
        """The pod's own earlier attempt is over. A pod that the API server does not have will never be bound."""
        self.view.forget(pod.uid)
        if self._guessed and self._guessed not in self.view.pods:
            self.view.forget(self._guessed)
        self._guessed = None
        self.view.expire()
