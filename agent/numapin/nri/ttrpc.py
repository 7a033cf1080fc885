"""Unary ttrpc calls, as bytes. No I/O happens here.

A message is a header (body length, stream id, type, flags) and a protobuf body. A response repeats the stream
id of its request.
"""

import struct
from typing import TypeVar

from google.protobuf.message import DecodeError

from numapin.nri.mux import ProtocolError
from numapin.nri.wire.ttrpc_pb2 import Request, Response, Status

LARGEST_SENT = 4 * 1024 * 1024  # what the runtime accepts
LARGEST_RECEIVED = 64 * 1024 * 1024  # before NRI 0.7, a whole node's state comes in one message of any size

RUNTIME_SERVICE_NAME = "nri.pkg.api.v1alpha1.Runtime"

UNKNOWN = 2  # the status of an ordinary error
UNIMPLEMENTED = 12

_HEADER = struct.Struct(">IIBB")
_REQUEST, _RESPONSE = 1, 2

Body = TypeVar("Body", Request, Response)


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
