"""Sends requests at a fixed rate, and prints their p99 in milliseconds. The arguments are HOST PORT SECONDS.

A request is timed from when it was due, so that a stall counts against every request that it holds up.
"""

import socket
import sys
import time
from statistics import quantiles

RATE = 50

host, port, seconds = sys.argv[1:]
with socket.create_connection((host, int(port)), timeout=30) as server:
    server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    latencies, began = [], time.monotonic()
    for number in range(RATE * int(seconds)):
        due = began + number / RATE
        time.sleep(max(0, due - time.monotonic()))
        server.sendall(b"?")
        assert server.recv(1), "the server hung up"
        latencies.append(time.monotonic() - due)
print(quantiles(latencies, n=100)[-1] * 1000)
