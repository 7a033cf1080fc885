"""The NRI plugin: stays connected to the runtime, and says why when it is not."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from numapin.backoff import Backoff
from numapin.host.devices import DeviceLocator
from numapin.host.paths import HostPaths
from numapin.manager.manager import ResourceManager
from numapin.nri.connection import Connection
from numapin.nri.dialling import dial, either, shake_hands
from numapin.nri.events import Events
from numapin.nri.pushing import Pusher, Way
from numapin.nri.session import Session

log = logging.getLogger(__name__)

_WAITING = "waiting for the runtime to list its containers, which it does once none is being stopped"


class Runtime(NamedTuple):
    name: str
    version: str
    nri_version: str
    """Empty before NRI 0.12."""
    way: Way
    """How running containers are updated when no event is due."""


class NriPlugin:
    def __init__(
        self,
        manager: ResourceManager,
        paths: HostPaths,
        devices: DeviceLocator,
        on_reply: Callable[[str, float], None],
    ) -> None:
        """`on_reply` hears the name of each request and the seconds it took, once the reply is on its way."""
        self._manager = manager
        self._paths = paths
        self._events = Events(manager, devices, paths.cgroups)
        self._on_reply = on_reply
        self._active: tuple[Session, Pusher] | None = None
        self.trouble: str | None = "not connected to the container runtime yet"

    @property
    def synchronized(self) -> bool:
        return self._active is not None

    @property
    def runtime(self) -> Runtime | None:
        if not self._active:
            return None
        session, pusher = self._active
        told = session.runtime
        return Runtime(told.runtime_name, told.runtime_version, told.nri_version, pusher.way)

    @property
    def update_trouble(self) -> str | None:
        return self._active[1].trouble if self._active else None

    async def run(self) -> None:
        # A handshake can stall every container operation on the node, so a failing one is not repeated eagerly.
        backoff = Backoff(0.1, 30)
        while True:
            new_session = partial(Session, self._events, self._on_reply, self._events.runtime_connected)
            session, connection = await dial(self._paths.nri_socket, new_session, Backoff(0.05, 1), self._report)
            try:
                self.trouble = _WAITING
                trouble = await shake_hands(session, connection, "numapin", "50")
                if not trouble:
                    backoff.reset()
                    trouble = await self._serve(session, connection)
            finally:
                self._active = None
                connection.close("the agent hung up")
            self._report(f"{trouble}; connecting again. Only the guard pins containers meanwhile")
            await asyncio.sleep(backoff.delay())

    async def _serve(self, session: Session, connection: Connection) -> str:
        pusher = Pusher(self._manager, self._events, connection, session.runtime, self._paths)
        self._manager.on_pending = pusher.wake
        self._active, self.trouble = (session, pusher), None
        told = session.runtime
        log.info("synchronized with %s %s", told.runtime_name, told.runtime_version, extra={"updates": pusher.way})
        pushing = asyncio.create_task(pusher.run())
        try:
            await either(pushing, connection.closed)
        finally:
            pushing.cancel()
        if connection.closed.done():
            return connection.closed.result()
        log.error("cannot update running containers", exc_info=pushing.exception())
        return "pushing updates failed"

    def _report(self, trouble: str) -> None:
        if trouble != self.trouble:
            log.warning("%s", trouble)
        self.trouble = trouble
