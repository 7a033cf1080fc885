import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from numapin.nri import ttrpc


def frames_of(data):
    while data:
        connection, length = struct.unpack_from(">II", data)
        yield connection, data[8 : 8 + length]
        data = data[8 + length :]


def test_a_call_is_laid_out_as_the_protocol_says():
    call = ttrpc.frame(2, ttrpc.request(3, "s", "m", b"p"))
    assert call.hex(" ", -4) == "00000002 00000013 00000009 00000003 01000a01 7312016d 1a0170"


def test_an_empty_answer_is_a_bare_header():
    assert ttrpc.response(5, b"").hex() == "00000000" + "00000005" + "0200"


@pytest.mark.parametrize(
    ("size", "expected"), [(1, [1]), (4096, [4096]), (4097, [4096, 1]), (3_000_000, [4096, 3_000_000 - 4096])]
)
def test_the_first_frame_fits_the_runtimes_buffer_and_one_more_holds_the_rest(size, expected):
    message = bytes(range(250)) * (size // 250) + bytes(size % 250)
    pieces = [piece for _, piece in frames_of(ttrpc.frame(1, message))]
    assert [len(piece) for piece in pieces] == expected
    assert b"".join(pieces) == message


@settings(derandomize=True, max_examples=50, deadline=None)
@given(sizes=st.lists(st.sampled_from([0, 1, 200, 4080, 4096, 9000]), max_size=4), chunk=st.integers(1, 5000))
def test_calls_arrive_whole_however_the_socket_cuts_them(sizes, chunk):
    sent = [(2 * number + 1, bytes([number]) * size) for number, size in enumerate(sizes)]
    noise = ttrpc.frame(2, b"of the other connection") + ttrpc.frame(1, b"")
    data = b"".join(ttrpc.frame(1, ttrpc.request(stream, "s", "m", payload)) + noise for stream, payload in sent)
    demultiplexer, reader = ttrpc.Demultiplexer(), ttrpc.Reader()
    received = [
        (stream, request.payload)
        for start in range(0, len(data), chunk)
        for connection, piece in demultiplexer.feed(data[start : start + chunk])
        if connection == 1
        for stream, request in reader.requests(piece)
    ]
    assert received == sent


def test_an_oversized_frame_is_refused_at_its_header():
    assert ttrpc.Demultiplexer().feed(struct.pack(">II", 1, 16 << 20)) == []
    with pytest.raises(ttrpc.ProtocolError, match="over the limit"):
        ttrpc.Demultiplexer().feed(struct.pack(">II", 1, (16 << 20) + 1))


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (struct.pack(">IIBB", (64 << 20) + 1, 1, 1, 0), "over the limit"),
        (struct.pack(">IIBB", 0, 1, 3, 0), "type 3"),
        (struct.pack(">IIBB", 2, 1, 1, 0) + b"\x0a\x7f", "cannot be decoded"),
    ],
)
def test_a_bad_message_is_a_protocol_error(data, complaint):
    with pytest.raises(ttrpc.ProtocolError, match=complaint):
        ttrpc.Reader().requests(data)


def test_a_request_above_4_mib_is_read_because_old_runtimes_send_them():
    body = ttrpc.Request(method="Synchronize", payload=bytes(5 << 20)).SerializeToString()
    [(_, request)] = ttrpc.Reader().requests(struct.pack(">IIBB", len(body), 1, 1, 0) + body)
    assert len(request.payload) == 5 << 20


def test_nothing_is_sent_that_the_runtime_would_refuse():
    with pytest.raises(ttrpc.ProtocolError, match="runtime's limit"):
        ttrpc.response(1, bytes(4 << 20))
