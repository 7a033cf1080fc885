"""Finds moves that would even out the measured load of the NUMA nodes, and in auto mode has the manager make them."""

import logging
from collections.abc import Mapping
from typing import NamedTuple

from numapin.errors import Refusal
from numapin.manager.manager import ResourceManager
from numapin.policy.ledger import Owner
from numapin.policy.shared import score_weights
from numapin.rebalance.loads import Measurement, NodeLoad, Transit, node_loads
from numapin.rebalance.move_finder import Bundle, MoveFinder
from numapin.scheduling import Balancer, Method, ScoredMove, best_moves, imbalance
from numapin.scheduling.balancer import gains

log = logging.getLogger(__name__)

_MOST_PROPOSALS = 5


class Proposal(NamedTuple):
    workload: str
    source: str
    target: str
    before: float
    after: float
    """The imbalance."""

    def __str__(self) -> str:
        return (
            f"move {self.workload} from {self.source} to {self.target}: "
            f"the imbalance falls from {self.before:.2f} to {self.after:.2f}"
        )


class Balance(NamedTuple):
    loads: Mapping[int, NodeLoad]
    imbalance: float
    advice: tuple[Proposal, ...]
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
        self.moving: dict[str, Transit] = {}
        """By container id. Each counts on both nodes, and holds up further moves, until its cgroup shows the move."""

    def round(self, measured: Measurement, now: float) -> Balance:
        manager, settings = self._manager, self._manager.plan.config.rebalance
        self._follow_settings()
        self.moving = {name: way for name, way in self.moving.items() if self._is_under_way(name, way, measured)}
        self._moved_at = {who: at for who, at in self._moved_at.items() if now - at < settings.cooldown_seconds}
        loads = node_loads(manager.plan, manager.containers(), measured, self.moving)
        zones = [load.stats for load in loads.values()]
        before = imbalance(zones)
        if self.moving:
            return Balance(loads, before, ())
        busy = any(load.highest_share >= settings.load_floor for load in loads.values())
        if before <= settings.threshold or not busy or not manager.pinning_enabled:
            self._balancer.reset()
            return Balance(loads, before, ())

        options = MoveFinder(manager, loads, measured, resting=self._moved_at).find()
        ranked = best_moves(zones, options, _MOST_PROPOSALS, settings.method, self._balancer.weights)
        advice = tuple(_proposal(each, before) for each in ranked if gains(before, each.imbalance, settings.margin))
        due = self._balancer.round(zones, options)
        if due and settings.mode == "auto":
            self._make(_proposal(due, before), *options[due.move], now)
        elif due and self._last_advised != (names := (due.move.workload, due.move.target)):
            self._last_advised = names
            log.info("advised: %s", _proposal(due, before))
        return Balance(loads, before, () if self.moving else advice)

    def _follow_settings(self) -> None:
        config = self._manager.plan.config
        settings = config.rebalance
        wanted = Balancer(
            settings.threshold, settings.margin, settings.hold, Method(settings.method), score_weights(config)
        )
        if wanted != self._balancer:
            self._balancer = wanted

    def _is_under_way(self, container_id: str, way: Transit, measured: Measurement) -> bool:
        entry, target = self._manager.container(container_id), self._manager.plan.machine.cpus_of(1 << way.target)
        if entry is None or entry.desired.cpus & ~target:
            return False  # it has stopped, or has been placed anew
        return entry.pending or bool(measured.cpus.get(container_id, 0) & ~target)

    def _make(self, proposal: Proposal, bundle: Bundle, way: Transit, now: float) -> None:
        ids = [entry.container.id for entry in bundle]
        # Also after a refusal, so that the runner-up gets its turn.
        self._moved_at |= {entry.owner: now for entry in bundle}
        try:
            self._manager.move(ids, way.target)
        except Refusal as refusal:
            log.warning("cannot move %s to %s: %s", proposal.workload, proposal.target, refusal)
            return
        self.moving = dict.fromkeys(ids, way)
        log.info("rebalancing: %s", proposal)


def _proposal(scored: ScoredMove, before: float) -> Proposal:
    move = scored.move
    workload = " with ".join(filter(None, (move.workload, ", ".join(move.companions))))
    return Proposal(workload, move.source, move.target, before, scored.imbalance)
