"""The running parts of an agent, as its probes, metrics and control API look at them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from numapin.app.journal import Journal
from numapin.app.monitor import Monitor
from numapin.app.reply_times import ReplyTimes
from numapin.dra.driver import DraDriver
from numapin.guard.installing import Installer
from numapin.host.kubelet import KubeletSettings
from numapin.host.paths import HostPaths
from numapin.kube.pods import PodWatch
from numapin.manager.isolation import Isolation
from numapin.manager.manager import ResourceManager
from numapin.nri.plugin import NriPlugin
from numapin.reporting.reporter import Reporter
from numapin.topology import Topology
from numapin.tuning.reconciler import Tuner


class Check(NamedTuple):
    name: str
    trouble: str | None
    is_vital: bool = False
    """Exclusive CPUs cannot be promised while it fails. Its trouble names no pod, so a probe may show it."""


@dataclass(frozen=True, slots=True)
class Parts:
    node_name: str
    paths: HostPaths
    manager: ResourceManager
    nri: NriPlugin
    dra: DraDriver
    reporter: Reporter | None
    pod_watch: PodWatch | None
    monitor: Monitor
    tuning: Tuner
    isolation: Isolation
    journal: Journal
    replies: ReplyTimes
    config_trouble: Callable[[], str | None]
    kubelet: Callable[[], KubeletSettings]
    store_trouble: Callable[[], str | None]
    topology: Callable[[], Topology]
    node_labels: Callable[[], Mapping[str, str]]
    guard_installer: Installer | None = None
    guard_trouble: Callable[[], str | None] = lambda: None
    late_start_trouble: Callable[[], str | None] = lambda: None
    devices_trouble: Callable[[], str | None] = lambda: None
    topology_trouble: Callable[[], str | None] = lambda: None
    reservation_trouble: Callable[[], str | None] = lambda: None
    pod_resources_trouble: Callable[[], str | None] = lambda: None
    update_trouble: Callable[[], str | None] = lambda: None
    confined: Callable[[], Mapping[str, str]] = dict
    not_applied: Callable[[], Mapping[str, str]] = dict

    def checks(self) -> list[Check]:
        unregistered = None if self.dra.registered else "the kubelet has not registered the driver"
        return [
            Check("nri", self.nri.trouble, is_vital=True),
            Check("store", self.store_trouble() or self.guard_trouble(), is_vital=True),
            Check("config", self.config_trouble()),
            Check("kubelet", self.kubelet().conflict, is_vital=self.manager.pinning_enabled),
            # Without an API server there are no claims to prepare.
            Check("dra", self.dra.trouble or (unregistered if self.reporter else None)),
            *([Check("pods", self.pod_watch.trouble)] if self.pod_watch else ()),
            *(Check(lane.name, lane.trouble) for lane in (self.reporter.lanes if self.reporter else ())),
            *([Check("released", "the node has been released")] if self.manager.released else ()),
        ]

    @property
    def is_ready(self) -> bool:
        return not any(check.trouble for check in self.checks() if check.is_vital)
