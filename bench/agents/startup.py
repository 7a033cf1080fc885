"""From the start of the process to the answer to Synchronize."""

import contextlib
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator

from bench.agents import workloads
from bench.agents.figures import Row, checked, compared, duration
from bench.agents.nodes import NUMAPIN, Bench

_BARE_IMPORT = """
import asyncio, os, sqlite3
import click, google.protobuf.empty_pb2, grpc, prometheus_client, uvloop, xxhash, yaml
from kubernetes import config
from kubernetes.client import ApiClient
from pydantic import BaseModel
os._exit(0)
"""


def synchronize(bench: Bench) -> Iterator[Row]:
    """At a first start every container is still to be placed. At a restart they are where the plugin put them."""
    first: dict[str, list[list[float]]] = defaultdict(list)
    again: dict[str, list[list[float]]] = defaultdict(list)
    for _ in range(bench.samples(3)):
        for name, command in {"numapin": NUMAPIN, **bench.peers}.items():
            with bench.node(command) as node:
                node.populate(workloads.residents(500))
                for taken in (first, again):
                    taken[name].append([node.start()[0]])
                    node.kill()
    for what, taken in (("first start", first), ("restart", again)):
        measure = f"Synchronize with 500 containers, {what}"
        for peer in bench.peers:
            yield compared(
                measure, taken["numapin"], peer, taken[peer], at_most=0.5 if peer == "topology-aware" else None
            )
        if not bench.peers:
            yield Row(measure, duration(sorted(taken["numapin"])[len(taken["numapin"]) // 2][0]))
    slowest = max(_synchronize_on_a_busy_cpu(bench) for _ in range(bench.samples(3)))
    measure = "Synchronize with 500 containers, first start, on one CPU with a busy loop, slowest"
    yield checked(measure, duration(slowest), "within 1 s", slowest <= 1)


def start(bench: Bench) -> Iterator[Row]:
    ours, bare = [], []
    with bench.node(NUMAPIN) as node:
        node.populate(workloads.residents(250))
        for _ in range(bench.samples(7)):
            ours.append([node.start()[1]])
            node.kill()
            time.sleep(0.3)  # the API server is still answering the agent
            began = time.perf_counter()
            subprocess.run([sys.executable, "-c", _BARE_IMPORT], check=True)
            bare.append([time.perf_counter() - began])
    yield compared("Process start to first Synchronize reply", ours, "importing the dependencies", bare, at_most=1.5)


def _synchronize_on_a_busy_cpu(bench: Bench) -> float:
    on_one_cpu = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    with bench.node(NUMAPIN) as node, contextlib.ExitStack() as stack:
        node.populate(workloads.residents(500))
        busy_loop = stack.enter_context(subprocess.Popen([*on_one_cpu, sys.executable, "-c", "while True: pass"]))
        stack.callback(busy_loop.kill)
        return node.start(on_one_cpu)[0]
