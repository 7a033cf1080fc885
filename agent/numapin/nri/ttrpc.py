"""Unary ttrpc calls as bytes, and NRI's multiplexer, which carries two streams of them over one socket. No I/O.

A message is a header (body length, stream id, type, flags) and a protobuf body. A response repeats the stream
id of its request.

A frame is a connection id and a length, both 32-bit big-endian, and then that many bytes of the stream.
"""

import struct
from typing import TypeVar

from google.protobuf.message import DecodeError

from numapin.errors import NumapinError
from numapin.nri.wire.ttrpc_pb2 import Request, Response, Status

PLUGIN_SERVICE = 1  # the runtime calls, the plugin answers
RUNTIME_SERVICE = 2  # the plugin calls, the runtime answers

LARGEST_FRAME = 16 * 1024 * 1024  # the most that any NRI release sends

# The runtime hands whole frames to a reader with a buffer of this size, and drops the connection if the first
# frame of a message does not fit. The rest goes in one frame, because it queues only 256 of them.
LARGEST_FIRST_FRAME = 4096

_FRAME_HEADER = struct.Struct(">II")

LARGEST_SENT = 4 * 1024 * 1024  # what the runtime accepts
LARGEST_RECEIVED = 64 * 1024 * 1024  # before NRI 0.7, a whole node's state comes in one message of any size

RUNTIME_SERVICE_NAME = "nri.pkg.api.v1alpha1.Runtime"

UNKNOWN = 2  # the status of an ordinary error
UNIMPLEMENTED = 12

_HEADER = struct.Struct(">IIBB")
_REQUEST, _RESPONSE = 1, 2

Body = TypeVar("Body", Request, Response)


class ProtocolError(NumapinError):
    """The other side broke the protocol, so the connection is of no further use."""


class Demultiplexer:
    """Splits what the socket delivers by connection id. It holds back nothing but an incomplete header."""

    def __init__(self) -> None:
        self._partial_header = b""
        self._connection = 0
        self._missing = 0  # bytes of the current frame that are still to come

    def feed(self, data: bytes) -> list[tuple[int, bytes]]:
        data = self._partial_header + data
        pieces = []
        position, end = 0, len(data)
        while position < end:
            if not self._missing:
                if end - position < _FRAME_HEADER.size:
                    break
                self._connection, self._missing = _FRAME_HEADER.unpack_from(data, position)
                if self._missing > LARGEST_FRAME:
                    raise ProtocolError(f"a frame of {self._missing} bytes is over the limit of {LARGEST_FRAME}")
                position += _FRAME_HEADER.size
            if piece := data[position : position + self._missing]:
                pieces.append((self._connection, piece))
                self._missing -= len(piece)
                position += len(piece)
        self._partial_header = data[position:]
        return pieces


def frame(connection: int, message: bytes) -> bytes:
    """The bytes that carry one ttrpc message."""
    if len(message) <= LARGEST_FIRST_FRAME:
        return _FRAME_HEADER.pack(connection, len(message)) + message
    first, rest = message[:LARGEST_FIRST_FRAME], message[LARGEST_FIRST_FRAME:]
    return b"".join(
        (_FRAME_HEADER.pack(connection, len(first)), first, _FRAME_HEADER.pack(connection, len(rest)), rest)
    )


class Reader:
    """Cuts one connection's byte stream into messages."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def requests(self, data: bytes) -> list[tuple[int, Request]]:
        """The requests that these bytes complete, each with its stream id."""
        return self._read(data, _REQUEST, Request)

    def responses(self, data: bytes) -> list[tuple[int, Response]]:
        return self._read(data, _RESPONSE, Response)

    def _read(self, data: bytes, expected: int, body_type: type[Body]) -> list[tuple[int, Body]]:
        buffer = self._buffer
        buffer += data
        messages = []
        while len(buffer) >= _HEADER.size:
            length, stream, kind, _flags = _HEADER.unpack_from(buffer)
            if kind != expected:
                raise ProtocolError(f"a ttrpc message has type {kind} where {expected} was due")
            if length > LARGEST_RECEIVED:
                raise ProtocolError(f"a ttrpc message of {length} bytes is over the limit of {LARGEST_RECEIVED}")
            end = _HEADER.size + length
            if len(buffer) < end:
                break
            try:
                messages.append((stream, body_type.FromString(bytes(memoryview(buffer)[_HEADER.size : end]))))
            except DecodeError as error:
                raise ProtocolError(f"a ttrpc message cannot be decoded: {error}") from error
            del buffer[:end]
        return messages


def request(stream: int, service: str, method: str, payload: bytes) -> bytes:
    """Stream ids must be odd and increase."""
    body = Request(service=service, method=method, payload=payload)
    return _message(stream, _REQUEST, body.SerializeToString())


def response(stream: int, payload: bytes) -> bytes:
    return _message(stream, _RESPONSE, Response(payload=payload).SerializeToString() if payload else b"")


def error_response(stream: int, code: int, message: str) -> bytes:
    return _message(stream, _RESPONSE, Response(status=Status(code=code, message=message)).SerializeToString())


def _message(stream: int, kind: int, body: bytes) -> bytes:
    if len(body) > LARGEST_SENT:
        raise ProtocolError(f"a ttrpc message of {len(body)} bytes is over the runtime's limit of {LARGEST_SENT}")
    return _HEADER.pack(len(body), stream, kind, 0) + body
