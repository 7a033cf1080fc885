"""Finds moves that would even out the measured load of the NUMA nodes, and in auto mode has the manager make them."""

import logging
from collections.abc import Mapping
from typing import NamedTuple

from numapin.errors import Refusal
from numapin.manager.cache import ContainerEntry
from numapin.manager.manager import ResourceManager
from numapin.model.ledger import Owner
from numapin.monitor.move_finder import MoveFinder
from numapin.monitor.node_loads import Measurement, NodeLoad, node_id, node_loads
from numapin.scheduling import Balancer, Method, Move, Placement, Usage, best_moves, imbalance, possible_moves
from numapin.scheduling.balancer import gains
from numapin.scheduling.moves import Step

log = logging.getLogger(__name__)

_MOST_PROPOSALS = 5


class Balance(NamedTuple):
    loads: Mapping[int, NodeLoad]
    imbalance: float
    """0 while every NUMA node is below the load floor."""
    advice: tuple[Step, ...]
    """Alternatives, best first."""

    @property
    def cpu_loads(self) -> dict[int, float]:
        return {node: load.cpu_share for node, load in self.loads.items()}


class Rebalancer:
    def __init__(self, manager: ResourceManager) -> None:
        self._manager = manager
        self._balancer = Balancer()
        self._moved_at: dict[Owner, float] = {}
        self._last_advised: tuple[str, ...] = ()
        # The candidates of the last search, by workload name. They are kept while a move is under way.
        self._usage = Usage()
        self._entries: Mapping[str, ContainerEntry] = {}

    @property
    def moving(self) -> dict[str, Placement]:
        """By container id. Each counts on both nodes, and holds up further moves, until its cgroup shows the move."""
        placements = ((name, workload.placement) for name, workload in self._usage.workloads.items())
        return {self._entries[name].container.id: placement for name, placement in placements if placement.target}

    def round(self, measured: Measurement, now: float) -> Balance:
        manager, settings = self._manager, self._manager.plan.config.rebalance
        self._follow_settings()
        self._finish_moves(measured)
        self._moved_at = {who: at for who, at in self._moved_at.items() if now - at < settings.cooldown_seconds}
        loads = node_loads(manager.plan, manager.containers(), measured, self.moving)
        zones = [load.stats for load in loads.values()]
        # The measure is relative, so on an idle node a few millicores would make it large.
        busy = any(load.highest_share >= settings.load_floor for load in loads.values())
        before = imbalance(zones) if busy else 0.0
        if self.moving:
            return Balance(loads, before, ())
        if before <= settings.threshold or not manager.pinning_enabled:
            self._balancer.reset()
            return Balance(loads, before, ())

        self._usage = Usage(zones)
        self._entries, rules = MoveFinder(manager, loads, measured, resting=self._moved_at).describe(self._usage)
        moves = list(possible_moves(self._usage, rules))
        ranked = best_moves(zones, moves, _MOST_PROPOSALS, settings.method, self._balancer.weights)
        advice = tuple(Step.of(move, before, after) for move, after in ranked if gains(before, after, settings.margin))
        if due := self._balancer.round(zones, moves):
            step = Step.of(due.move, before, due.imbalance)
            if settings.mode == "auto":
                self._make(step, due.move, now)
            elif self._last_advised != (names := (due.move.workload, due.move.target)):
                self._last_advised = names
                log.info("advised: %s", step)
        return Balance(loads, before, () if self.moving else advice)

    def _follow_settings(self) -> None:
        config = self._manager.plan.config
        settings = config.rebalance
        wanted = Balancer(
            settings.threshold, settings.margin, settings.hold, Method(settings.method), self._manager.plan.weights
        )
        if wanted != self._balancer:
            self._balancer = wanted

    def _finish_moves(self, measured: Measurement) -> None:
        for name, workload in list(self._usage.workloads.items()):
            target = workload.placement.target
            if target and not self._is_under_way(self._entries[name].container.id, node_id(target), measured):
                self._usage.finish_move(name)

    def _is_under_way(self, container_id: str, node: int, measured: Measurement) -> bool:
        entry, target = self._manager.container(container_id), self._manager.plan.machine.cpus_of(1 << node)
        if entry is None or entry.desired.cpus & ~target:
            return False  # it has stopped, or has been placed anew
        return entry.pending or bool(measured.cpus.get(container_id, 0) & ~target)

    def _make(self, step: Step, move: Move, now: float) -> None:
        bundle = {name: self._entries[name] for name in (move.workload, *move.companions)}
        # Also after a refusal, so that the runner-up gets its turn.
        self._moved_at |= {entry.owner: now for entry in bundle.values()}
        try:
            self._manager.move([entry.container.id for entry in bundle.values()], node_id(move.target))
        except Refusal as refusal:
            log.warning("cannot move %s to %s: %s", step.workload, step.target, refusal)
            return
        for name in bundle:
            self._usage.begin_move(name, move.target)
        log.info("rebalancing: %s", step)
