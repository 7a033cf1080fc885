"""The runtime's end of one NRI connection. It shares no framing code with the plugin, and is as strict as Go's."""

import contextlib
import itertools
import queue
import socket
import struct
import threading

from numapin.nri.wire.ttrpc_pb2 import Request, Response, Status


class PluginGone(Exception):
    """The plugin hung up, broke the protocol or ran out of time."""


class Refused(Exception):
    """The plugin answered with an error."""

    def __init__(self, status):
        super().__init__(status.message)
        self.code = status.code


class PluginSocket:
    def __init__(self, connection, serve):
        """`serve(method, payload)` gets each call of the plugin on a new thread. It returns an error or None."""
        self._socket = connection
        self._serve = serve
        self._sending = threading.Lock()
        self._streams = itertools.count(1, 2)
        self._responses = queue.Queue()
        self.closed = threading.Event()
        threading.Thread(target=self._read, daemon=True).start()

    def call(self, method, payload, timeout, stated_timeout=None):
        stream = next(self._streams)
        request = Request(service="nri.pkg.api.v1alpha1.Plugin", method=method, payload=payload)
        request.timeout_nano = int((stated_timeout or timeout) * 1e9)
        self._send(1, stream, 1, request)
        try:
            answered, response = self._responses.get(timeout=timeout)
        except queue.Empty:
            raise PluginGone(f"no answer to {method}") from None
        if answered != stream:
            raise PluginGone(f"the connection was lost during {method}")
        if response.status.code:
            raise Refused(response.status)
        return response.payload

    def send_raw(self, data):
        with self._sending, contextlib.suppress(OSError):
            self._socket.sendall(data)

    def close(self):
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _send(self, connection, stream, kind, body):
        encoded = body.SerializeToString()
        message = struct.pack(">IIBB", len(encoded), stream, kind, 0) + encoded
        pieces = [piece for piece in (message[:4096], message[4096:]) if piece]
        self.send_raw(b"".join(struct.pack(">II", connection, len(piece)) + piece for piece in pieces))

    def _read(self):
        partial = {1: b"", 2: b""}
        with self._socket, self._socket.makefile("rb") as incoming, contextlib.suppress(OSError):
            while len(header := incoming.read(8)) == 8:
                connection, length = struct.unpack(">II", header)
                if not partial[connection] and length > 4096:
                    break  # the real runtime's reader fails with ENOMEM
                message = partial[connection] = partial[connection] + incoming.read(length)
                if len(message) >= 10 and len(message) == 10 + int.from_bytes(message[:4]):
                    partial[connection] = b""
                    self._receive(connection, int.from_bytes(message[4:8]), message[10:])
        self.closed.set()
        self._responses.put((None, None))

    def _receive(self, connection, stream, body):
        if connection == 1:
            self._responses.put((stream, Response.FromString(body)))
        else:
            threading.Thread(target=self._answer, args=(stream, Request.FromString(body)), daemon=True).start()

    def _answer(self, stream, request):
        error = self._serve(request.method, request.payload)
        self._send(2, stream, 2, Response(status=Status(code=2, message=error) if error else None))
