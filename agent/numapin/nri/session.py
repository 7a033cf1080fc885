"""What the runtime calls on one connection: Configure, Synchronize, and then events in either of their two forms."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from numapin.nri import ttrpc
from numapin.nri.connection import CallFailed
from numapin.nri.trimming import Wanted, trimmed
from numapin.nri.wire import nri_pb2 as wire
from numapin.nri.wire.ttrpc_pb2 import Request

log = logging.getLogger(__name__)

_SEND_MORE = wire.SynchronizeResponse(more=True).SerializeToString()
_EVENT_NAMES = {number: name.title().replace("_", "") for name, number in wire.Event.items()}

EventMessage = wire.EventRequest | wire.StateChangeRequest


class EventHandlers(Protocol):
    @property
    def handlers(self) -> Mapping[str, object]:
        """Its keys are the events to subscribe to."""

    @property
    def wanted(self) -> Wanted: ...

    def handle(self, name: str, event: EventMessage) -> bytes: ...

    def synchronize(self, pods: Sequence[wire.PodSandbox], containers: Sequence[wire.Container]) -> bytes: ...


class Session:
    def __init__(
        self,
        events: EventHandlers,
        on_reply: Callable[[str, float], None],
        on_runtime: Callable[[wire.ConfigureRequest], None] = lambda _runtime: None,
    ) -> None:
        self._on_runtime = on_runtime
        self._events = events
        self._on_reply = on_reply
        self._serving = ""
        self._snapshot = wire.SynchronizeRequest()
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
        self._on_reply(self._serving, seconds)

    def _trimmed(self, request: Request) -> bytes:
        return trimmed(request.payload, self._events.wanted, state_change=request.method == "StateChange")

    def _configure(self, request: wire.ConfigureRequest) -> bytes:
        self.runtime = request
        self._on_runtime(request)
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
            self._snapshot.more = False
            self._snapshot.MergeFromString(self._trimmed(request))
            if self._snapshot.more:
                return _SEND_MORE
            snapshot, self._snapshot = self._snapshot, wire.SynchronizeRequest()
            reply = self._events.synchronize(snapshot.pods, snapshot.containers)
        except Exception as fault:
            log.exception("cannot synchronize with the runtime")
            self._end_handshake(f"Synchronize failed: {fault}")
            raise CallFailed(f"numapin: {fault}") from fault
        late = time.monotonic() > self._deadline
        self._end_handshake("Synchronize was answered too late; is the agent short of CPU time?" if late else None)
        return reply

    def _end_handshake(self, trouble: str | None) -> None:
        if not self.handshake.done():
            self.handshake.set_result(trouble)
