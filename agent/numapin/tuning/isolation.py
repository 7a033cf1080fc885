"""Keeps other containers off exclusive CPUs, in the quickest way that the node allows.

With partitions the kernel does it. The agent writes the ancestors, and the runtime, which has the capability, makes the
partition. Failing that, the agent narrows the others' cgroups itself. What is left goes to the runtime as updates.

A partition is never changed in place, because a kernel may grow one without taking the CPUs from everybody else. The
neighbours are narrowed, the partition is ended, and a new one is requested.

Under crun the partition is the child that holds the processes, and the container's own cgroup is one more ancestor.
That one does not exist when the creation is answered, so the partition is requested again once it does.

All of this runs on the loop. The manager calls `follow` after each change, before any reply is encoded.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from numapin.errors import Refusal
from numapin.host.cpusets import MEMBER, Cpusets, ancestors
from numapin.manager.cache import ContainerEntry
from numapin.manager.manager import ResourceManager
from numapin.manager.ports import Event, EventKind
from numapin.manager.updates import Delivery
from numapin.policy.guarantees import Level
from numapin.text import printable
from numapin.topology.cpuset import format_cpulist, parse_cpulist, union
from numapin.tuning.driver import NodeView
from numapin.tuning.exclusive_cpus import ExclusiveCpus
from numapin.tuning.partitions import Partition, PartitionState, read_back, wanted_partitions
from numapin.tuning.reconciler import Reconciler

log = logging.getLogger(__name__)

RETRY_SECONDS = (2, 30, 300)  # the first is for a predecessor's cgroup, which overlaps until it is gone
PATIENCE_SECONDS = 30  # for the runtime to apply an update
_WRITING_SECONDS = 0.5  # a runtime drops a plugin that takes 2 s to reply
_BUSY_CHECK_SECONDS = 0.1
_CHECK_SECONDS = 2.0

_REQUESTED, _VALID, _FAILED = PartitionState.REQUESTED, PartitionState.VALID, PartitionState.FAILED


class Way(StrEnum):
    PARTITIONS = "partitions"
    CGROUPS = "cgroups"
    UPDATES = "updates"


@dataclass(slots=True)
class _Tracked:
    entry: ContainerEntry
    path: str
    """Of the cgroup that is the partition."""
    partition: Partition
    since: float
    """When it was last seen waiting to be sent, or when it failed."""
    trusted: bool = False
    """The workload has not started, so the partition can still be read back in time."""
    failures: int = 0
    reported: str = ""

    @property
    def is_standing(self) -> bool:
        return self.partition.state in (_REQUESTED, _VALID)


class Isolation:
    def __init__(
        self,
        manager: ResourceManager,
        cgroup_root: Path,
        tuning: Reconciler,
        notify: Callable[[Event], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._manager = manager
        self._updates = manager.updates
        self._root = cgroup_root
        self._tuning = tuning
        self._notify = notify
        self._clock = clock
        self._driver = ExclusiveCpus(cgroup_root, self._standing)
        self._tracked: dict[str, _Tracked] = {}
        self._unused = 0
        """Granted CPUs with no container on them. Others can stay there until one comes."""
        self._listings = -1
        self._ancestors_lag = True
        self._woken = asyncio.Event()
        self.failures = 0
        self._probe()
        manager.on_change, manager.on_starting = self.follow, self._before_start

    @property
    def way(self) -> Way:
        if self._not_writable:
            return Way.UPDATES
        return Way.CGROUPS if self.cause else Way.PARTITIONS

    @property
    def cause(self) -> str:
        """Why the way is not a better one."""
        is_off = self._manager.plan.config.isolation.partitions == "off"
        return self._not_writable or ("isolation.partitions is off" if is_off else self._no_partitions)

    def partition(self, container_id: str) -> Partition | None:
        tracked = self._tracked.get(container_id)
        return tracked.partition if tracked else None

    def follow(self) -> None:
        try:
            self._follow()
        except Exception:
            log.exception("cannot isolate CPUs; sending updates instead")
            self._updates.sort(self._manager.ledger.exclusive)

    def restore(self) -> list[str]:
        """Brings the ancestors in line, and gives what could not be restored."""
        return self._write_ancestors()

    async def run(self) -> None:
        checked_all = 0.0
        while True:
            awaited = any(each.partition.state is _REQUESTED for each in self._tracked.values())
            with suppress(TimeoutError):
                async with asyncio.timeout(_BUSY_CHECK_SECONDS if awaited else _CHECK_SECONDS):
                    await self._woken.wait()
            self._woken.clear()
            if everything := self._clock() - checked_all >= _CHECK_SECONDS:
                checked_all = self._clock()
            try:
                self.check(everything=everything)
            except Exception:
                log.exception("cannot check the partitions; trying again")

    def check(self, *, everything: bool = True) -> None:
        """All that no reply has to wait for: reading back, retries, and restoring the ancestors."""
        manager = self._manager
        if not (manager.synchronized or manager.released):
            return
        changed = False
        if manager.pinning_enabled:
            for tracked in self._tracked.values():
                is_read = tracked.entry.started and (everything or tracked.partition.state is _REQUESTED)
                changed |= self._is_due(tracked) or (is_read and self._read_back(tracked))
        if changed:
            manager.update_node_resources()
        if self._ancestors_lag or (everything and self._tuning.has_originals(self._driver)):
            self._write_ancestors()
        if manager.has_pending and not (self._updates.pushed or self._not_writable or self._updates.has_urgent):
            # No event may ever come to carry these updates.
            self._write_cpus((each, each.desired.cpus) for each in self._updates.writable(deferred=True))

    def _follow(self) -> None:
        node = self._manager.node
        if self._listings != self._updates.listings:
            self._listings = self._updates.listings
            self._discover()
        wants_partitions = node.offering and node.plan.config.isolation.partitions == "auto"
        if not (wants_partitions or self._tracked):
            self._unused = 0
            self._keep_others_off()
            return
        wanted, self._unused = wanted_partitions(node, self.cause) if wants_partitions else ({}, 0)
        self._forget_stopped()
        if node.observing:  # partitions stay, like the grants
            return
        for tracked in self._tracked.values():
            if tracked.trusted and tracked.entry.started:
                self._read_back(tracked)
        ended = [each for name, each in self._tracked.items() if self._is_outdated(each, wanted.get(name))]
        for tracked in ended:
            del self._tracked[tracked.entry.container.id]
        stuck = {}
        if standing := [each for each in ended if each.is_standing]:
            self._keep_others_off()
            stuck = {each.entry: cause for each in standing if (cause := self._end(each))}
        for container_id, tracked in self._tracked.items():
            if tracked.is_standing and tracked.partition.cause != wanted[container_id].cause:
                tracked.partition = tracked.partition._replace(cause=wanted[container_id].cause)
        self._request(wanted, {each.entry: each for each in ended}, stuck)
        self._keep_others_off()

    def _forget_stopped(self) -> None:
        for container_id, tracked in list(self._tracked.items()):
            if self._manager.container(container_id) is not tracked.entry:
                del self._tracked[container_id]
                self._lag()

    def _request(
        self, wanted: dict[str, Partition], ended: dict[ContainerEntry, _Tracked], stuck: dict[ContainerEntry, str]
    ) -> None:
        new = []
        for container_id, partition in wanted.items():
            if container_id in self._tracked or not (entry := self._manager.container(container_id)):
                continue
            tracked = self._tracked[container_id] = _Tracked(entry, self._leaf(entry), partition, self._clock())
            if (before := ended.get(entry)) and before.partition.cpus == partition.cpus:
                tracked.failures, tracked.reported = before.failures, before.reported
            if tracked.is_standing and entry in stuck:
                self._fail(tracked, stuck[entry])
            elif tracked.is_standing:
                new.append(tracked)
            elif partition.cause != tracked.reported:
                self._report(tracked)
        if new:
            self._write_ancestors(new)
        for tracked in new:
            if tracked.is_standing:
                entry, tracked.trusted = tracked.entry, not tracked.entry.started
                # A container of the same pod that merely lists one of the CPUs makes the partition invalid.
                for sibling in entry.pod.containers.values():
                    if sibling.last_sent.cpus & tracked.partition.cpus or sibling.delivery.untold:
                        self._updates.force_resend(sibling.delivery)
                self._updates.partition(entry.delivery, tracked.partition.kind)
                self._woken.set()

    def _write_ancestors(self, new: Iterable[_Tracked] = ()) -> list[str]:
        node = self._manager.node
        view = NodeView(node.plan, node.ledger, {}, (), node.offering, node)
        failures, not_restored = self._tuning.reconcile_now(self._driver, view)
        self._ancestors_lag = bool(failures)
        for tracked in new:
            keys = ancestors(tracked.path)
            if not keys:
                self._fail(tracked, "the runtime names no cgroup for it below a pod's")
            elif key := next((key for key in keys if not self._lists(key, tracked.partition.cpus)), None):
                error = failures.get(key)
                self._fail(tracked, f"{key}: {self._driver.explain(error) if error else 'no cpuset.cpus.exclusive'}")
        return not_restored

    def _lists(self, key: str, cpus: int) -> bool:
        try:
            return not cpus & ~parse_cpulist(self._driver.read(key) or "")
        except OSError:
            return False

    def _before_start(self, container_id: str) -> None:
        """The runtime has built the cgroup, and the workload waits for the reply. Raises Refusal."""
        tracked = self._tracked.get(container_id)
        if tracked is None:
            return
        if tracked.trusted:
            self._read_back(tracked)
        if tracked.partition.state is not _VALID:
            self._manager.update_node_resources()
            options = tracked.entry.options
            follows_start = tracked.is_standing and tracked.path != tracked.entry.container.cgroups_path
            if options.tuning is Level.REQUIRE and not options.load_balancing and not follows_start:
                cause = tracked.partition.cause if not tracked.is_standing else "the runtime did not make it"
                message = printable(f"requires no load balancing, but has no isolated cpuset partition: {cause}")
                self._tell(tracked, EventKind.REFUSED, message)
                raise Refusal(message)

    def _read_back(self, tracked: _Tracked) -> bool:
        """Whether its state has changed."""
        before, tracked.trusted = tracked.partition.state, False
        if not tracked.is_standing:
            return False
        if (
            tracked.path == tracked.entry.container.cgroups_path != (leaf := self._leaf(tracked.entry))
            and before is _REQUESTED
        ):
            self._request_in_child(tracked, leaf)
            return True
        found = read_back(self._cpusets, tracked.path, tracked.partition)
        if found and found.state is _FAILED:
            self._fail(tracked, found.cause)
        elif found and found.state is _VALID:
            tracked.partition = found
        elif before is _VALID:
            if found:  # without a cgroup it has exited, and the runtime is about to say so
                self._fail(tracked, "someone else has ended it")
        elif tracked.entry.pending:
            tracked.since = self._clock()
        elif self._clock() - tracked.since > PATIENCE_SECONDS:
            self._fail(tracked, "the runtime did not make it in the container's cgroup")
        return tracked.partition.state is not before

    def _leaf(self, entry: ContainerEntry) -> str:
        return self._cpusets.levels(entry.container.cgroups_path)[-1]

    def _request_in_child(self, tracked: _Tracked, child: str) -> None:
        """The runtime has made it invalid, for want of the last ancestor."""
        tracked.path, tracked.since = child, self._clock()
        if cause := self._end(tracked):
            self._fail(tracked, cause)
            return
        self._write_ancestors([tracked])
        if tracked.is_standing:
            self._updates.partition(tracked.entry.delivery, tracked.partition.kind)

    def _fail(self, tracked: _Tracked, cause: str) -> None:
        tracked.partition = tracked.partition._replace(state=_FAILED, cause=cause)
        tracked.since, tracked.trusted = self._clock(), False
        tracked.failures += 1
        self.failures += 1
        self._lag()
        if self._updates.partitioned.get(tracked.entry.container.id, MEMBER) != MEMBER:
            self._keep_others_off()
            self._end(tracked)
        if cause != tracked.reported:
            self._report(tracked)

    def _end(self, tracked: _Tracked) -> str:
        """Gives the cause if the partition is still there. The runtime would make it again unless it is told too."""
        self._updates.partition(tracked.entry.delivery, MEMBER)
        self._lag()
        try:
            self._cpusets.end_partition(tracked.path)
        except OSError as error:
            return f"cannot end its earlier partition: {error.strerror}"
        return ""

    def _is_outdated(self, tracked: _Tracked, wanted: Partition | None) -> bool:
        if wanted is None or self._is_due(tracked):
            return True
        have = tracked.partition
        if PartitionState.IMPOSSIBLE in (have.state, wanted.state):
            return have != wanted
        return (have.kind, have.cpus) != (wanted.kind, wanted.cpus)

    def _is_due(self, tracked: _Tracked) -> bool:
        """For another try, which must not overtake the update that ends the last one."""
        if tracked.partition.state is not _FAILED or tracked.failures > len(RETRY_SECONDS):
            return False
        return tracked.entry.settled and self._clock() - tracked.since >= RETRY_SECONDS[tracked.failures - 1]

    def _fenced(self) -> int:
        return self._unused | union(
            each.partition.cpus for each in self._tracked.values() if each.trusted or each.partition.state is _VALID
        )

    def _standing(self) -> Iterator[tuple[str, int]]:
        return ((each.path, each.partition.cpus) for each in self._tracked.values() if each.is_standing)

    def _keep_others_off(self) -> None:
        updates, manager = self._updates, self._manager
        updates.sort(manager.ledger.exclusive, self._fenced() if self._tracked else self._unused)
        if updates.has_urgent and not self._not_writable and manager.pinning_enabled:
            # CPUs that it gains may still be in use, so those wait for its batch.
            self._write_cpus(
                (each, each.desired.cpus & each.last_sent.cpus or each.desired.cpus) for each in updates.writable()
            )

    def _write_cpus(self, cpusets: Iterable[tuple[Delivery, int]]) -> None:
        """A container whose write fails, or comes too late, is left to its update."""
        written, deadline = [], self._clock() + _WRITING_SECONDS
        for delivery, cpus in cpusets:
            entry = self._manager.container(delivery.id)
            if entry and self._clock() < deadline:
                with suppress(OSError):
                    self._cpusets.set_cpus(entry.container.cgroups_path, cpus)
                    written.append((delivery, cpus))
        self._updates.written(written)

    def _discover(self) -> None:
        """Takes over the partitions of an earlier run, or of an earlier connection to the runtime."""
        self._tracked = {}
        self._probe()
        self._lag()
        if not self._not_writable and self._manager.pinning_enabled:
            # That run may have been killed before it told the runtime of a direct write.
            listed = [each for each in self._manager.containers() if each.started and each.last_sent.cpus]
            found = ((each, self._cpusets.cpus(each.container.cgroups_path)) for each in listed if each.desired.cpus)
            self._updates.written((each.delivery, cpus) for each, cpus in found if cpus and cpus != each.last_sent.cpus)
        if self._no_partitions or (self._not_writable and not self._tuning.has_originals(self._driver)):
            return
        for entry in self._manager.containers():
            path = self._leaf(entry)
            if (text := self._cpusets.partition(path)) and text != MEMBER:
                seen = Partition(_REQUESTED, text.split()[0], self._cpusets.cpus(path) or 0)
                checked = read_back(self._cpusets, path, seen)
                # With no CPUs it matches nothing that is wanted, so it is ended and requested again.
                partition = checked if checked and checked.state is _VALID else seen._replace(cpus=0)
                self._tracked[entry.container.id] = _Tracked(entry, path, partition, self._clock())
                self._updates.has_partition(entry.delivery, seen.kind)

    def _probe(self) -> None:
        self._cpusets = Cpusets(self._root)
        self._not_writable = self._cpusets.why_not_writable()
        self._no_partitions = self._cpusets.why_no_partitions()

    def _lag(self) -> None:
        self._ancestors_lag = True
        self._woken.set()

    def _report(self, tracked: _Tracked) -> None:
        partition = tracked.partition
        tracked.reported = partition.cause
        message = printable(
            f"no cpuset partition for CPUs {format_cpulist(partition.cpus)}: {partition.cause}. "
            "Other containers stay off them, but the host's processes may use them"
        )
        self._tell(tracked, EventKind.COMPROMISE, message)

    def _tell(self, tracked: _Tracked, kind: EventKind, message: str) -> None:
        sandbox, name = tracked.entry.sandbox, tracked.entry.container.name
        self._notify(Event(kind, message, sandbox.namespace, sandbox.name, sandbox.uid, name))
