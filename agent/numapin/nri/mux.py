"""NRI's multiplexer, which carries two byte streams over one socket. No I/O happens here.

A frame is a connection id and a length, both 32-bit big-endian, and then that many bytes of the stream.
"""

import struct

from numapin.errors import NumapinError

PLUGIN_SERVICE = 1  # the runtime calls, the plugin answers
RUNTIME_SERVICE = 2  # the plugin calls, the runtime answers

LARGEST_FRAME = 16 * 1024 * 1024  # the most that any NRI release sends

# The runtime hands whole frames to a reader with a buffer of this size, and drops the connection if the first
# frame of a message does not fit. The rest goes in one frame, because it queues only 256 of them.
LARGEST_FIRST_FRAME = 4096

_HEADER = struct.Struct(">II")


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
                if end - position < _HEADER.size:
                    break
                self._connection, self._missing = _HEADER.unpack_from(data, position)
                if self._missing > LARGEST_FRAME:
                    raise ProtocolError(f"a frame of {self._missing} bytes is over the limit of {LARGEST_FRAME}")
                position += _HEADER.size
            if piece := data[position : position + self._missing]:
                pieces.append((self._connection, piece))
                self._missing -= len(piece)
                position += len(piece)
        self._partial_header = data[position:]
        return pieces


def frame(connection: int, message: bytes) -> bytes:
    """The bytes that carry one ttrpc message."""
    if len(message) <= LARGEST_FIRST_FRAME:
        return _HEADER.pack(connection, len(message)) + message
    first, rest = message[:LARGEST_FIRST_FRAME], message[LARGEST_FIRST_FRAME:]
    return b"".join((_HEADER.pack(connection, len(first)), first, _HEADER.pack(connection, len(rest)), rest))
