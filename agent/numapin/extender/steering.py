"""The decisions behind filter, prioritize, preempt and bind. There is no HTTP here, and no waiting.

A dry run takes about half a millisecond, and kube-scheduler offers 500 nodes in a large cluster. So above ALWAYS_ASKED
nodes, that many are looked at in turn and their most promising are asked. This stops once a good node is known, just as
kube-scheduler stops once it has found enough nodes. While no node has passed, it goes on to the last.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import compress
from operator import attrgetter
from typing import NamedTuple

from numapin.cluster.dry_runs import ExpectedNode, Verdict
from numapin.cluster.pods import ClusterPod, Demand, NodePreference
from numapin.cluster.preemption import Candidate, awaits_room, helpful_candidates
from numapin.cluster.scoring import ALWAYS_OFFERED, Drawbacks, are_alike, best_nodes, drawbacks
from numapin.cluster.view import ClusterView
from numapin.extender.bookings import Bookings

ALWAYS_ASKED = ALWAYS_OFFERED
ENOUGH_DRY_RUNS = 3
BEST = 10


class Filtered(NamedTuple):
    passed: list[str]
    refused: dict[str, str]
    """Each with the reason. A node that was not asked is in neither."""


class _Answers(NamedTuple):
    verdicts: dict[str, Verdict | None]
    """None for a node that passes without a dry run. One that may refuse the pod, and was not asked, is absent."""
    drawbacks: Mapping[str, Drawbacks]
    is_exclusive: bool
    """Some of the nodes would give the pod CPUs of its own."""


class Extender:
    def __init__(self, view: ClusterView) -> None:
        self.view = view
        self.bookings = Bookings(view)
        self.filter_listeners: list[Callable[[ClusterPod, Sequence[str], Mapping[str, str]], None]] = []
        """Hear the pod, the nodes that passed and those that did not."""
        self.vetoes: list[Callable[[ClusterPod], Mapping[str, str]]] = []
        """Give further nodes that are closed to a pod, each with the reason."""
        self._filtered: tuple[ClusterPod, _Answers] | None = None
        self._refused: tuple[str, Collection[str]] = "", ()

    def filter(self, pod: ClusterPod, names: Sequence[str]) -> Filtered:
        """Refuses only the nodes that would refuse the pod, or that cannot say whether they would."""
        self.bookings.begin(pod)
        closed = self._closed_to(pod)
        refused = {name: closed[name] for name in names if name in closed} if closed else {}
        answers = _ask_nodes(self.view, pod, [name for name in names if name not in refused] if refused else names)
        verdicts = answers.verdicts
        judged = compress(verdicts.items(), verdicts.values())
        refused |= {name: verdict.refusal for name, verdict in judged if verdict and verdict.refusal}
        passed = list(filter((verdicts.keys() - refused.keys() if refused else verdicts).__contains__, names))
        if len(names) > ALWAYS_ASKED and answers.is_exclusive and passed:
            # Most nodes are left out anyway, and kube-scheduler saves a call where just one passes.
            best = best_nodes(pod, {name: verdicts[name] for name in passed}, answers.drawbacks)
            passed = best[:1] if are_alike(pod, best, answers.drawbacks) else passed
        self._filtered, self._refused = (pod, answers), (pod.uid, refused)
        if len(passed) == 1:  # prioritize is not called then
            self.bookings.guess(pod, passed)
        for listener in self.filter_listeners:
            listener(pod, passed, refused)
        return Filtered(passed, refused)

    def prioritize(self, pod: ClusterPod, names: Sequence[str]) -> dict[str, int]:
        """All the best nodes get the same score, so that kube-scheduler's own scores choose among them."""
        self.bookings.drop(pod.uid)
        filtered, self._filtered = self._filtered, None
        verdicts, against, is_exclusive = (
            filtered[1] if filtered and filtered[0] == pod else _ask_nodes(self.view, pod, names)
        )
        if names and not is_exclusive and not any(verdicts.values()):  # as for most pods on shared CPUs
            self.bookings.guess(pod, names[:1])
            return dict.fromkeys(names, BEST)
        passing = {name: verdicts[name] for name in filter(verdicts.__contains__, names)}
        best = best_nodes(pod, passing, against)
        if pod.demand.binds_slowly and is_exclusive and are_alike(pod, best, against):
            del best[1:]  # other pods are placed before its bind, so it is best that the guess is right
        if best:
            self.bookings.guess(pod, best if is_exclusive else best[:1])
        return dict.fromkeys(names, 0) | dict.fromkeys(best, BEST)

    def preempt(self, pod: ClusterPod, offered: Mapping[str, Candidate]) -> dict[str, Candidate]:
        """Returns the nodes where the pod would run afterwards, each with the victims that this takes."""
        if awaits_room(self.view, pod, self._refused[1] if self._refused[0] == pod.uid else ()):
            return {}
        closed = self._closed_to(pod)
        return helpful_candidates(self.view, pod, {name: each for name, each in offered.items() if name not in closed})

    def bind(self, uid: str, name: str) -> str | None:
        """Books the pod on its node. Returns why it must not be bound there, if the node has changed meanwhile."""
        view, guess = self.view, self.bookings.unsettled
        is_prompt = guess is not None and guess.pod.uid == uid and not guess.pod.demand.binds_slowly
        self.bookings.settle(uid, name)
        if is_prompt or (pod := view.assumed_pod(uid)) is None:
            return None
        if (view.expected(name) and uid not in view.refused_on(name)) or not (refusal := view.refusal(pod, name)):
            return None
        self.bookings.drop(uid)
        return refusal

    def _closed_to(self, pod: ClusterPod) -> dict[str, str]:
        return {name: reason for veto in self.vetoes for name, reason in veto(pod).items()}


def _ask_nodes(view: ClusterView, pod: ClusterPod, names: Sequence[str]) -> _Answers:
    demand = pod.demand
    one_of_each_config, unknown = ([], list(names)) if demand.is_too_large else view.survey(names)
    verdicts = {name: each if (each := view.verdict(pod, name)).refusal else None for name in unknown}
    known = [name for name in names if name not in verdicts] if unknown else names
    is_exclusive = any(map(demand.is_exclusive_on, one_of_each_config))
    answers = _Answers(verdicts, drawbacks(view, pod, names) if is_exclusive else {}, is_exclusive)
    # A node that is left out could be the very one that kube-scheduler would choose.
    if is_exclusive:
        wants_all = demand.preference is NodePreference.SOME_NODES
    else:
        wants_all = any(map(demand.may_be_refused_on, one_of_each_config))
    if wants_all or len(names) <= ALWAYS_ASKED:
        verdicts |= {name: view.verdict(pod, name) for name in known}
    elif is_exclusive:
        _ask_the_most_promising(view, pod, known, answers)
    else:
        verdicts |= dict.fromkeys(known)
        short = map(demand.requests.get("cpu", 0).__gt__, map(attrgetter("headroom"), view.all_expected(known)))
        verdicts |= {name: view.verdict(pod, name) for name in compress(known, short)}  # only these can starve it
    return answers


def _ask_the_most_promising(view: ClusterView, pod: ClusterPod, names: Sequence[str], answers: _Answers) -> None:
    demand = pod.demand
    size = max(1, *(each.resources.cpu_request // 1000 for each in demand.pod.containers.values()))
    packs, dry_runs, has_passed, has_clean = demand.preference is NodePreference.NONE, 0, False, False
    for turn in _in_turns(view, names, demand, size, answers.drawbacks):
        for name, node in turn:
            verdict = None if demand.claims else node.remembered(demand)
            if verdict is None:
                has_little_hope = not node.free_counts >> size or dry_runs >= ALWAYS_ASKED
                if dry_runs >= ENOUGH_DRY_RUNS and (has_clean or (has_passed and has_little_hope)):
                    return
                verdict, dry_runs = view.verdict(pod, name), dry_runs + 1
            answers.verdicts[name] = verdict
            has_passed, has_clean = has_passed or not verdict.refusal, has_clean or verdict.is_clean
            if packs and verdict.is_clean and not node.keeps_cpus:  # by their counts, later ones fit no tighter
                return
        if has_clean:
            return


def _in_turns(
    view: ClusterView, names: Sequence[str], demand: Demand, size: int, against: Mapping[str, Drawbacks]
) -> Iterator[list[tuple[str, ExpectedNode]]]:
    """Yields those with a NUMA node that fits, from ALWAYS_ASKED nodes at a time, and last all the others."""
    names = sorted(names, key=against.__getitem__) if against else names
    crowded: list[tuple[str, ExpectedNode]] = []
    packs = demand.preference is NodePreference.NONE  # otherwise kube-scheduler's own order takes the zones in turn

    def promise(offer: tuple[str, ExpectedNode]) -> tuple[Drawbacks, bool, int]:
        name, node = offer
        fits = node.free_counts >> size  # the lowest bit is the tightest NUMA node that fits
        return against.get(name, ()), node.keeps_cpus and not demand.devices, packs * (fits & -fits)

    for start in range(0, len(names), ALWAYS_ASKED):
        some = names[start : start + ALWAYS_ASKED]
        offers = list(zip(some, view.all_expected(some), strict=True))
        crowded += (each for each in offers if not each[1].free_counts >> size)
        yield sorted((each for each in offers if each[1].free_counts >> size), key=promise)
    yield crowded
