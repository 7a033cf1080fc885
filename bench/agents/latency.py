"""How long the runtime waits for CreateContainer."""

import contextlib
import itertools
import json
import multiprocessing
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from bench.agents import workloads
from bench.agents.figures import Row, compared, mean, mebibytes, p50, p99
from bench.agents.nodes import NUMAPIN, Bench, Node
from numapin.kube.client import connect
from numapin.topology import Topology
from numapin.topology.example import synthetic

KINDS = ("shared", "exclusive")
BASELINE = "Go baseline"
ROUNDS = 10
PAUSE_MICROS = 2000
LONGEST_TURN_SECONDS = 2  # a slow plugin gives fewer samples
SETTLE_SECONDS = 0.4  # for the last reports of one turn to end before the next begins

_visitors = itertools.count()


class Samples:
    """Of one plugin and one kind of container, by round."""

    def __init__(self) -> None:
        self.seconds: list[list[float]] = []
        self.cpu_seconds: list[list[float]] = []
        self.updates: list[int] = []
        self.first_updates: list[int] = []

    def take(self, node: Node, kind: str, count: int) -> None:
        visitors = [workloads.visitor(kind, next(_visitors)) for _ in range(count)]
        steps = [step for each in visitors for step in workloads.lifetime_steps(each, PAUSE_MICROS)]
        cpu_before = node.cpu_seconds()
        results = node.driver.run(steps)
        time.sleep(SETTLE_SECONDS)
        self.cpu_seconds.append([(node.cpu_seconds() - cpu_before) / count])
        creations = [result for step, result in zip(steps, results, strict=True) if step["do"] == "CreateContainer"]
        self.seconds.append([result["nanos"] / 1e9 for result in creations])
        self.updates += [result["updates"] for result in creations]
        self.first_updates.append(creations[0]["updates"])


def against_others(bench: Bench) -> Iterator[Row]:
    with contextlib.ExitStack() as stack:
        nodes = stack.enter_context(numapin_and_baseline(bench, 250))
        for name, command in bench.peers.items():
            nodes[name] = stack.enter_context(bench.node(command))
            nodes[name].start()
            nodes[name].populate(workloads.residents(250))
            if not all(each["cpus"] for each in nodes[name].driver.inspect()["containers"].values()):
                sys.exit(f"{name} leaves containers unpinned, so its times would mean nothing; check its configuration")
        taken = _alternate(nodes, bench.samples(100))
        memory = {name: [[node.resident_bytes()]] for name, node in nodes.items()}
    others = [name for name in nodes if name != "numapin"]
    for kind, other in itertools.product(KINDS, others):
        ours, theirs = taken["numapin", kind], taken[other, kind]
        what = f"{kind.capitalize()} create"
        if kind == "exclusive":
            if not p50(theirs.updates):
                continue  # it gives such a container no CPUs of its own
            what += f" ({p50(ours.updates)} updates)"
            other = f"{other} ({p50(theirs.updates)} updates)"
        at_p99 = 0.5 if other.startswith("topology-aware") else None
        at_p50 = {"shared": 2, "exclusive": 1.5}[kind] if other.startswith(BASELINE) else at_p99
        yield compared(f"{what}, p50", ours.seconds, other, theirs.seconds, p50, at_p50)
        counted = f"{other}, {sum(map(len, theirs.seconds))} samples"
        yield compared(f"{what}, p99", ours.seconds, counted, theirs.seconds, p99, at_p99)
        if kind == "exclusive":
            yield _after_a_rest(ours, other, theirs)
        yield compared(f"CPU time for the life of one {kind} pod", ours.cpu_seconds, other, theirs.cpu_seconds, mean)
    for other in others:
        yield compared("Resident memory after that", memory["numapin"], other, memory[other], show=mebibytes)


def _after_a_rest(ours: Samples, other: str, theirs: Samples, where: str = "") -> Row:
    """Only a round's first container moves every shared one. The later ones take CPUs that most have not got back."""
    what = f"{where}First exclusive create after a rest ({p50(ours.first_updates)} updates), p50"
    return compared(what, [each[:1] for each in ours.seconds], other, [each[:1] for each in theirs.seconds])


def at_scale(bench: Bench) -> Iterator[Row]:
    big_machine = synthetic(sockets=8, nodes_per_socket=2, cores_per_node=32, threads=2, memory_per_node=128 << 30)
    with numapin_and_baseline(bench, 250) as small, numapin_and_baseline(bench, 2500, big_machine) as big:
        nodes = {"small": small["numapin"], "big": big["numapin"], BASELINE: big[BASELINE]}
        taken = _alternate(nodes, bench.samples(30))
        memory = nodes["big"].resident_bytes()

    def per_update(samples: Samples) -> list[list[float]]:
        return [[seconds / p50(samples.updates) for seconds in each] for each in samples.seconds]

    where, usual = "2,500 containers on 1,024 CPUs", "250 on 144"
    exclusive = taken["big", "exclusive"]
    shared = taken["big", "shared"].seconds, usual, taken["small", "shared"].seconds
    yield compared(f"{where}: shared create, p50", *shared, at_most=1.5)
    each_update = per_update(exclusive), usual, per_update(taken["small", "exclusive"])
    yield compared(f"{where}: exclusive create, p50 for each update", *each_update, at_most=1, show=_microseconds)
    what = f"{where}: exclusive create ({p50(exclusive.updates)} updates), p50"
    yield compared(what, exclusive.seconds, BASELINE, taken[BASELINE, "exclusive"].seconds)
    yield _after_a_rest(exclusive, BASELINE, taken[BASELINE, "exclusive"], f"{where}. ")
    yield Row(f"{where}: resident memory", mebibytes(memory))


def with_pools(bench: Bench) -> Iterator[Row]:
    """Every pool is open to the timed containers' namespace and none selects them, so all 20 are tried."""
    matches = [
        {"containers": [f"model-{number}-*"]} if number % 2 else {"labels": {"app.kubernetes.io/name": f"db-{number}"}}
        for number in range(20)
    ]
    pools = [
        {"name": f"pool-{number}", "namespaces": ["*"], "match": match, "per": "container"}
        for number, match in enumerate(matches)
    ]
    with bench.node(f"{NUMAPIN} --config={{root}}/config.json") as pooled, bench.node(NUMAPIN) as plain:
        (pooled.paths.root / "config.json").write_text(json.dumps({"pools": pools}))
        for node in (pooled, plain):
            node.start()
            node.populate(workloads.residents(250))
        taken = _alternate({"pooled": pooled, "plain": plain}, bench.samples(100))
    for kind in KINDS:
        sides = taken["pooled", kind].seconds, "no pools", taken["plain", kind].seconds
        yield compared(f"{kind.capitalize()} create with 20 pools, p50", *sides, at_most=1.2)


def while_busy(bench: Bench) -> Iterator[Row]:
    """The load also takes CPU time from the driver. The baseline, which has no watch, shows how much that matters."""
    with numapin_and_baseline(bench, 250) as nodes:
        taken: dict[tuple[str, bool], Samples] = defaultdict(Samples)
        for _, busy in itertools.product(range(ROUNDS // 2), (False, True)):
            with _pods_churning(bench.cluster.kubeconfig, nodes["numapin"]) if busy else contextlib.nullcontext():
                for name, node in nodes.items():
                    taken[name, busy].take(node, "shared", bench.samples(500))
    what = "Shared create while reporting and the pod watch are busy, p99"
    busy_seconds = taken["numapin", True].seconds
    yield compared(what, busy_seconds, "idle", taken["numapin", False].seconds, p99, at_most=3)
    yield compared(what, busy_seconds, f"{BASELINE} beside the same load", taken[BASELINE, True].seconds, p99)


@contextlib.contextmanager
def numapin_and_baseline(bench: Bench, containers: int, topology: Topology | None = None) -> Iterator[dict[str, Node]]:
    with bench.node(NUMAPIN, topology) as ours, bench.node(bench.baseline, topology) as baseline:
        ours.start()
        ours.populate(workloads.residents(containers))
        baseline.give_replies(_record_replies(ours))
        baseline.start()
        baseline.populate(workloads.residents(containers))
        yield {"numapin": ours, BASELINE: baseline}


def _record_replies(node: Node) -> workloads.Json:
    replies: workloads.Json = defaultdict(dict)
    for kind in KINDS:
        time.sleep(SETTLE_SECONDS)  # so that no reply carries updates left over from before
        steps = workloads.lifetime_steps(workloads.visitor(kind, next(_visitors)), PAUSE_MICROS, show=True)
        for step, result in zip(steps, node.driver.run(steps), strict=True):
            if step.get("show"):
                replies[step["do"]][kind] = result["shown"]
    return replies


def _alternate(nodes: dict[str, Node], count: int) -> dict[tuple[str, str], Samples]:
    taken: dict[tuple[str, str], Samples] = defaultdict(Samples)
    counts = {}
    for kind, name in itertools.product(KINDS, nodes):
        (warm_up := Samples()).take(nodes[name], kind, 5)
        counts[name, kind] = max(5, min(count, int(LONGEST_TURN_SECONDS / warm_up.cpu_seconds[0][0])))
    for _, kind, name in itertools.product(range(ROUNDS), KINDS, nodes):
        taken[name, kind].take(nodes[name], kind, counts[name, kind])
    return taken


@contextlib.contextmanager
def _pods_churning(kubeconfig: Path, node: Node) -> Iterator[None]:
    context = multiprocessing.get_context("spawn")
    churning = context.Event()
    process = context.Process(target=_churn, args=(kubeconfig, node.name, node.pods_path, churning))
    process.start()
    try:
        assert churning.wait(60), "the pods were not created"
        yield
    finally:
        process.kill()
        process.join()
        time.sleep(SETTLE_SECONDS)


def _churn(kubeconfig: Path, node_name: str, pods_path: str, churning: "multiprocessing.synchronize.Event") -> None:
    """Up to 30 changes a second. A running Guaranteed pod counts in the fingerprint, so the node keeps reporting."""
    client = connect(kubeconfig)
    manifest = workloads.visitor("exclusive", 0).manifest
    manifest["metadata"] = {"generateName": "churn-"}
    manifest["spec"] |= {"nodeName": node_name, "terminationGracePeriodSeconds": 0}
    recent: list[str] = []
    while True:
        recent.append(client.create(pods_path, manifest)["metadata"]["name"])
        client.patch(f"{pods_path}/{recent[-1]}/status", {"status": {"phase": "Running"}})
        time.sleep(0.045)
        if len(recent) > 1:
            client.delete(f"{pods_path}/{recent.pop(0)}")
            churning.set()
        time.sleep(0.045)


def _microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:.2f} µs"
