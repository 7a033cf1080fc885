"""Wires the parts together, and runs them until a signal or a fault.

Stopping changes nothing on the node or in the cluster: containers keep their CPUs, and the reports stay. Only a
released node loses its state files.
"""

import asyncio
import gc
import logging
import os
import signal
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

import uvloop

from numapin import __version__
from numapin.config.plan import make_plan
from numapin.control.api import ControlServer
from numapin.control.journal import Journal
from numapin.control.parts import Parts
from numapin.control.probes import ProbeServer
from numapin.control.reply_times import ReplyTimes
from numapin.control.socket_file import SOCKET_NAME
from numapin.dra.cdi import recover_claims
from numapin.dra.driver import DraDriver
from numapin.guard.installing import Installer
from numapin.guard.publishing import TableWriter
from numapin.guard.table import boot_id
from numapin.host.cgroups import Cgroups
from numapin.host.devices import DeviceLocator
from numapin.host.kubelet import LaunchFinder
from numapin.host.paths import HostPaths
from numapin.host.pod_cgroups import hugepage_limits
from numapin.host.sysfs import read_topology
from numapin.kube.client import KubeClient, connect
from numapin.kube.pods import PodWatch
from numapin.manager import ResourceManager
from numapin.manager.ports import Event, EventKind, Publisher, Snapshot
from numapin.model.ledger import Ledger
from numapin.monitor.config_source import ConfigSource
from numapin.monitor.housekeeping import Housekeeping
from numapin.monitor.monitor import Monitor
from numapin.monitor.partitions import PartitionChecks
from numapin.nri.late_starts import FILE_NAME as LATE_STARTS_FILE
from numapin.nri.late_starts import LateStarts
from numapin.nri.plugin import NriPlugin
from numapin.podresources.client import PodResources
from numapin.podresources.server import PodResourcesServer
from numapin.problems import ProblemSource
from numapin.reporting.events import EventSender
from numapin.reporting.reporter import Reporter
from numapin.store.lock import locked
from numapin.store.sqlite import FILE_NAME as STORE_FILE
from numapin.store.sqlite import SqliteStore, Stored
from numapin.topology.cpuset import format_cpulist
from numapin.topology.reported import Topology
from numapin.tuning.average_quotas import AverageQuotas
from numapin.tuning.reconciler import Tuner
from numapin.tuning.settings import HostSettings

log = logging.getLogger(__name__)

_SWITCH_SECONDS = 0.0001  # by default a watch's thread could keep an NRI reply waiting for 5 ms
_YOUNG_COLLECTIONS_PER_FULL = 200  # a full one holds up replies for 50 ms beside 2,500 containers, and finds little


@dataclass(frozen=True, slots=True)
class DaemonSettings:
    node_name: str
    paths: HostPaths
    config: Path | None
    kubeconfig: Path | None
    standalone: bool
    http: tuple[str, int]
    control_port: int | None
    install_guard: bool = False
    guard_refuses: bool = True


class _Runner(Protocol):
    async def run(self) -> None: ...


class _Publishers(list[Publisher]):
    """All that read the manager's snapshots, in the order in which they get them."""

    def publish(self, snapshot: Snapshot) -> None:
        for publisher in self:
            publisher.publish(snapshot)


def run(settings: DaemonSettings) -> None:
    sys.setswitchinterval(_SWITCH_SECONDS)
    paths = settings.paths
    topology = read_topology(paths.sys)
    client = None if settings.standalone else connect(settings.kubeconfig)
    with locked(paths.state_dir):
        with closing(SqliteStore(paths.state_dir, boot_id(paths))) as store:
            uvloop.run(_until_signalled(daemon := _Daemon(settings, topology, client, store)))
        if daemon.is_released() and not any(store.load_originals().values()) and not any(recover_claims(paths.cdi_dir)):
            _delete_state(paths.state_dir)


def _delete_state(state_dir: Path) -> None:
    """An uninstall is to leave no file. The directories stay, since other pods may have mounted them."""
    for name in (STORE_FILE, LATE_STARTS_FILE, SOCKET_NAME):
        with suppress(OSError):
            (state_dir / name).unlink()


async def _until_signalled(daemon: _Runner) -> None:
    task = asyncio.create_task(daemon.run())
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    try:
        await task
    except asyncio.CancelledError:
        log.info("stopped; containers keep their CPUs")
    except ExceptionGroup as group:
        raise group.exceptions[0] from None


class _Daemon:
    def __init__(
        self, settings: DaemonSettings, topology: Topology, client: KubeClient | None, store: SqliteStore
    ) -> None:
        self._settings = settings
        self._topology = topology
        self._client = client
        self._store = store
        self._journal = Journal()
        self._events = EventSender(client, settings.node_name) if client else None
        self._devices = DeviceLocator(settings.paths.sys)
        self._table = TableWriter(settings.paths, refuse=settings.guard_refuses)
        self._host_settings = HostSettings(settings.paths)
        self._publishers = _Publishers()
        self.is_released: Callable[[], bool] = lambda: False
        self._pod_resources = PodResourcesServer(
            settings.paths.own_pod_resources, settings.paths.kubelet_pod_resources, standalone=client is None
        )

    async def run(self) -> None:
        settings = self._settings
        launch = LaunchFinder(settings.paths)
        configs = ConfigSource(settings.config, settings.paths.kubelet_dir, self._client, settings.node_name, launch)
        reporter = Reporter(self._client, settings.node_name, settings.paths.kubelet_dir) if self._client else None
        stored = self._store.load()
        tuning = Tuner(self._host_settings.drivers, self._store, self._notify)
        async with asyncio.TaskGroup() as tasks:
            if configs.watch:
                tasks.create_task(configs.watch.run())
            manager = await self._manager(stored, configs, tuning)
            self.is_released = lambda: manager.released
            for runner in self._runners(manager, stored, configs, reporter, tuning):
                tasks.create_task(runner.run())
            tasks.create_task(self._table.run(manager.snapshot))
            gc.freeze()  # later collections, some during a reply, need not walk the imported modules
            gc.set_threshold(*gc.get_threshold()[:2], _YOUNG_COLLECTIONS_PER_FULL)
            gc.enable()

    async def _manager(self, stored: Stored, configs: ConfigSource, tuning: Tuner) -> ResourceManager:
        machine = self._topology.layout()
        ledger = _recovered(self._settings.paths) if stored.ledger is None else stored.ledger
        plan = make_plan(machine, stored.config or await configs.first(machine), ledger.exclusive)
        cgroups = Cgroups(self._settings.paths.cgroups)
        manager = ResourceManager(
            plan,
            ledger,
            self._store,
            self._publishers,
            self._notify,
            own_pod_uid=os.environ.get("NUMAPIN_POD_UID", ""),
            locate=self._devices.named,
            resident=lambda container: cgroups.mapped_memory(container.cgroups_path) or {},
            obstacles=self._host_settings.obstacles,
            guard=self._table,
            cpusets=self._host_settings.cpusets(tuning),
            hugepage_limits=partial(hugepage_limits, self._settings.paths.cgroups),
        )
        manager.store_all()
        if stored.config is None:  # a release deletes it too
            manager.note_first_install()
        if self._client:
            manager.expect_pods()
        configs.apply(manager)
        if not manager.pinning_enabled:
            self._table.publish(manager.snapshot())  # without waiting for the runtime
        reserved = format_cpulist(manager.plan.reserved)
        log.info("starting", extra={"version": __version__, "mode": manager.plan.config.mode, "reserved": reserved})
        if configs.kubelet.conflict:
            log.error(configs.kubelet.conflict)
        return manager

    def _runners(
        self,
        manager: ResourceManager,
        stored: Stored,
        configs: ConfigSource,
        reporter: Reporter | None,
        tuning: Tuner,
    ) -> list[_Runner]:
        settings, client, replies = self._settings, self._client, ReplyTimes()
        node_name, paths = settings.node_name, settings.paths
        housekeeping = Housekeeping(manager, configs, paths, self._topology)
        pod_resources = PodResources(
            paths.kubelet_pod_resources, paths.sys, manager.devices_located, manager.inventory_read
        )
        averages = AverageQuotas(manager, paths.cgroups, self._notify)
        nri = NriPlugin(manager, paths, self._devices, replies.observe, averages.before_update)
        late_starts = LateStarts(
            manager,
            paths,
            self._notify,
            lambda: nri.synchronized,
            has_api_server=client is not None,
            last_run_enforced=stored.config is not None and stored.config.mode != "observe",
        )
        monitor = Monitor(manager, paths, self._notify)
        dra = DraDriver(
            manager, client, paths, node_name, self._store.synced, reporter.device_shapes if reporter else dict
        )
        pod_watch = PodWatch(client, node_name, manager) if client else None
        installer = Installer(paths, lambda: self._table.content, self._table.changed, enabled=settings.install_guard)
        sources: list[ProblemSource] = [nri, self._store, self._table, configs, dra, late_starts, installer]
        sources += self._pod_resources, housekeeping, monitor, tuning, averages
        if reporter and pod_watch:
            sources += reporter, pod_watch, pod_resources  # a standalone node may have no kubelet to ask for devices
        parts = Parts(
            node_name=node_name,
            paths=paths,
            manager=manager,
            nri=nri,
            dra=dra,
            reporter=reporter,
            monitor=monitor,
            tuning=tuning,
            average_quotas=averages,
            isolation=manager.isolation,
            guard_installer=installer,
            journal=self._journal,
            replies=replies,
            configs=configs,
            store=self._store,
            housekeeping=housekeeping,
            problem_sources=sources,
        )
        isolation_checks = PartitionChecks(manager)
        # These only take a note, so a fault in a later one cannot keep a snapshot from them.
        self._publishers += late_starts, nri, dra, monitor, isolation_checks, pod_resources
        self._publishers += self._table, tuning, averages, *([reporter] if reporter else ()), self._pod_resources
        servers = ProbeServer(parts, *settings.http), ControlServer(parts, settings.control_port, client)
        runners: list[_Runner | None] = [nri, *servers, dra, monitor, tuning, isolation_checks, housekeeping, installer]
        runners += late_starts, pod_resources, self._pod_resources, reporter, self._events, pod_watch, averages
        return [runner for runner in runners if runner]

    def _notify(self, notice: Event) -> None:
        asyncio.get_running_loop().call_soon(self._spread, notice)  # once the reply is out

    def _spread(self, notice: Event) -> None:
        level = logging.INFO if notice.kind in (EventKind.PLACED, EventKind.MOVED) else logging.WARNING
        subject = {notice.subject.lower(): f"{notice.namespace}/{notice.name}", "container": notice.container}
        log.log(level, notice.message, extra={"reason": notice.kind.value, **subject})
        self._journal.add(notice)
        if self._events:
            self._events.notice(notice)


def _recovered(paths: HostPaths) -> Ledger:
    ledger = Ledger()
    for grant in recover_claims(paths.cdi_dir):
        if grant.cpus & ledger.exclusive:
            log.error("a CDI file names CPUs of another claim, and is passed over", extra={"claim": str(grant)})
        else:
            ledger = ledger.changed(add=[grant])
    return ledger
