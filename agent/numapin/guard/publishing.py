"""Keeps the guard's table in step with the node. This runs in the agent.

A CPU leaves the table's fallback before the reply that grants it, and returns only when its owner has stopped or has
been told to leave it. The table is written only when its content changes, which a shared container never causes.
"""

import logging
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

from numapin.errors import StoreError
from numapin.guard.table import Row, boot_id, encode, encode_owner, owner_key, table_path
from numapin.host.cpusets import PARTITION
from numapin.host.paths import HostPaths
from numapin.manager.ports import MEMBER, Snapshot
from numapin.model.ledger import Owner
from numapin.model.workloads import Pinning
from numapin.nri import replies
from numapin.nri.reading import CPUS_VARIABLE, MEMS_VARIABLE
from numapin.periodic import periodic
from numapin.placement import Allocation, NodeState
from numapin.placement.host_settings import process_settings
from numapin.problems import Problem, ProblemKind
from numapin.topology.cpuset import format_cpulist, union

log = logging.getLogger(__name__)

_CHECK_SECONDS = 1
_ALWAYS_STARTS = "kube-system"  # the agent may need its pods, such as the network's, in order to return


class _Entry(NamedTuple):
    allocation: Allocation
    pinning: Pinning
    partition: str
    encoded: str


class TableWriter:
    def __init__(self, paths: HostPaths, *, refuse: bool = True) -> None:
        self._refuse = refuse
        self._path = table_path(paths)
        self._draft = self._path.with_suffix(".draft")
        self._boot = boot_id(paths)
        self._node: NodeState | None = None
        self._entries: dict[Owner, _Entry] = {}
        self._unlisted: list[Owner] = []
        """Owners whose containers have not run since the agent started, so that their adjustment is unknown."""
        self._leaving: dict[str, int] = {}
        """By container id: CPUs that it no longer owns, but may still run on."""
        self._written: bytes | None = None
        self._partitions: Mapping[str, str] = {}
        self._error: str | None = None

    def problems(self) -> list[Problem]:
        return ProblemKind.STORE.cases(self._error)

    def save(self, node: NodeState) -> None:
        """Raises StoreError, having changed nothing."""
        entries = self._entries_of(node)
        leaving = self._leaving.copy()
        for owner, old in self._entries.items():
            new = entries.get(owner)
            if new is not old and node.allocation_of(owner):
                container_id = old.allocation.request.container.id
                if lost := old.allocation.own_cpus & ~(new.allocation.own_cpus if new else 0):
                    leaving[container_id] = leaving.get(container_id, 0) | lost
        unlisted = [owner for owner in node.ledger.containers if owner not in entries]
        self._write(self._content(node, entries, unlisted, union(leaving.values())) if node.offering else b"")
        self._node, self._entries, self._leaving, self._unlisted = node, entries, leaving, unlisted

    @property
    def content(self) -> bytes | None:
        """Empty while the node pins nothing, and None while the table is unknown."""
        return self._written

    def publish(self, snapshot: Snapshot) -> None:
        node, last = snapshot.node, self._node
        is_same = last and node.ledger is last.ledger and node.plan is last.plan and node.mode == last.mode
        before, self._partitions = self._partitions, snapshot.partitions
        if not is_same or self._partitions is not before or any(map(node.allocation_of, self._unlisted)):
            self._save_or_withdraw(node)

    async def run(self, snapshot: Callable[[], Snapshot]) -> None:
        await periodic(lambda: self.check(snapshot()), _CHECK_SECONDS)

    def check(self, snapshot: Snapshot) -> None:
        """Gives back the CPUs that their owners have left, and replaces a table that is missing."""
        before = self._leaving
        self._leaving = {
            container_id: cpus for container_id, cpus in before.items() if container_id in snapshot.pending
        }
        try:
            if self._written:
                os.utime(self._path)  # the guard that the runtime started stands down without this sign of life
        except OSError:
            self._written = None
        if self._node and (self._written is None or self._leaving != before):
            self._save_or_withdraw(self._node)

    def _save_or_withdraw(self, node: NodeState) -> None:
        """An outdated table could give a container CPUs that are another's by now, so none is better."""
        try:
            self.save(node)
        except StoreError:
            self._node = node
            with suppress(OSError):
                self._path.unlink()

    def _entries_of(self, node: NodeState) -> dict[Owner, _Entry]:
        entries, ledger = {}, node.ledger
        for owner, grant in ledger.containers.items():
            old = self._entries.get(owner)
            if allocation := node.allocation_of(owner):
                partition = self._partitions.get(allocation.request.container.id, MEMBER)
                if old and old.allocation is allocation and old.partition == partition and not allocation.member:
                    entries[owner] = old
                elif allocation.own_cpus:
                    entries[owner] = _entry(node, allocation, node.pinning_of(allocation), grant.request, partition)
            elif old and old.allocation.grant == grant and old.partition == MEMBER:
                # The container has stopped, and may restart. If it had a partition, only the agent can start it again:
                # its neighbours still list its CPUs, and its ancestors are no longer ready for a partition.
                was, pools = old.allocation, node.pools
                same_instance = was.instance == ledger.instance_of(grant)
                if same_instance and all(ledger.claims.get(claim.uid) == claim for claim in was.claims):
                    cpus = was.own_cpus | old.pinning.cpus & pools.cpus(pools.layout.machine)
                    same = cpus == old.pinning.cpus
                    entries[owner] = old if same else _entry(node, was, old.pinning._replace(cpus=cpus), grant.request)
        return entries

    def _content(self, node: NodeState, entries: dict[Owner, _Entry], unlisted: list[Owner], leaving: int) -> bytes:
        shared = node.pools.cpus(node.pools.layout.machine)
        cpus = shared & ~leaving or shared
        fallback = Row(format_cpulist(cpus), format_cpulist(node.plan.machine.memory_nodes), 0, {})
        never_refuse = tuple(dict.fromkeys((_ALWAYS_STARTS, *node.plan.config.reserved_namespaces)))
        owners, waiting = [entry.encoded for entry in entries.values()], [owner_key(*owner) for owner in unlisted]
        return encode(self._boot, fallback, never_refuse if self._refuse else ("*",), owners, waiting)

    def _write(self, content: bytes) -> None:
        """Empty content deletes the table."""
        if content == self._written:
            return
        try:
            if not content:
                self._path.unlink(missing_ok=True)
            else:
                if not self._written:
                    self._path.parent.mkdir(parents=True, exist_ok=True)
                self._draft.write_bytes(content)
                self._draft.replace(self._path)
        except OSError as error:
            self._written = None
            message = f"cannot write the guard's table {self._path}: {error.strerror}; check its mount"
            if message != self._error:
                log.error("no CPUs can be granted", extra={"cause": message})
            self._error = message
            raise StoreError(message) from error
        self._written, self._error = content, None


def _entry(node: NodeState, allocation: Allocation, pinning: Pinning, request: int, partition: str = MEMBER) -> _Entry:
    mems = format_cpulist(pinning.mems)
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
    is_bound = pinning.mems not in (0, node.plan.machine.memory_nodes)
    survives_reboot = not (needs_agent or is_bound or node.plan.config.isolation.interrupts == "away")
    row = Row(format_cpulist(pinning.cpus), mems, pinning.quota, env, request, unified, policies, survives_reboot)
    return _Entry(allocation, pinning, partition, encode_owner(owner_key(*allocation.request.owner), row))
