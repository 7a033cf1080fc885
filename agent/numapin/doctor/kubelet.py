"""Checks of the kubelet: its own pinning, and its reservation against numapin's."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

from numapin.config.keys import Config
from numapin.config.plan import Plan, make_plan
from numapin.doctor.findings import ON_THE_NODE, Check, Finding
from numapin.host.kubelet import STATIC_POLICY_CAUSE, STATIC_POLICY_FIX, KubeletSettings
from numapin.model.workloads import Pod
from numapin.placement.eligibility import is_listed
from numapin.text import counted
from numapin.topology.cpuset import format_cpulist
from numapin.topology.machine import Machine

CPU_MANAGER = Check("cpu-manager")
MEMORY_MANAGER = Check("memory-manager")
RESERVATION = Check("reservation")
ISOLATED = Check("isolcpus")

_TO_SEE_THE_KUBELET = f"ask for the right to get nodes/proxy, or {ON_THE_NODE}"


class Reservation(NamedTuple):
    """numapin's. Without the machine's topology, a count does not tell which CPUs."""

    size: int
    cpus: int | None

    @classmethod
    def of(cls, cpus: int) -> Self:
        return cls(cpus.bit_count(), cpus)

    @classmethod
    def planned(cls, config: Config, kubelet: KubeletSettings, machine: Machine | None) -> Self | None:
        """None for one core of a machine that cannot be seen."""
        if machine:
            return cls.of(make_plan(machine, kubelet.as_default_for(config, machine)).reserved)
        for cpus, count in (
            (config.reserved_cpus, config.reserved_cpu_count),
            (kubelet.reserved_cpus, kubelet.reserved_count),
        ):
            if cpus:
                return cls.of(cpus)
            if count:
                return cls(count, None)
        return None

    def __str__(self) -> str:
        if self.cpus is None:
            return counted(self.size, "CPU")
        return f"{'CPU' if self.size == 1 else 'CPUs'} {format_cpulist(self.cpus)}"


def check_managers(kubelet: KubeletSettings) -> Iterator[Finding]:
    if kubelet.conflict:
        yield CPU_MANAGER.failed(STATIC_POLICY_CAUSE, STATIC_POLICY_FIX)
    elif kubelet.cpu_manager_policy:
        yield CPU_MANAGER.ok(f"the kubelet has cpuManagerPolicy: {kubelet.cpu_manager_policy}")
    else:
        yield CPU_MANAGER.unknown("cannot see the kubelet's cpuManagerPolicy, which must be none", _TO_SEE_THE_KUBELET)
    if kubelet.memory_manager_policy == "Static":
        yield MEMORY_MANAGER.warning(
            "the kubelet has memoryManagerPolicy: Static, so it books memory on nodes that numapin may not choose",
            "drain the node, set memoryManagerPolicy: None, delete memory_manager_state and restart the kubelet",
        )


def check_reservation(ours: Reservation | None, kubelet: KubeletSettings) -> Finding:
    theirs = kubelet.reserved_count
    if theirs is None:
        return RESERVATION.unknown("cannot see what the kubelet reserves", "name the node, so that its Node is read")
    if ours is None or theirs == 0:
        return RESERVATION.warning(
            f"the kubelet reserves no CPU, but numapin reserves {ours or 'one core'}, so a full node refuses pods "
            "that the scheduler sent",
            "set the kubelet's reservedSystemCPUs to numapin's reserved CPUs",
        )
    if kubelet.reserved_cpus and ours.cpus is not None and kubelet.reserved_cpus & ~ours.cpus:
        return RESERVATION.failed(
            f"the kubelet keeps {Reservation.of(kubelet.reserved_cpus)} for the system, but numapin reserves {ours} "
            "and would grant the system's to containers",
            f'set reservedCPUs: "{format_cpulist(kubelet.reserved_cpus)}" in numapin\'s configuration, or leave it out '
            "and give the chart the kubelet's files (docs/platforms.md)",
        )
    if ours.size != theirs:
        effect = "a full node refuses pods that the scheduler sent" if ours.size > theirs else "some CPUs go unused"
        return RESERVATION.warning(
            f"the kubelet reserves {counted(theirs, 'CPU')}, but numapin reserves {ours}, so {effect}",
            "leave reservedCPUs and reservedCPUCount out of numapin's configuration, or make the kubelet's match",
        )
    agreement = "as many as the kubelet" if kubelet.doubt else "in step with the kubelet"
    return RESERVATION.ok(f"numapin reserves {ours}, {agreement}")


def check_which_cpus(kubelet: KubeletSettings) -> Iterator[Finding]:
    if kubelet.doubt:
        yield RESERVATION.unknown(f"cannot tell which CPUs the kubelet reserves: {kubelet.doubt}", _TO_SEE_THE_KUBELET)


def check_handed_out(plan: Plan, kubelet: KubeletSettings) -> Iterator[Finding]:
    """A kubelet that reserves a fraction of a CPU lets the scheduler hand out the rest of it."""
    count = plan.reserved.bit_count()
    if kubelet.reserved_millis is None or kubelet.reserved_count != count:
        return  # check_reservation speaks of that
    handed_out = count * 1000 - kubelet.reserved_millis
    said = f"the scheduler hands out {handed_out}m of the reserved CPUs"
    if handed_out > plan.shared_on_reserved:
        yield RESERVATION.warning(
            f"{said}, but shared containers may use {plan.shared_on_reserved}m, so a full node refuses pods",
            "leave sharedOnReserved out of numapin's configuration, and include the reserved CPUs in availableCPUs",
        )
    elif handed_out:
        yield RESERVATION.ok(f"{said}, which shared containers may use")


def check_isolated(plan: Plan, kubelet: KubeletSettings) -> Iterator[Finding]:
    """The kubelet knows nothing of isolcpus, so it offers those CPUs to every pod."""
    if not plan.isolated:
        return
    isolated, config = Reservation.of(plan.isolated), plan.config
    if not config.isolated_namespaces or config.isolated_cpus == "off":
        yield ISOLATED.warning(
            f"isolcpus sets {isolated} aside, and no pod may use isolated CPUs",
            "list namespaces in isolatedNamespaces and leave isolatedCPUs on, or take isolcpus off the boot arguments",
        )
    if not plan.ordinary:
        yield ISOLATED.warning(
            "every CPU that is not reserved is isolated, so shared containers run on the reserved "
            f"{Reservation.of(plan.reserved)}, and a Guaranteed pod that does not get isolated CPUs is refused",
            "leave some CPUs out of isolcpus, or set isolatedCPUs: prefer",
        )
    elif (kubelet.reserved_count or 0) < (plan.reserved | plan.isolated).bit_count():
        yield ISOLATED.warning(
            f"the scheduler counts the isolated {isolated} as cpu, but ordinary pods have only "
            f"{counted(plan.ordinary.bit_count(), 'CPU')}, so a full node refuses pods that the scheduler sent",
            "have Guaranteed pods request numapin.dev/exclusive-cpus or numapin.dev/isolated-cpus, or replace isolcpus "
            "with the chart's isolation.enabled",
        )


def check_reserved_room(ours: Reservation, config: Config, pods: Sequence[Pod]) -> Iterator[Finding]:
    confined = config.confined_namespaces or ()
    requested = sum(pod.request("cpu") for pod in pods if is_listed(pod.namespace, confined))
    if requested > ours.size * 1000:
        yield RESERVATION.warning(
            f"pods in {', '.join(confined)} request {requested}m, more than the "
            f"{counted(ours.size, 'CPU')} reserved, so some will run on shared CPUs",
            f"reserve {counted(-(-requested // 1000), 'CPU')} in the kubelet and in numapin",
        )
