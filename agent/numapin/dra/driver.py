"""The DRA driver as a whole: it keeps its sockets, its CDI files and the claims' status in step with the ledger."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from numapin.dra.cdi import CdiDirectory, CdiError
from numapin.dra.endpoint import Endpoint, SocketError
from numapin.dra.service import ClaimService
from numapin.dra.status import StatusWriter
from numapin.host.paths import HostPaths
from numapin.kube.client import KubeClient
from numapin.manager.manager import ResourceManager
from numapin.policy.devices import COMPATIBLE_DRIVER, DRIVER, is_compatible

log = logging.getLogger(__name__)

_CHECK_SECONDS = 1.0
_LEAK_CHECK_SECONDS = 20.0  # costs one GET for each claim that has no container


class DraDriver:
    def __init__(
        self,
        manager: ResourceManager,
        client: KubeClient | None,
        paths: HostPaths,
        node_name: str,
        synced: Callable[[], Awaitable[None]],
    ) -> None:
        """`synced` returns once the stored claims are on the disk."""
        self._manager = manager
        self._cdi = CdiDirectory(paths.cdi_dir)
        self._status = StatusWriter(manager, client) if client else None
        service = self._service = ClaimService(manager, client, self._cdi, node_name, self._show_status, synced)
        self._own = Endpoint(DRIVER, service, paths)
        self._compatible = Endpoint(COMPATIBLE_DRIVER, service, paths)
        self._faults: list[str] = []

    @property
    def registered(self) -> bool:
        return self._own.registered

    @property
    def trouble(self) -> str | None:
        return "; ".join(filter(None, [*self._faults, self._own.rejection, self._compatible.rejection])) or None

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                if self._status:
                    tasks.create_task(self._status.run())
                    tasks.create_task(self._free_leaked())
                while True:
                    await self._put_right()
                    await asyncio.sleep(_CHECK_SECONDS)
        finally:
            await asyncio.gather(self._own.close(), self._compatible.close())

    async def _free_leaked(self) -> None:
        while not self._manager.synchronized:
            await asyncio.sleep(_CHECK_SECONDS)
        while True:
            try:
                await self._service.free_leaked()
            except Exception:
                log.exception("cannot look for leaked claims; trying again")
            await asyncio.sleep(_LEAK_CHECK_SECONDS)

    async def _put_right(self) -> None:
        faults = []
        try:
            self._cdi.match(self._manager.ledger.claims)
        except CdiError as error:
            faults.append(str(error))
        try:
            await self._own.keep_open()
            await (self._compatible.keep_open() if self._serves_compatible_claims() else self._compatible.close())
        except SocketError as error:
            faults.append(str(error))
        for fault in set(faults) - set(self._faults):
            log.error("claims cannot be served", extra={"error": fault})
        self._faults = faults
        self._show_status()

    def _serves_compatible_claims(self) -> bool:
        """Registering takes the name from dra-driver-cpu, so observe mode does not. A held claim needs unpreparing."""
        manager = self._manager
        if manager.plan.config.dra.dra_cpu_compatibility and manager.pinning_enabled:
            return True
        return any(is_compatible(device) for claim in manager.ledger.claims.values() for device in claim.devices)

    def _show_status(self) -> None:
        if self._status:
            self._status.wake()
