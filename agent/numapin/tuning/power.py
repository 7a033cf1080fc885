"""The resume latency and the frequency governor that annotations ask for. A key is a CPU's number."""

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from numapin.config.options import NEVER_SLEEP, HostSetting, Options
from numapin.errors import StoreError
from numapin.host.kernel_files import read_value, write_value
from numapin.host.power import GOVERNOR, RESUME_LATENCY, CpuPower
from numapin.problems import Problem, ProblemKind
from numapin.topology.cpuset import format_cpulist, lowest, members
from numapin.tuning.driver import (
    Driver,
    NodeView,
    Original,
    Outcome,
    Setting,
    TunedContainer,
    cause_of,
    check_writable,
    tuned_containers,
)


class _CpuFile(Driver):
    file: str

    def __init__(self, sys: Path) -> None:
        self._power = CpuPower(sys)
        self.mount = self._power.directory

    def check(self, options: Options, cpu: int) -> None:
        check_writable(self._power.existing_file(cpu, self.file))

    def read(self, key: str) -> str | None:
        try:
            return read_value(self._power.existing_file(int(key), self.file))
        except OSError:
            if f"cpu{key}" not in os.listdir(self._power.directory):  # unplugged, not just offline
                return None
            raise


class ResumeLatency(_CpuFile):
    name = "resumeLatency"
    asked_as = HostSetting.RESUME_LATENCY
    file = RESUME_LATENCY

    def settings(self, node: NodeView, originals: Mapping[str, Original]) -> Mapping[str, Setting]:
        """Where containers share CPUs, as on one claim, the strictest limit comes last and so counts."""
        return {
            str(cpu): Setting(f"the resume latency of CPU {cpu}", partial(_fixed, latency), container.pod)
            for container in sorted(tuned_containers(node), key=_longest_latency, reverse=True)
            if (latency := container.options.resume_latency)
            for cpu in members(container.cpus)
        }

    def write(self, key: str, value: str) -> None:
        write_value(self._power.file(int(key), self.file), value)

    def explain(self, error: OSError | StoreError) -> str:
        return f"the resume latency of its CPUs is not limited: {cause_of(error, self.mount)}"


class Governor(_CpuFile):
    """CPUs that share a cpufreq policy have one key, that of the lowest. It is set only if the container owns all."""

    name = "governor"
    asked_as = HostSetting.GOVERNOR
    file = GOVERNOR

    def check(self, options: Options, cpu: int) -> None:
        super().check(options, cpu)
        self._power.check_governor(cpu, options.governor)

    def settings(self, node: NodeView, originals: Mapping[str, Original]) -> Mapping[str, Setting]:
        return {
            str(lowest(policy)): Setting(
                f"the governor of CPU {format_cpulist(policy)}",
                partial(_fixed, container.options.governor),
                container.pod,
            )
            for policy, container in self._chosen(node).items()
        }

    def write(self, key: str, value: str) -> None:
        self._power.set_governor(int(key), value)

    def explain(self, error: OSError | StoreError) -> str:
        return f"the frequency governor of its CPUs is not set: {cause_of(error, self.mount)}"

    def diagnose(self, node: NodeView, outcome: Outcome) -> Iterator[tuple[str, Problem | None]]:
        chosen = self._chosen(node)
        for container, policy in self._policies(node):
            pods = frozenset([container.pod.uid])
            if (governor := chosen.get(policy, container).options.governor) != container.options.governor:
                message = (
                    f"the frequency governor of its CPUs is {governor}, not {container.options.governor}: "
                    "another container on the same CPUs asks for that"
                )
                yield f"differs {container.pod.uid}", Problem(ProblemKind.HOST_SETTING, message, pods)
            elif others := policy & node.plan.machine.online & ~container.cpus:
                own = format_cpulist(policy & container.cpus)
                message = (
                    f"the frequency governor of CPU {own} is not set: CPU {format_cpulist(others)} would get it too, "
                    "and is not this container's; ask for whole cores, or for all CPUs in cpufreq/related_cpus"
                )
                yield f"shared {own}", Problem(ProblemKind.HOST_SETTING, message, pods)

    def _chosen(self, node: NodeView) -> dict[int, TunedContainer]:
        """By the CPUs of a policy. Among containers that share them `performance` wins, and then the first by name."""
        online, chosen = node.plan.machine.online, dict[int, TunedContainer]()
        owned = [
            (container, policy) for container, policy in self._policies(node) if not policy & online & ~container.cpus
        ]
        for container, policy in sorted(
            owned, key=lambda each: (each[0].options.governor != "performance", each[0].options.governor)
        ):
            chosen.setdefault(policy, container)
        return chosen

    def _policies(self, node: NodeView) -> Iterator[tuple[TunedContainer, int]]:
        for container in tuned_containers(node):
            left = container.cpus if container.options.governor else 0
            while left:
                policy = left & -left
                with suppress(OSError):  # reading the governor fails too, and that is reported
                    policy = self._power.related_cpus(lowest(left))
                left &= ~policy
                yield container, policy


def _longest_latency(container: TunedContainer) -> float:
    latency = container.options.resume_latency
    return 0 if latency == NEVER_SLEEP else int(latency or 0) or math.inf


def _fixed(value: str, _original: str) -> str:
    return value
