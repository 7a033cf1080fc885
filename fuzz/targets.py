"""What must hold for any input to each parser. Raising anything is a finding."""

from collections.abc import Callable
from typing import NamedTuple

from numapin.errors import InputError
from numapin.nri import mux, ttrpc
from numapin.topology.cpuset import HIGHEST_CPU, format_cpulist, parse_cpulist


class Target(NamedTuple):
    check: Callable[[bytes], None]
    seeds: list[bytes]


def check_multiplexer(data: bytes) -> None:
    """How the socket cuts the bytes makes no difference, and what is framed comes out again."""

    def streams(chunks: list[bytes]) -> object:
        demultiplexer = mux.Demultiplexer()
        received: dict[int, bytes] = {}
        try:
            for chunk in chunks:
                for connection, piece in demultiplexer.feed(chunk):
                    received[connection] = received.get(connection, b"") + piece
        except mux.ProtocolError as error:
            return str(error)
        return received

    assert streams([data]) == streams(_cut(data))
    assert streams([mux.frame(1, data * 3)]) == ({1: data * 3} if data else {})


def check_ttrpc(data: bytes) -> None:
    def messages(read: Callable[[ttrpc.Reader, bytes], list], chunks: list[bytes]) -> object:
        reader = ttrpc.Reader()
        try:
            return [(stream, body.SerializeToString()) for chunk in chunks for stream, body in read(reader, chunk)]
        except mux.ProtocolError as error:
            return str(error)

    for read in (ttrpc.Reader.requests, ttrpc.Reader.responses):
        assert messages(read, [data]) == messages(read, _cut(data))
    [(stream, response)] = ttrpc.Reader().responses(ttrpc.response(7, data))
    assert (stream, response.payload) == (7, data)


def check_cpulist(data: bytes) -> None:
    try:
        cpus = parse_cpulist(data.decode(errors="replace"))
    except InputError as error:
        _check_message(str(error))
    else:
        assert cpus.bit_length() <= HIGHEST_CPU + 1
        assert parse_cpulist(format_cpulist(cpus)) == cpus


def _cut(data: bytes) -> list[bytes]:
    size = data[-1] + 1 if data else 1
    return [data[start : start + size] for start in range(0, len(data), size)]


def _check_message(message: str) -> None:
    """It goes to logs, Events and terminals, so the input must neither flood it nor smuggle control codes into it."""
    assert message.isprintable(), message
    assert len(message) < 4096, message


_CALL = ttrpc.request(1, "nri.pkg.api.v1alpha1.Plugin", "Configure", b"\x12\x04fake", timeout=2)

TARGETS = {
    "multiplexer": Target(check_multiplexer, [mux.frame(1, _CALL) + mux.frame(2, ttrpc.response(1, b""))]),
    "ttrpc": Target(check_ttrpc, [_CALL * 2, ttrpc.error_response(3, 2, "no") + ttrpc.response(5, b"yes")]),
    "cpulist": Target(check_cpulist, [b"0-3,8, 10 - 12,\n", b"0-99999999999"]),
}
