"""The node's state, and its only writer.

All that changes the ledger, the pools or the mode goes through `State.apply`. It works out the next state, stores it,
and only then makes it the present one. So a change that fails has changed nothing, and needs no undoing.
"""

import logging
from collections.abc import Callable, Iterable, Sequence

from numapin.config.keys import Config
from numapin.errors import StoreError
from numapin.manager.ports import GuardTable, Store
from numapin.manager.updates import Updates
from numapin.model.ledger import Owner
from numapin.placement.model import Allocation
from numapin.placement.node import Change, NodeState, OtherPool, Reallocation, Unassign, WiderMemory
from numapin.placement.pools import SharedPool, SharedPools

log = logging.getLogger(__name__)


class State:
    def __init__(
        self,
        node: NodeState,
        store: Store,
        guard: GuardTable | None,
        updates: Updates,
        on_resize: Callable[[SharedPools], None],
    ) -> None:
        """`on_resize` hears that grants have changed the shared pools, and is given the pools as they were."""
        self._guard = guard
        self._node = node
        self._store = store
        self._updates = updates
        self._on_resize = on_resize
        self._store_lags = False

    @property
    def node(self) -> NodeState:
        return self._node

    @property
    def store_lags(self) -> bool:
        """A write has failed. The store only ever lags by what can be found out again."""
        return self._store_lags

    def apply(self, *changes: Change, must_be_stored: bool = False) -> None:
        """All of them or none. What must be stored raises StoreError if it cannot be; the rest is stored later."""
        before = after = self._node
        placed: list[Allocation | WiderMemory | OtherPool] = []
        for change in changes:
            after = after.after(change)
            if isinstance(change, WiderMemory | OtherPool):
                placed.append(change)
            for allocation in _allocations_in(change):
                placed.append(allocation)
                must_be_stored |= allocation.must_be_stored
        if self._guard and must_be_stored and after.ledger.exclusive & ~before.ledger.exclusive:
            self._store_with_table(self._guard, after)
        elif after.ledger is not before.ledger or after.plan is not before.plan or after.mode is not before.mode:
            self._save(after, must_be_stored)
        self._node = after
        try:
            if self._guard:
                _tell(self._guard, changes)
            self._repin(before, placed)
        except Exception:
            log.exception("cannot tell which containers a change affects; looking at all of them")
            self.repin_all()

    def repin_all(self) -> None:
        """Tells `Updates` what every container should have, for when an exception has cut a change short."""
        for of_pod in self._node.allocations.values():
            for allocation in of_pod.values():
                self._updates.desire([allocation.request.container.id], self._node.pinning_of(allocation))

    def repin_machine_pool(self) -> None:
        """For its members that were carried over to a new plan."""
        self._repin_pool(self._node.pools.layout.machine)
        self._repin_owners(self._node.loans.borrowers)

    def store_all(self) -> None:
        try:
            self._store.save_config(_config_to_store(self._node))
            self._store.save(self._node.ledger)
            self._store_lags = False
        except StoreError as error:
            self._note_failure(error)

    def _store_with_table(self, guard: GuardTable, after: NodeState) -> None:
        """The guard must never act on a grant that the ledger lacks, nor the ledger keep one that is refused."""
        is_stored = False
        try:
            with guard.recording(after):
                self._save(after, must_be_stored=True)
                is_stored = True
        except StoreError:
            if is_stored:
                self._save_back()
            raise

    def _save(self, after: NodeState, must_be_stored: bool) -> None:
        """The ledger comes first, since a refused configuration in the store would be in force after a restart."""
        before, is_half_stored = self._node, False
        try:
            if after.ledger is not before.ledger:
                self._store.save(after.ledger)
                is_half_stored = True
            if _config_to_store(after) is not _config_to_store(before):
                self._store.save_config(_config_to_store(after))
        except StoreError as error:
            self._note_failure(error)
            if must_be_stored:
                if is_half_stored:
                    self._save_back()
                raise

    def _save_back(self) -> None:
        try:
            self._store.save(self._node.ledger)
        except StoreError as error:
            self._note_failure(error)

    def _repin(self, before: NodeState, placed: Sequence[Allocation | WiderMemory | OtherPool]) -> None:
        """Tells `Updates` what the changed containers should have now."""
        node, pools = self._node, self._node.pools
        is_resized = node.ledger.exclusive != before.ledger.exclusive or pools.overflows != before.pools.overflows
        if is_resized and pools.layout is before.pools.layout:
            for pool in pools.resized_since(before.pools):
                self._repin_pool(pool)
            for member in pools.moved_since(before.pools):
                self._updates.desire([member.id], pools.pinning_of(member))
            self._on_resize(before.pools)
        owners = [each.request.owner if isinstance(each, Allocation) else each.owner for each in placed]
        if node.ledger is not before.ledger and node.ledger.instances:
            for instance in node.ledger.instances_changed_since(before.ledger):
                owners += (member.owner for member in node.ledger.members_of(instance.id))
        owners += node.borrowers_changed_since(before)
        self._repin_owners(owners)

    def _repin_pool(self, pool: SharedPool) -> None:
        for container_ids, pinning in self._node.pools.pinnings_in(pool):
            self._updates.desire(container_ids, pinning)

    def _repin_owners(self, owners: Iterable[Owner]) -> None:
        for allocation in filter(None, map(self._node.allocation_of, owners)):
            self._updates.desire([allocation.request.container.id], self._node.pinning_of(allocation))

    def _note_failure(self, error: StoreError) -> None:
        if not self._store_lags:
            log.error("no CPUs can be granted until the store can be written", extra={"cause": str(error)})
        self._store_lags = True


def _tell(guard: GuardTable, changes: Sequence[Change]) -> None:
    for change in changes:
        if isinstance(change, Unassign):
            guard.stopped(change.owner)
        for allocation in _allocations_in(change):
            guard.placed(allocation)


def _allocations_in(change: Change) -> Sequence[Allocation]:
    if isinstance(change, Allocation):
        return (change,)
    return change.allocations if isinstance(change, Reallocation) else ()


def _config_to_store(node: NodeState) -> Config | None:
    """A released node keeps none: a later install, perhaps one that only observes, must not start out with it."""
    return None if node.mode.released else node.plan.config
