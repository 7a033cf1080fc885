"""One socket to the runtime, with calls in both directions.

Requests are answered inside `data_received`. No task is started for them and nothing else runs between a request
and its reply, which is both the fastest way and the reason why the manager needs no lock.
"""

import asyncio
import itertools
import time
from collections.abc import Callable
from typing import cast

from numapin.errors import NumapinError
from numapin.nri import ttrpc
from numapin.nri.wire.ttrpc_pb2 import Request, Response


class CallFailed(NumapinError):
    """A call is, or was, answered with an error."""

    def __init__(self, message: str, code: int = ttrpc.UNKNOWN) -> None:
        super().__init__(message)
        self.code = code


class Connection(asyncio.Protocol):
    """`serve` returns the payload of the reply, or raises CallFailed. `served` hears how long it took, afterwards."""

    def __init__(self, serve: Callable[[Request], bytes], served: Callable[[float], None]) -> None:
        self._serve = serve
        self._served = served
        self._demultiplexer = ttrpc.Demultiplexer()
        self._from_caller = ttrpc.Reader()
        self._from_callee = ttrpc.Reader()
        self._stream_ids = itertools.count(1, 2)
        self._calls: dict[int, asyncio.Future[Response]] = {}
        self.closed: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """Its result is the reason."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(0)  # or uvloop would send a reply only once `served` has returned

    def connection_lost(self, exc: Exception | None) -> None:
        self.close(f"the connection broke: {exc}" if exc else "the runtime closed the connection")

    def close(self, reason: str) -> None:
        if not self.closed.done():
            self.closed.set_result(reason)
            self._transport.close()
            for answer in self._calls.values():
                answer.cancel()

    def data_received(self, data: bytes) -> None:
        arrived = time.perf_counter()
        try:
            for connection, piece in self._demultiplexer.feed(data):
                if connection == ttrpc.PLUGIN_SERVICE:
                    for stream, request in self._from_caller.requests(piece):
                        self._transport.write(ttrpc.frame(connection, self._answer(stream, request)))
                        self._served(time.perf_counter() - arrived)
                elif connection == ttrpc.RUNTIME_SERVICE:
                    for stream, response in self._from_callee.responses(piece):
                        self._deliver(stream, response)
        except ttrpc.ProtocolError as error:
            self.close(str(error))

    async def call(self, method: str, payload: bytes) -> None:
        """Call the runtime and wait for its answer, however long that takes: a call cannot be withdrawn."""
        if self.closed.done():
            raise CallFailed(self.closed.result())
        stream = next(self._stream_ids)
        request = ttrpc.request(stream, ttrpc.RUNTIME_SERVICE_NAME, method, payload)
        self._transport.write(ttrpc.frame(ttrpc.RUNTIME_SERVICE, request))
        answer = self._calls[stream] = asyncio.get_running_loop().create_future()
        try:
            await asyncio.wait([answer])
        finally:
            del self._calls[stream]
        if answer.cancelled():
            raise CallFailed(self.closed.result())
        if (status := answer.result().status).code:
            raise CallFailed(status.message, status.code)

    def _answer(self, stream: int, request: Request) -> bytes:
        try:
            return ttrpc.response(stream, self._serve(request))
        except CallFailed as error:
            return ttrpc.error_response(stream, error.code, str(error))

    def _deliver(self, stream: int, response: Response) -> None:
        answer = self._calls.get(stream)
        if answer and not answer.done():
            answer.set_result(response)
