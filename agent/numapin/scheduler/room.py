"""Which pods to evict for a pod that only fragmentation keeps waiting. The scheduler acts on it; `rebalance` shows it.

A pod may be evicted if a controller replaces it, its budget allows it, and either its priority is lower or it is
`movable` and fits somewhere afterwards. Every set of pods is checked by running the node's policy without them.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from numapin.cluster.fit import stock_misfit
from numapin.cluster.needs import CPU, MEMORY
from numapin.cluster.nodes import Node
from numapin.scheduler.budgets import Budget, exceeded
from numapin.scheduler.holds import CRITICAL_PRIORITY
from numapin.scheduler.pods import ClusterPod
from numapin.scheduler.view import ClusterView
from numapin.scheduling import topsis_scores
from numapin.scheduling.topsis import best_first

MOST_NODES = 20  # that are compared for one waiting pod
_WEIGHTS = (-4, -4, -2, -1)  # of the pods evicted, those that then fit nowhere, their CPUs and their memory
_NOT_REPLACED = ("", "DaemonSet", "Node")  # no controller, or one that would put the pod on the same node

Pods = tuple[ClusterPod, ...]


class Victim(NamedTuple):
    pod: ClusterPod
    target: str | None
    """A node where its replacement would fit."""


class Room(NamedTuple):
    pod: ClusterPod
    node: str
    victims: tuple[Victim, ...]
    forbidden_by: tuple[str, ...] = ()
    """The budgets in the way. Such a plan is only for telling."""

    @property
    def evicted(self) -> Pods:
        return tuple(victim.pod for victim in self.victims)

    def cost(self) -> tuple[int, int, int, int]:
        requests = _requests(self.evicted)
        return len(self.victims), sum(not victim.target for victim in self.victims), requests[CPU], requests[MEMORY]


def is_evictable(pod: ClusterPod) -> bool:
    is_replaced = pod.controller not in _NOT_REPLACED
    return bool(pod.node) and is_replaced and not pod.terminating and pod.priority < CRITICAL_PRIORITY


def may_have_room_made(pod: ClusterPod) -> bool:
    """kube-scheduler chooses a claim's NUMA node, so room made for one might be in the wrong place."""
    return pod.may_preempt and not pod.terminating and not pod.claims


def may_make_way(victim: ClusterPod, pod: ClusterPod, moved: Collection[str] = ()) -> bool:
    """`moved` has the uids of the controllers whose pods have had to move lately."""
    if not is_evictable(victim) or victim.claims or not victim.demand.may_be_exclusive:
        return False
    is_movable = victim.movable and victim.controller_uid not in (pod.controller_uid, *moved)
    return victim.priority < pod.priority or is_movable


def fits_without(view: ClusterView, pod: ClusterPod, name: str, victims: Iterable[ClusterPod] = ()) -> bool:
    return not view.refusal(pod, name, _gone(view, name, victims))


class Planner:
    """It books pods on the view while it works, so the view must be its own."""

    def __init__(
        self, view: ClusterView, nodes: Iterable[Node], budgets: Sequence[Budget], moved: Collection[str] = ()
    ) -> None:
        self._view = view
        self._nodes = {node.name: node for node in sorted(nodes, key=lambda node: node.name)}
        self._budgets = budgets
        self._moved = moved

    def rooms(self, waiting: Iterable[ClusterPod]) -> Iterator[Room]:
        """Highest priority first. Each plan leaves alone the nodes and the budgets that the earlier ones use."""
        hopeless = set()
        for pod in sorted(waiting, key=lambda pod: (-pod.priority, pod.created, pod.name)):
            if (pod.demand, pod.may_preempt) in hopeless or not (room := self.room(pod, self._nodes)):
                hopeless.add((pod.demand, pod.may_preempt))
                continue
            yield room
            if not room.forbidden_by:
                used = {room.node, *(victim.target for victim in room.victims)}
                self._nodes = {name: node for name, node in self._nodes.items() if name not in used}
                self._budgets = [budget.after(room.evicted) for budget in self._budgets]

    def room(self, pod: ClusterPod, candidates: Collection[str]) -> Room | None:
        """None also if the pod has room, or will have once the terminating pods are gone."""
        if not may_have_room_made(pod):
            return None
        feasible = [name for name in self._nodes if name in candidates and self._passes_stock_filters(pod, name)]
        if any(fits_without(self._view, pod, name) for name in feasible):
            return None
        if room := self._cheapest(pod, feasible, self._budgets):
            return room
        room = self._cheapest(pod, feasible, ()) if self._budgets else None
        forbidden_by = exceeded(self._budgets, room.evicted) if room else ()
        return room._replace(forbidden_by=forbidden_by) if room else None

    def _cheapest(self, pod: ClusterPod, names: Sequence[str], budgets: Sequence[Budget]) -> Room | None:
        """As in kube-scheduler's preemption, the highest priority among the victims counts before all else."""
        by_node = filter(None, (self._rooms_on(pod, name, budgets) for name in names))
        rooms = [room for found in islice(by_node, MOST_NODES) for room in found]
        if not rooms:
            return None
        lowest = min(map(_highest_priority, rooms))
        rooms = [room for room in rooms if _highest_priority(room) == lowest]
        scores = topsis_scores([room.cost() for room in rooms], _WEIGHTS)
        return rooms[next(best_first(scores, lambda index: index))]

    def _rooms_on(self, pod: ClusterPod, name: str, budgets: Sequence[Budget]) -> list[Room]:
        """The small sets that would do, of pods whose priority is as low as it can be on this node."""
        eligible = [each for each in self._view.pods_on(name) if may_make_way(each, pod, self._moved)]
        eligible.sort(key=_size, reverse=True)
        for ceiling in sorted({each.priority for each in eligible}):
            pods = [each for each in eligible if each.priority <= ceiling]
            if not fits_without(self._view, pod, name, pods):
                continue
            rooms = [self._room_from(pod, name, group, budgets) for group in self._by_zone(name, pods)]
            if not any(rooms) or len(pod.needs.containers) > 1:  # it may need pods from several NUMA nodes
                rooms.append(self._room_from(pod, name, pods, budgets))
            if any(rooms):
                return list(filter(None, rooms))
        return []

    def _by_zone(self, name: str, pods: Sequence[ClusterPod]) -> Iterator[Sequence[ClusterPod]]:
        """Those that hold CPUs on each NUMA node, unless that is all of them."""
        state = self._view.state(name)
        assert state
        left = (self._view.state(name, [pod.uid]) for pod in pods)
        freed = [state.ledger.exclusive & ~each.ledger.exclusive for each in left if each]
        for zone in state.plan.machine.cpu_nodes:
            group = [pod for pod, cpus in zip(pods, freed, strict=True) if cpus & zone.cpus]
            if 0 < len(group) < len(pods):
                yield group

    def _room_from(
        self, pod: ClusterPod, name: str, group: Sequence[ClusterPod], budgets: Sequence[Budget]
    ) -> Room | None:
        while victims := self._fewest(pod, name, group, budgets):
            room = Room(pod, name, self._placed(pod, name, victims))
            stranded = [each for each, target in room.victims if not target and each.priority >= pod.priority]
            if not stranded:
                return room
            group = [each for each in group if each not in stranded]
        return None

    def _fewest(self, pod: ClusterPod, name: str, group: Sequence[ClusterPod], budgets: Sequence[Budget]) -> Pods:
        """Of a group that is sorted largest first: spares the smallest, then trades each victim for a smaller pod."""

        def will_do(victims: Pods) -> bool:
            return not exceeded(budgets, victims) and fits_without(self._view, pod, name, victims)

        victims: Pods = ()
        for each in group:
            if not exceeded(budgets, (*victims, each)):
                victims += (each,)
        if not will_do(victims):
            return ()
        for each in reversed(victims):
            if will_do(others := _but(each, victims)):
                victims = others
        for each in victims:
            smaller = [other for other in reversed(group) if _size(other) < _size(each) and other not in victims]
            victims = next(filter(will_do, ((*_but(each, victims), other) for other in smaller)), victims)
        return victims

    def _placed(self, pod: ClusterPod, name: str, victims: Pods) -> tuple[Victim, ...]:
        """Books the pod, and then each victim's replacement on the first node where it fits cleanly."""
        view, placed, booked = self._view, [], [pod.uid]
        view.assume(pod, name, 0)
        for victim in sorted(victims, key=lambda each: (each.priority, _size(each)), reverse=True):
            uid = f"after {victim.uid}"
            replacement = victim._replace(uid=uid, uid_on_node=uid, node="")
            # One with volumes or affinity is known to suit only the node that it is on.
            names = [name] if victim.unchecked else self._nodes
            target = next((each for each in names if self._suits(replacement, each, victims)), None)
            if target:
                view.assume(replacement, target, 0)
                booked.append(uid)
            placed.append(Victim(victim, target))
        for uid in booked:
            view.forget(uid)
        return tuple(placed)

    def _suits(self, pod: ClusterPod, name: str, victims: Pods) -> bool:
        if not self._passes_stock_filters(pod, name, victims):
            return False
        verdict = self._view.verdict(pod, name, _gone(self._view, name, victims))
        return not (verdict.refusal or verdict.flaws.starved or verdict.flaws.misaligned)

    def _passes_stock_filters(self, pod: ClusterPod, name: str, victims: Pods = ()) -> bool:
        """Only the totals, the taints and the node selector."""
        gone = _gone(self._view, name, victims)
        booked: Mapping[str, int] = _requests(each for each in self._view.pods_on(name) if each.uid not in gone)
        return not stock_misfit(pod.needs, replace(self._nodes[name], booked=booked))


def _gone(view: ClusterView, name: str, victims: Iterable[ClusterPod]) -> set[str]:
    leaving = {each.uid for each in view.pods_on(name) if each.terminating}
    return leaving | {each.uid for each in victims if each.node == name}


def _highest_priority(room: Room) -> int:
    return max(pod.priority for pod in room.evicted)


def _but(pod: ClusterPod, pods: Pods) -> Pods:
    return tuple(each for each in pods if each is not pod)


def _size(pod: ClusterPod) -> tuple[int, int]:
    requests = dict(pod.needs.requests)
    return requests.get(CPU, 0), requests.get(MEMORY, 0)


def _requests(pods: Iterable[ClusterPod]) -> Counter[str]:
    total = Counter[str]()
    for pod in pods:
        total.update(dict(pod.needs.requests))
    return total
