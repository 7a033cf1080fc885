"""Notices a cpuset or quota that someone else has changed.

The runtime applies an update some time after it is sent, and never says when. So a difference counts at once only if
the cgroup has already shown what was last sent. Otherwise it has to last for several checks.

A container may list the CPUs of others' partitions, and may be ahead of the runtime because the agent has narrowed its
cgroup. Neither is drift.

A cgroup can also list the right cpuset and not get it, because a cgroup above it is narrower. If it gets none of the
CPUs, it runs on all of that one's. No update mends this, so it is only reported.

A container that was found right gets only a glance at its effective cpuset, and a full reading after several of those.
On a crowded node the shared ones take turns. Whatever resets cpusets tends to reset many, so a finding has all read.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter

from numapin.host.cgroups import Cgroups
from numapin.manager.cache import ContainerEntry
from numapin.manager.manager import ResourceManager
from numapin.manager.ports import Event, EventKind
from numapin.model.workloads import NO_QUOTA, Pinning
from numapin.monitor.sample import Sample
from numapin.topology.cpuset import format_cpulist

CHECKS_FOR_AN_UPDATE = 3
GLANCES = 5
MOST_SHARED_GLANCES = 100


@dataclass(slots=True, eq=False)
class _Expectation:
    entry: ContainerEntry
    sent: Pinning
    wanted: Pinning
    patience: int = CHECKS_FOR_AN_UPDATE
    """How many more differences are put down to an update on its way."""
    confined_checks: int = 0
    leaf: str = ""
    effective: Pinning = field(default_factory=Pinning)
    """What the cgroup `leaf`, which holds its processes, last showed."""
    glances: int = 0
    """For how many more checks it is enough that this has not changed."""
    read_in: int = 0
    """The number of the check that last read it."""

    @property
    def is_current(self) -> bool:
        """Compares by identity: a change and its reversal give the same value, but two updates are on their way."""
        return self.entry.last_sent is self.sent and self.entry.desired == self.wanted

    def read(self, cgroups: Cgroups) -> list[Pinning]:
        """Returns what each level lists, unless nothing is new. A quota is read only if it should have been lifted."""
        if self.glances and cgroups.effective_cpusets(self.leaf) == self.effective:
            self.glances -= 1
            return []
        path = self.entry.container.cgroups_path
        self.leaf, self.glances = cgroups.levels(path)[-1], 0
        self.effective = cgroups.effective_cpusets(self.leaf)
        return cgroups.pinnings(path, with_quota=self.wanted.quota == NO_QUOTA)

    def is_met_by(self, actual: Pinning) -> bool:
        """A value that has not been read counts as right."""
        wanted = self.wanted._replace(cpus=self.sent.cpus)
        return wanted.is_met_by(wanted.updated(actual))

    def is_undone_write(self, actual: Pinning) -> bool:
        """Until the runtime is told of a direct write, a reload of systemd undoes it."""
        return self.entry.delivery.cgroup_is_ahead and self.is_met_by(actual._replace(cpus=0))


class DriftWatch:
    def __init__(self, manager: ResourceManager, notify: Callable[[Event], None] = lambda _event: None) -> None:
        self._notify = notify
        self._manager = manager
        self._expected: dict[ContainerEntry, _Expectation] = {}
        self._checks = 0
        self.confined: dict[str, str] = {}
        """By container id: what it gets in place of the cpuset that its cgroup lists."""

    async def check(self, sample: Sample) -> None:
        earlier, self._expected = self._expected, {}
        for entry in self._manager.containers():
            if (known := earlier.get(entry)) and known.is_current:
                self._expected[entry] = known
            elif entry.desired.cpus and (entry.settled or (entry.delivery.cgroup_is_ahead and entry.delivery.deferred)):
                self._expected[entry] = _Expectation(entry, entry.last_sent, entry.desired)
        self.confined = {name: text for name, text in self.confined.items() if self._manager.container(name)}
        self._checks += 1
        own = self._manager.ledger.exclusive
        steady = [each for each in self._expected.values() if each.glances and not each.wanted.cpus & own]
        others = sorted(steady, key=attrgetter("read_in"))[MOST_SHARED_GLANCES:]
        resting = set(others)
        if await self._compare(sample, [each for each in self._expected.values() if each not in resting]):
            await self._compare(sample, others)

    async def _compare(self, sample: Sample, expected: list[_Expectation]) -> bool:
        """Returns whether a container that had been right no longer is."""
        were_right = [each for each in expected if each.glances]
        for expectation in expected:
            expectation.read_in = self._checks
        async for expectation, levels in sample.read_each(_Expectation.read, expected):
            if not levels:
                continue
            actual = next((level for level in levels if not expectation.is_met_by(level)), None)
            if actual is None:
                expectation.patience = 0
                self._check_effective(expectation, expectation.effective)
            elif expectation.is_current and expectation.is_undone_write(actual):
                del self._expected[expectation.entry]
                self._manager.cgroups_differ({expectation.entry.container.id: actual.cpus})
            elif expectation.patience:
                expectation.patience -= 1
            elif expectation.is_current:
                del self._expected[expectation.entry]
                self._manager.drift_seen(expectation.entry.container.id, actual)
        return any(each.effective.cpus not in (0, each.wanted.cpus) for each in were_right)

    def _check_effective(self, expectation: _Expectation, effective: Pinning) -> None:
        entry, listed, node = expectation.entry, expectation.sent, self._manager.node
        if not (expectation.is_current and node.offering):
            return
        strays = effective.cpus & ~listed.cpus
        lacks = listed.cpus & ~effective.cpus & node.plan.machine.online if effective.cpus else 0
        lacks &= entry.own_cpus | ~node.ledger.exclusive
        wrong = [f"CPUs {format_cpulist(effective.cpus)} instead of {format_cpulist(listed.cpus)}"] * bool(
            strays or lacks
        )
        if (mems := expectation.wanted.mems) and effective.mems not in (0, mems):
            wrong.append(f"memory nodes {format_cpulist(effective.mems)} instead of {format_cpulist(mems)}")
        expectation.confined_checks = expectation.confined_checks + 1 if wrong else 0
        if not wrong:
            self.confined.pop(entry.container.id, None)
            if effective.cpus == expectation.wanted.cpus and expectation.wanted.quota != NO_QUOTA:
                expectation.glances = GLANCES
        elif expectation.confined_checks > CHECKS_FOR_AN_UPDATE:  # a partition outlasts its container for a moment
            message = f"gets {' and '.join(wrong)}, because a cgroup above it does not have them all"
            # A shared pool that is only smaller would mean an Event for every pod, which none of them can act on.
            if entry.container.id not in self.confined and (strays or entry.own_cpus):
                pod = entry.sandbox
                self._notify(Event(EventKind.DRIFT, message, pod.namespace, pod.name, pod.uid, entry.container.name))
            self.confined[entry.container.id] = message
