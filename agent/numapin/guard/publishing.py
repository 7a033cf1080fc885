"""Keeps the guard's table in step with the node. This runs in the agent.

A CPU leaves the table's fallback before the reply that grants it, and returns only when its owner has stopped or has
been told to leave it. A grant enters the table only once it is stored. Only the rows that change are worked out again.
"""

import asyncio
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from operator import attrgetter
from typing import NamedTuple

from numapin.config.keys import Config
from numapin.errors import StoreError
from numapin.guard.table import Row, boot_id, encode, encode_owner, owner_key, table_path
from numapin.host.cpusets import PARTITION
from numapin.host.paths import HostPaths
from numapin.manager.ports import MEMBER, Snapshot
from numapin.model.ledger import Owner
from numapin.model.workloads import Pinning, Qos
from numapin.nri import replies
from numapin.nri.reading import CPUS_VARIABLE, MEMS_VARIABLE
from numapin.periodic import periodic
from numapin.placement import Allocation, NodeState
from numapin.placement.grants import binds_memory
from numapin.placement.host_settings import process_settings
from numapin.problems import Problem, ProblemKind
from numapin.topology.cpuset import format_cpulist, union

log = logging.getLogger(__name__)


_BUSY_SECONDS, _IDLE_SECONDS = 1, 60
_ALWAYS_STARTS = "kube-system"  # the agent may need its pods, such as the network's, in order to return
_STOPPED_SHARERS = 128  # no snapshot says that a pod without a grant has ended, so the latest ones stay listed


class _Entry(NamedTuple):
    allocation: Allocation
    pinning: Pinning
    partition: str
    encoded: str


class _Rows(NamedTuple):
    """The table's owners on one state of the node, with what tells the rows that another state outdates."""

    node: NodeState | None = None
    partitions: Mapping[str, str] = {}
    entries: dict[Owner, _Entry] = {}  # noqa: RUF012
    waiting: set[Owner] = set()  # noqa: RUF012
    """Owners whose adjustment is unknown, as when they have not run since the agent started."""
    dependent: set[Owner] = set()  # noqa: RUF012
    """Mixed and stopped owners, whose rows follow others' grants."""
    containers: dict[str, Owner] = {}  # noqa: RUF012
    leaving: Mapping[str, int] = {}
    """By container id: CPUs that it no longer owns, but may still run on."""

    def after(self, node: NodeState, partitions: Mapping[str, str], touched: set[Owner]) -> "_Rows":
        """`touched` has the owners that have been placed or have stopped since."""
        entries, waiting, dependent = self.entries.copy(), self.waiting.copy(), self.dependent.copy()
        containers, leaving = self.containers.copy(), dict(self.leaving)
        was = self.node or node
        is_reconfigured = was.pools.layout is not node.pools.layout and was.plan.config is not node.plan.config
        for owner in sorted(self._outdated(node, partitions) | touched):
            old, running = entries.get(owner), node.allocation_of(owner)
            is_granted, known = owner in node.ledger.containers, old if running or not is_reconfigured else None
            new = _next_entry(node, owner, known, partitions) if is_granted else None
            waiting.discard(owner)
            dependent.discard(owner)
            if old:
                containers.pop(old.allocation.request.container.id, None)
                if running and (lost := old.allocation.own_cpus & ~running.own_cpus):
                    leaving[running.request.container.id] = leaving.get(running.request.container.id, 0) | lost
            if new:
                entries[owner], containers[new.allocation.request.container.id] = new, owner
                dependent.update([owner] if running is None or running.member else ())
            else:
                entries.pop(owner, None)
                waiting.update([owner] if is_granted else ())
        return _Rows(node, partitions, entries, waiting, dependent, containers, leaving)

    def _outdated(self, node: NodeState, partitions: Mapping[str, str]) -> set[Owner]:
        now = node.ledger
        if self.node is None or self.node.pools.layout is not node.pools.layout:  # as after Synchronize
            return {*now.containers, *self.entries, *self.waiting}
        then = self.node.ledger
        owners = set(now.containers.changed_since(then.containers))
        owners.update(grant.owner for each in now.instances_changed_since(then) for grant in now.members_of(each.id))
        owners.update(
            filter(None, (self.containers.get(name) for name, _ in partitions.items() ^ self.partitions.items()))
        )
        if (now.exclusive, now.claims) != (then.exclusive, then.claims) or now.instances is not then.instances:
            owners |= self.dependent
        return owners


class TableWriter:
    def __init__(self, paths: HostPaths, *, refuse: bool = True) -> None:
        self._refuse = refuse
        self._path = table_path(paths)
        self._draft = self._path.with_suffix(".draft")
        self._boot = boot_id(paths)
        self._rows = _Rows()
        self._sharing: dict[Owner, str] = {}
        """The keys of the containers that look like owners to the guard, but merely share. The oldest is first."""
        self._touched: set[Owner] = set()
        self._config: Config | None = None
        self._is_behind = False
        self._written: bytes | None = None
        self._error: str | None = None
        self._needs_check = asyncio.Event()
        self.changed = asyncio.Event()
        """Set whenever `content` changes."""

    def problems(self) -> list[Problem]:
        return ProblemKind.STORE.cases(self._error)

    @property
    def content(self) -> bytes | None:
        """Empty while the node pins nothing, and None while the table is unknown."""
        return self._written

    @contextmanager
    def recording(self, node: NodeState) -> Iterator[None]:
        """Drafts the table, and puts it in place if the block succeeds. Raises StoreError, having changed nothing."""
        rows = self._rows.after(node, self._rows.partitions, self._touched)
        with self._replacing(self._content(node, rows)):
            yield
        self._rows = rows

    def placed(self, allocation: Allocation) -> None:
        request = allocation.request
        if allocation.grant:
            self._touched.add(request.owner)
            self._is_behind = True
        if request.sandbox.qos is not Qos.GUARANTEED:
            return
        shown, claims = request.container.resources.cpu_request, request.container.claim_tokens
        was_listed = self._sharing.pop(request.owner, None)
        if is_listed := shown and not shown % 1000 and not (allocation.grant or allocation.degraded or claims):
            self._sharing[request.owner] = owner_key(*request.owner)
        self._is_behind |= bool(is_listed) != bool(was_listed)

    def stopped(self, owner: Owner) -> None:
        if owner in self._rows.entries:
            self._touched.add(owner)

    def publish(self, snapshot: Snapshot) -> None:
        node, last = snapshot.node, self._rows.node
        is_same = (
            last and node.ledger is last.ledger and node.pools.layout is last.pools.layout and node.mode == last.mode
        )
        is_same = is_same and node.plan.config is self._config and snapshot.partitions is self._rows.partitions
        if self._is_behind or not is_same:
            self._forget_stopped_sharers(node)
            self._rows, self._is_behind = self._rows.after(node, snapshot.partitions, self._touched), False
            self._touched.clear()
            self._follow(node)

    async def run(self, snapshot: Callable[[], Snapshot]) -> None:
        await periodic(
            lambda: self.check(snapshot()), lambda: _BUSY_SECONDS if self._is_busy else _IDLE_SECONDS, self._needs_check
        )

    def check(self, snapshot: Snapshot) -> None:
        """Gives back the CPUs that their owners have left, and replaces a table that is missing or has failed."""
        before = self._rows.leaving
        self._rows = self._rows._replace(leaving={name: before[name] for name in before if name in snapshot.pending})
        try:
            if self._written:
                os.utime(self._path)  # the guard that the runtime started stands down without this sign of life
        except OSError:
            self._written = None
        if self._rows.node and (self._error or self._written is None or self._rows.leaving != before):
            self._follow(self._rows.node)
        self._needs_check.clear()

    @property
    def _is_busy(self) -> bool:
        return bool(self._error or self._rows.leaving)

    def _forget_stopped_sharers(self, node: NodeState) -> None:
        """Under a new configuration, any of them may be due CPUs."""
        kept, self._config = _STOPPED_SHARERS if node.plan.config is self._config else 0, node.plan.config
        if len(self._sharing) > kept:
            stopped = [owner for owner in self._sharing if not node.allocation_of(owner)]
            for owner in stopped[: max(0, len(stopped) - kept)]:
                del self._sharing[owner]

    def _follow(self, node: NodeState) -> None:
        """For a change that cannot be refused. An outdated table could give a container CPUs that are another's."""
        content = self._content(node, self._rows)
        try:
            with self._replacing(content):
                pass
        except StoreError:
            if content != self._written:
                self._overwrite(content, self._content(node, _Rows(leaving=self._rows.leaving)))
        if self._is_busy:
            self._needs_check.set()

    def _overwrite(self, *choices: bytes) -> None:
        """Writes the first that fits into the file's own blocks, which a full disk allows. Failing that, deletes it."""
        for content in filter(None, choices):
            with suppress(OSError):
                with self._path.open("r+b") as file:
                    file.write(content.ljust(self._path.stat().st_size))
                return self._note_written(content)
        with suppress(OSError):
            self._path.unlink()
        return self._note_written(None)

    def _content(self, node: NodeState, rows: _Rows) -> bytes:
        if not node.offering:
            return b""
        shared, config = node.pools.cpus(node.pools.layout.machine), node.plan.config
        cpus = shared & ~union(rows.leaving.values()) or shared
        return encode(
            self._boot,
            Row(format_cpulist(cpus), format_cpulist(node.plan.machine.memory_nodes), 0, {}),
            tuple(dict.fromkeys((_ALWAYS_STARTS, *config.reserved_namespaces))) if self._refuse else ("*",),
            map(attrgetter("encoded"), rows.entries.values()),
            sorted(owner_key(*owner) for owner in rows.waiting),
            sorted(self._sharing.values()) if rows.node else (),
            prefers_shared=config.prefer_shared_cpus,
        )

    @contextmanager
    def _replacing(self, content: bytes) -> Iterator[None]:
        """Empty content deletes the table. After a failure even the same content is written, to see if that is over."""
        if content == self._written and not self._error:
            yield
            return
        try:
            if content:
                if not self._written:
                    self._path.parent.mkdir(parents=True, exist_ok=True)
                self._draft.write_bytes(content)
            yield
            if content:
                self._draft.replace(self._path)
            else:
                self._path.unlink(missing_ok=True)
        except Exception as error:
            with suppress(OSError):
                self._draft.unlink()
            if not isinstance(error, OSError):
                raise
            message = f"cannot write the guard's table {self._path}: {error.strerror}; check its mount"
            if message != self._error:
                log.error("no CPUs can be granted", extra={"cause": message})
            self._error = message
            self._needs_check.set()
            raise StoreError(message) from error
        self._error = None
        self._note_written(content)

    def _note_written(self, content: bytes | None) -> None:
        self._written = content
        self.changed.set()


def _next_entry(node: NodeState, owner: Owner, old: _Entry | None, partitions: Mapping[str, str]) -> _Entry | None:
    ledger, grant = node.ledger, node.ledger.containers[owner]
    if allocation := node.allocation_of(owner):
        partition, pinning = partitions.get(allocation.request.container.id, MEMBER), node.pinning_of(allocation)
        if old and old.allocation is allocation and (old.pinning, old.partition) == (pinning, partition):
            return old
        return _entry(node, allocation, pinning, grant.request, partition) if allocation.own_cpus else None
    # The container has stopped, and may restart. If it had a partition, only the agent can start it again:
    # its neighbours still list its CPUs, and its ancestors are no longer ready for a partition.
    if not old or old.allocation.grant != grant or old.partition != MEMBER:
        return None
    was, pools = old.allocation, node.pools
    if was.instance != ledger.instance_of(grant) or any(ledger.claims.get(claim.uid) != claim for claim in was.claims):
        return None
    cpus = was.own_cpus | old.pinning.cpus & pools.cpus(pools.layout.machine)
    return old if cpus == old.pinning.cpus else _entry(node, was, old.pinning._replace(cpus=cpus), grant.request)


def _entry(node: NodeState, allocation: Allocation, pinning: Pinning, request: int, partition: str = MEMBER) -> _Entry:
    # A row is for the next start. The running container may be bound, or not, only because that cannot change under it.
    everywhere = node.plan.machine.memory_nodes
    mems = allocation.own_mems and (allocation.own_mems if binds_memory(node, allocation.request) else everywhere)
    announced = {CPUS_VARIABLE: allocation.own_cpus, MEMS_VARIABLE: allocation.own_mems}
    env = {name: format_cpulist(mask) for name, mask in announced.items() if mask}
    unified = None if partition == MEMBER else {PARTITION: partition}
    policies = (
        replies.process_settings(process_settings(node, allocation))
        if allocation.request.options.asks_for_tuning
        else b""
    )
    # A reboot undoes host settings, and ends the instances of pools. Only the agent makes those again.
    needs_agent = unified or allocation.request.options.asks_for_tuning or allocation.instance or allocation.claims
    is_bound = mems not in (0, everywhere)
    survives_reboot = not (needs_agent or is_bound or node.plan.config.isolation.interrupts == "away")
    cpus = format_cpulist(pinning.cpus)
    row = Row(cpus, format_cpulist(mems), pinning.quota, env, request, unified, policies, survives_reboot)
    return _Entry(allocation, pinning, partition, encode_owner(owner_key(*allocation.request.owner), row))
