"""The NRI plugin. It stays connected to the runtime, answers its calls, and says why when it is not connected."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from numapin.backoff import Backoff
from numapin.host.devices import DeviceLocator
from numapin.host.paths import HostPaths
from numapin.manager.manager import ResourceManager
from numapin.manager.ports import Snapshot
from numapin.nri import ttrpc
from numapin.nri.connection import CallFailed, Connection
from numapin.nri.events import Events
from numapin.nri.pushing import Pusher, PushMethod
from numapin.nri.trimming import trimmed
from numapin.nri.wire import nri_pb2 as wire
from numapin.nri.wire.ttrpc_pb2 import Request
from numapin.problems import Problem, ProblemKind

log = logging.getLogger(__name__)

_SEND_MORE = wire.SynchronizeResponse(more=True).SerializeToString()
_EVENT_NAMES = {number: name.title().replace("_", "") for name, number in wire.Event.items()}
_LISTENING_INTERVAL = 0.05
_WAITING = "waiting for the runtime to list its containers, which it does once none is being stopped"


class Runtime(NamedTuple):
    name: str
    version: str
    nri_version: str
    """Empty before NRI 0.12."""
    way: PushMethod
    """How running containers are updated when no event is due."""


class Session:
    """Serves one connection: Configure, Synchronize, and then events in either of their two forms."""

    def __init__(self, events: Events, on_reply: Callable[[str, float], None]) -> None:
        self._events = events
        self._on_reply = on_reply
        self._serving = ""
        self._listing = wire.SynchronizeRequest()
        self._listening_at = deque([time.monotonic()], maxlen=2)
        self._deadline: float | None = None
        self.runtime = wire.ConfigureRequest()
        self.handshake: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        """Done once Synchronize is answered. Its result is why the runtime will not accept that answer, if so."""

    def still_listening(self) -> None:
        """Call this often during the handshake.

        A request says how much time is left, but not when it was sent, and a starved process reads it late. It was
        sent after the last call but one, though, or it would have been read by now.
        """
        self._listening_at.append(time.monotonic())

    def serve(self, request: Request) -> bytes:
        self._serving = method = request.method
        try:
            if method in self._events.handlers:
                return self._events.handle(method, wire.EventRequest.FromString(self._trimmed(request)))
            if method == "StateChange":
                return self._state_change(wire.StateChangeRequest.FromString(self._trimmed(request)))
            if method == "Synchronize":
                return self._synchronize(request)
            if method == "Configure":
                return self._configure(wire.ConfigureRequest.FromString(request.payload))
        except CallFailed:
            raise
        except Exception:
            log.exception("cannot answer %s; the runtime goes on without numapin's say", method)
            return b""
        self._serving = "Unknown"  # the name becomes a metric's label
        raise CallFailed(f"numapin does not serve {method}", ttrpc.UNIMPLEMENTED)

    def served(self, seconds: float) -> None:
        self._events.replied()
        self._on_reply(self._serving, seconds)

    def _trimmed(self, request: Request) -> bytes:
        return trimmed(request.payload, self._events.wanted, state_change=request.method == "StateChange")

    def _configure(self, request: wire.ConfigureRequest) -> bytes:
        self.runtime = request
        self._events.runtime_connected(request)
        wanted = sum(1 << number - 1 for number, name in _EVENT_NAMES.items() if name in self._events.handlers)
        return wire.ConfigureResponse(events=wanted).SerializeToString()

    def _state_change(self, change: wire.StateChangeRequest) -> bytes:
        name = _EVENT_NAMES.get(change.event, "")
        if name in self._events.handlers:
            self._serving = name
            self._events.handle(name, change)
        return b""

    def _synchronize(self, request: Request) -> bytes:
        if self._deadline is None:  # one timeout covers all parts
            self._deadline = self._listening_at[0] + (request.timeout_nano / 1e9 or math.inf)
        try:
            self._listing.more = False
            self._listing.MergeFromString(self._trimmed(request))
            if self._listing.more:
                return _SEND_MORE
            listing, self._listing = self._listing, wire.SynchronizeRequest()
            reply = self._events.synchronize(listing.pods, listing.containers)
        except Exception as fault:
            log.exception("cannot synchronize with the runtime")
            self._end_handshake(f"Synchronize failed: {fault}")
            raise CallFailed(f"numapin: {fault}") from fault
        late = time.monotonic() > self._deadline
        self._end_handshake("Synchronize was answered too late; is the agent short of CPU time?" if late else None)
        return reply

    def _end_handshake(self, failure: str | None) -> None:
        if not self.handshake.done():
            self.handshake.set_result(failure)


class NriPlugin:
    def __init__(
        self,
        manager: ResourceManager,
        paths: HostPaths,
        devices: DeviceLocator,
        on_reply: Callable[[str, float], None],
        before_update: Callable[[Iterable[str]], None] = lambda _container_ids: None,
    ) -> None:
        """`on_reply` hears the name of each request and the seconds it took, once the reply is on its way."""
        self._manager = manager
        self._paths = paths
        self._events = Events(manager, devices, paths.cgroups, before_update)
        self._on_reply = on_reply
        self._active: tuple[Session, Pusher] | None = None
        self._error: str | None = "not connected to the container runtime yet"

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

    def problems(self) -> list[Problem]:
        return self._active[1].problems() if self._active else ProblemKind.NRI.cases(self._error)

    def publish(self, snapshot: Snapshot) -> None:
        if snapshot.pending and self._active:
            self._active[1].wake()

    async def run(self) -> None:
        # A handshake can stall every container operation on the node, so a failing one is not repeated eagerly.
        backoff = Backoff(0.1, 30)
        while True:
            session, connection = await self._dial()
            try:
                self._error = _WAITING
                if not (cause := await _shake_hands(session, connection)):
                    backoff.reset()
                    cause = await self._serve(session, connection)
            finally:
                self._active = None
                connection.close("the agent hung up")
            self._report(f"{cause}; connecting again. Only the guard pins containers meanwhile")
            await asyncio.sleep(backoff.delay())

    async def _dial(self) -> tuple[Session, Connection]:
        path, backoff = self._paths.nri_socket, Backoff(0.05, 1)
        while True:
            session = Session(self._events, self._on_reply)  # anew, as its clock for Synchronize starts now
            protocol = partial(Connection, session.serve, session.served)
            try:
                return session, (await asyncio.get_running_loop().create_unix_connection(protocol, str(path)))[1]
            except OSError as error:
                self._report(_why_not_connected(path, error))
                await asyncio.sleep(backoff.delay())

    async def _serve(self, session: Session, connection: Connection) -> str:
        pusher = Pusher(self._manager, self._events, connection, session.runtime, self._paths)
        self._active, self._error = (session, pusher), None
        told = session.runtime
        log.info("synchronized with %s %s", told.runtime_name, told.runtime_version, extra={"updates": pusher.way})
        pushing = asyncio.create_task(pusher.run())
        try:
            ends: list[asyncio.Future[Any]] = [pushing, connection.closed]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        finally:
            pushing.cancel()
        if connection.closed.done():
            return connection.closed.result()
        log.error("cannot update running containers", exc_info=pushing.exception())
        return "pushing updates failed"

    def _report(self, message: str) -> None:
        if message != self._error:
            log.warning("%s", message)
        self._error = message


async def _shake_hands(session: Session, connection: Connection) -> str | None:
    """Returns why the plugin is not active, if so. After a failed or late Synchronize, the runtime may not hang up."""
    registration = asyncio.create_task(_register(connection))
    ends: list[asyncio.Future[Any]] = [session.handshake, connection.closed]
    try:
        # There is no deadline, because the runtime sends Synchronize only once no container is being stopped.
        while not (session.handshake.done() or connection.closed.done()):
            session.still_listening()
            await asyncio.wait(ends, timeout=_LISTENING_INTERVAL, return_when=asyncio.FIRST_COMPLETED)
    finally:
        registration.cancel()
    return session.handshake.result() if session.handshake.done() else connection.closed.result()


async def _register(connection: Connection) -> None:
    request = wire.RegisterPluginRequest(plugin_name="numapin", plugin_idx="50")
    try:
        await connection.call("RegisterPlugin", request.SerializeToString())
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
