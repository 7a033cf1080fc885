"""Publishing the node's state, off the reply path.

Each object has one writer, so its writes are never concurrent, and each writer has its own pace, so one that
fails or hangs holds up no other. Stopping publishes nothing: the last figures stay true until the agent is back.
"""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import Callable, Mapping
from http import HTTPStatus
from pathlib import Path

from numapin.backoff import Backoff
from numapin.kube.client import LONGEST_BACKOFF_SECONDS, ApiError, Json, KubeClient, in_thread
from numapin.kube.watch import Watch
from numapin.manager.ports import Snapshot
from numapin.periodic import pause
from numapin.placement.devices import DRIVER
from numapin.problems import Problem, ProblemKind
from numapin.reporting.extended import ExtendedResourcesSubject
from numapin.reporting.slices import SliceSubject
from numapin.reporting.topology import TopologySubject
from numapin.reporting.writer import SnapshotQueue, Subject, Versions, Writer

log = logging.getLogger(__name__)

PAUSE_SECONDS = 0.25  # after each attempt; whatever changes meanwhile goes into the next one
_GATHER_SECONDS = 0.01  # a container's start is several events, and one look serves them all
_PROBE_SECONDS = 5.0  # one object is tried this often in an outage; its success wakes the other writers and the watches
_RECHECK_SECONDS = (40.0, 55.0)  # no watch tells of an object that a restore of etcd has taken back
_ROUTINE_CONFLICTS = 2  # in a row; the kubelet writes the Node too


def make_writers(
    queue: SnapshotQueue, client: KubeClient, node_name: str, shapes_file: Path | None = None
) -> list[Writer]:
    slices = SliceSubject(client, node_name, shapes_file)
    subjects: tuple[Subject, ...] = (
        TopologySubject(client, node_name),
        ExtendedResourcesSubject(client, node_name),
        slices,
    )
    return [Writer(queue, subject) for subject in subjects]


class Reporter:
    """The manager's publisher."""

    def __init__(self, client: KubeClient, node_name: str, kubelet_dir: Path | None = None) -> None:
        self._queue = SnapshotQueue()
        self._published, self._progress = asyncio.Event(), asyncio.Event()
        # Not in the state directory, so that it outlasts a lost store.
        shapes_file = kubelet_dir and kubelet_dir / "plugins" / DRIVER / "device-shapes.json"
        writers = make_writers(self._queue, client, node_name, shapes_file)
        self.objects = [ObjectReporter(client, writer, self._progress.set) for writer in writers]
        self._slices = next(each.subject for each in writers if isinstance(each.subject, SliceSubject))

    def publish(self, snapshot: Snapshot) -> None:
        """Called while the runtime waits for a reply, so it does not look into the snapshot."""
        self._queue.put(snapshot)
        self._published.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for each in self.objects:
                tasks.create_task(each.run())
                tasks.create_task(each.watch.run())
            while True:
                await self._published.wait()
                self._published.clear()
                for each in self.objects:
                    each.poke()
                self._progress.set()
                await asyncio.sleep(_GATHER_SECONDS)

    async def flush(self) -> None:
        """Return once every object shows what has been queued so far. `problems` says what is in the way."""
        version = self.queued_version
        while any(each.writer.version < version or each.problems() for each in self.objects):
            self._progress.clear()
            await self._progress.wait()

    def device_shapes(self) -> Mapping[str, bool]:
        """By driver: whether the published devices are divisible."""
        return self._slices.shapes

    @property
    def queued_version(self) -> int:
        return self._queue.newest.version if self._queue.newest else 0

    def problems(self) -> list[Problem]:
        return [problem for each in self.objects for problem in each.problems()]


class ObjectReporter:
    """Keeps one kind of object published: paces its writer, and wakes it when someone else changes the object."""

    def __init__(self, client: KubeClient, writer: Writer, on_progress: Callable[[], None]) -> None:
        subject = writer.subject
        self.name = subject.name
        self.writer = writer
        self.watch = Watch(
            client,
            subject.path,
            subject.field_selector,
            read=self._read,
            on_list=self._listed,
            on_change=self._changed,
            on_delete=self._deleted,
            only_metadata=not isinstance(subject, SliceSubject),  # a slice's spec says whose it is
        )
        self._outage = client.outage
        self._probes = isinstance(subject, TopologySubject)
        self.failures = 0
        self._conflicts = 0
        self._error: str | None = None
        self._waiting_since: float | None = None
        """When the oldest change came that no attempt has taken up yet."""
        self._unpublished_since: float | None = None
        self._on_progress = on_progress
        self._woken = asyncio.Event()
        self._watched: Versions = {}
        self._watch_has_news = False

    def problems(self) -> list[Problem]:
        kind, subject = ProblemKind(self.name), self.writer.subject
        if self._error is None and isinstance(subject, SliceSubject):
            return kind.cases(subject.error)
        waiting = "the node's pods have not been listed yet" if self.writer.lacks_input else None
        return kind.cases(self._error or waiting)

    @property
    def lag(self) -> float:
        """Seconds for which a change has been waiting to be published."""
        since = self._unpublished_since or self._waiting_since
        return time.monotonic() - since if since else 0.0

    def poke(self) -> None:
        if self._waiting_since is None and not self.writer.is_current():
            self._waiting_since = time.monotonic()
            self._woken.set()

    async def run(self) -> None:
        backoff = Backoff(2 * PAUSE_SECONDS, _PROBE_SECONDS if self._probes else LONGEST_BACKOFF_SECONDS)
        loop, outage_ended = asyncio.get_running_loop(), asyncio.Event()
        self._outage.on_end(lambda: loop.is_closed() or loop.call_soon_threadsafe(outage_ended.set))
        while True:
            self._woken.clear()
            self._unpublished_since, self._waiting_since = self._unpublished_since or self._waiting_since, None
            if self._watch_has_news:
                self._watch_has_news = False
                self.writer.saw(self._watched)
            if self.writer.is_current():
                self._succeeded()
                await pause(random.uniform(*_RECHECK_SECONDS), self._woken)
                if not self._woken.is_set():
                    self.writer.read_again()
                continue
            self._unpublished_since = self._unpublished_since or time.monotonic()  # a change from outside
            try:
                await in_thread(self.writer.step)
            except Exception as error:  # a fault in one report must stop neither the agent nor later reports
                outage_ended.clear()
                await asyncio.sleep(self._failed(error))
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(outage_ended.wait(), backoff.delay())
            else:
                backoff.reset()
                self._succeeded()
                await asyncio.sleep(PAUSE_SECONDS)

    def _succeeded(self) -> None:
        if self._error:
            log.info("publishing again", extra={"object": self.name})
        self._error, self._conflicts = None, 0
        if not self.writer.lacks_input:
            self._unpublished_since = None
        self._on_progress()

    def _failed(self, error: Exception) -> float:
        """Returns the delay that the server asked for."""
        self.failures += 1
        refused = error if isinstance(error, ApiError) else None
        if refused and refused.status == HTTPStatus.CONFLICT and self._conflicts < _ROUTINE_CONFLICTS:
            self._conflicts += 1
            return refused.retry_after
        if self._error is None:
            details = {"object": self.name, "error": str(error)}
            log.warning("cannot publish; retrying", extra=details, exc_info=not refused)
        self._error = str(error)
        return refused.retry_after if refused else 0.0

    def _read(self, stored: Json) -> Versions:
        metadata = stored["metadata"]
        return {metadata["name"]: metadata["resourceVersion"]} if self.writer.subject.concerns(stored) else {}

    def _listed(self, found: list[Versions]) -> None:
        self._saw({name: version for each in found for name, version in each.items()})

    def _changed(self, found: Versions) -> None:
        if found:
            self._saw(self._watched | found)

    def _deleted(self, found: Versions) -> None:
        if found:
            self._saw({name: version for name, version in self._watched.items() if name not in found})

    def _saw(self, versions: Versions) -> None:
        self._watched, self._watch_has_news = versions, True
        self._woken.set()
