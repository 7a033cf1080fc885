"""The NRI plugin: stays connected to the runtime, and says why when it is not."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from numapin.backoff import Backoff
from numapin.host.devices import DeviceLocator
from numapin.host.paths import HostPaths
from numapin.manager.manager import ResourceManager
from numapin.nri.connection import CallFailed, Connection
from numapin.nri.events import Events
from numapin.nri.pushing import Pusher, Way
from numapin.nri.session import Session
from numapin.nri.wire.nri_pb2 import RegisterPluginRequest

log = logging.getLogger(__name__)

_REGISTRATION = RegisterPluginRequest(plugin_name="numapin", plugin_idx="50").SerializeToString()
_LISTENING_INTERVAL = 0.05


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
        self._events = Events(manager, devices)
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

    async def run(self) -> None:
        # A handshake can stall every container operation on the node, so a failing one is not repeated eagerly.
        backoff = Backoff(0.1, 30)
        while True:
            session, connection = await self._dial()
            try:
                trouble = await self._shake_hands(session, connection)
                if not trouble:
                    backoff.reset()
                    trouble = await self._serve(session, connection)
            finally:
                self._active = None
                connection.close("the agent hung up")
            self._report(f"{trouble}; connecting again. Containers start unpinned meanwhile")
            await asyncio.sleep(backoff.delay())

    async def _dial(self) -> tuple[Session, Connection]:
        backoff = Backoff(0.05, 1)  # dialling is cheap, and containers start unpinned until it succeeds
        path = self._paths.nri_socket
        while True:
            session = Session(self._events, self._on_reply)  # anew, as its clock for Synchronize starts now
            protocol = partial(Connection, session.serve, session.served)
            try:
                _, connection = await asyncio.get_running_loop().create_unix_connection(protocol, str(path))
            except OSError as error:
                self._report(_why_not_connected(path, error))
                await asyncio.sleep(backoff.delay())
            else:
                return session, connection

    async def _shake_hands(self, session: Session, connection: Connection) -> str | None:
        """Why the plugin is not active, if so. After a failed or late Synchronize, the runtime may not hang up."""
        self.trouble = "waiting for the runtime to list its containers, which it does once none is being stopped"
        registration = asyncio.create_task(_register(connection))
        try:
            while not (session.handshake.done() or connection.closed.done()):  # no deadline: see `trouble`
                session.still_listening()
                await _either(session.handshake, connection.closed, _LISTENING_INTERVAL)
        finally:
            registration.cancel()
        return session.handshake.result() if session.handshake.done() else connection.closed.result()

    async def _serve(self, session: Session, connection: Connection) -> str:
        pusher = Pusher(self._manager, connection, session.runtime.nri_version, self._paths.cri_socket)
        self._manager.on_pending = pusher.wake
        self._active, self.trouble = (session, pusher), None
        told = session.runtime
        log.info("synchronized with %s %s", told.runtime_name, told.runtime_version, extra={"updates": pusher.way})
        pushing = asyncio.create_task(pusher.run())
        try:
            await _either(pushing, connection.closed)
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


async def _either(one: asyncio.Future[Any], other: asyncio.Future[Any], timeout: float | None = None) -> None:
    await asyncio.wait([one, other], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)


async def _register(connection: Connection) -> None:
    try:
        await connection.call("RegisterPlugin", _REGISTRATION)
    except CallFailed as error:
        connection.close(f"the runtime refused to register numapin: {error}")


def _why_not_connected(path: Path, error: OSError) -> str:
    if isinstance(error, FileNotFoundError):
        return (
            f"there is no NRI socket at {path}. Turn NRI on in the runtime and restart it (containerd: disable = false "
            'under [plugins."io.containerd.nri.v1.nri"]; CRI-O: enable_nri = true), or give its path with --nri-socket'
        )
    if isinstance(error, ConnectionRefusedError):
        return f"nothing listens on the NRI socket {path}. Check that the runtime is running, with NRI turned on"
    if isinstance(error, PermissionError):
        return f"no permission to open the NRI socket {path}. Run the agent as root"
    return f"cannot connect to the NRI socket {path}: {error.strerror or error}. Check --nri-socket"
