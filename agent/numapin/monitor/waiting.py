"""Samples how much CPU time each container uses, and how long it waits for more. It only reads, in any mode."""

from collections.abc import Collection, Iterable
from time import monotonic
from typing import NamedTuple

from numapin.host.cgroups import Cgroups
from numapin.manager.cache import ContainerEntry
from numapin.monitor.cpu_time import Cause, CpuTime, History, Reading
from numapin.monitor.sample import Sample

_PERIOD_SECONDS = 10.0
_IDLE_PERIODS = 3
_IDLE_CORES = 0.01


class Recent(NamedTuple):
    time: CpuTime
    has_pressure: bool


class WaitWatch:
    def __init__(self) -> None:
        self._histories: dict[str, History] = {}
        self._created: dict[ContainerEntry, float] = {}
        """When the counters of each container that has not been read yet were 0."""
        self._read_all_at: float | None = None
        self._version = -1
        self.totals = dict.fromkeys(Cause, 0.0)
        """Seconds that all containers have waited since the agent started."""

    def history(self, container_id: str) -> History | None:
        return self._histories.get(container_id)

    def note_creation(self, newest: ContainerEntry | None) -> None:
        """With this, a container's figures cover its whole life although it is first read at the next tick."""
        if newest and newest.unconfirmed_since is not None:
            self._created.setdefault(newest, monotonic())

    async def check(self, sample: Sample) -> None:
        period, known = min(_PERIOD_SECONDS, sample.longest_wait), self._histories
        if sample.is_due(self._read_all_at, period):
            self._read_all_at = sample.time
            self._created = {
                entry: time
                for entry, time in self._created.items()
                if entry.pod.containers.get(entry.container.name) is entry
            }
            self._histories = {name: known[name] for each in sample.running if (name := each.container.id) in known}
            due = [each for each in sample.running if not _may_rest(known.get(each.container.id), sample, period)]
        elif sample.version != self._version:
            due = [each for each in sample.running if each.container.id not in known]
        else:
            return
        self._version = sample.version
        await self._read(sample, due)

    def cores(self, seconds: float) -> dict[str, float]:
        """Returns how many CPUs each container has used lately, by its id: in about `seconds`, or a minute at most."""
        measured = ((name, history) for name, history in self._histories.items() if history.step.seconds)
        return {name: (each.recent() if seconds > _PERIOD_SECONDS else each.step).cores for name, each in measured}

    async def follow(self, sample: Sample, entries: Collection[ContainerEntry]) -> dict[ContainerEntry, CpuTime]:
        """Returns what these containers have done since they were last read, for a check that runs every second."""
        await self._read(sample, entries)
        return {each: history.step for each in entries if (history := self._histories.get(each.container.id))}

    def now(self, cgroups: Cgroups, entry: ContainerEntry) -> Recent | None:
        """Returns a container's minute up to this moment, for a command. It changes nothing, so any thread may ask."""
        if not (reading := _reading(entry, cgroups)):
            return None
        history = self._histories.get(entry.container.id) or History(reading, self._created.get(entry))
        time = history.recent(reading)
        return Recent(time, reading.counters.pressure is not None) if time.seconds else None

    async def _read(self, sample: Sample, entries: Iterable[ContainerEntry]) -> None:
        known = ((entry, self._histories.get(entry.container.id)) for entry in entries)
        due = [entry for entry, history in known if not history or history.latest.time < sample.time]
        async for entry, reading in sample.read_each(_reading, due):
            name, history = entry.container.id, self._histories.get(entry.container.id)
            if reading is None:
                self._histories.pop(name, None)
            elif not history or reading.counters.used < history.latest.counters.used:
                self._histories[name] = History(reading, self._created.pop(entry, None))
            elif span := history.add(reading):
                self.totals[Cause.LIMIT] += span.limit
                self.totals[Cause.NEIGHBOURS] += span.neighbours
                self.totals[Cause.ITSELF] += span.itself


def _may_rest(history: History | None, sample: Sample, period: float) -> bool:
    """An idle container is read less often. A starved one uses nothing either, so one that waited is not idle."""
    if not history or sample.is_due(history.latest.time, _IDLE_PERIODS * period):
        return False
    return history.step.used < _IDLE_CORES * history.step.seconds and not history.step.cause


def _reading(entry: ContainerEntry, cgroups: Cgroups) -> Reading | None:
    counters = cgroups.cpu_counters(entry.container.cgroups_path, entry.sandbox.cgroup_parent)
    return counters and Reading(monotonic(), counters)
