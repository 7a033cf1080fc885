"""The extender's cost in a large cluster. Run `python -m bench.scheduler` from the checkout; it needs micromamba.

A real API server holds the Nodes and their NodeResourceTopology objects, no two in the same state. The real
kube-scheduler places the pods. In place of the agents, this program publishes each node again once a pod is bound to
it, and reading that counts towards the pod's cost. With --earlier, that release takes turns at placing the same
pods, since the machine's speed drifts, and sets the target. Exits with 1 if a target is missed.
"""

import argparse
import base64
import json
import shlex
import sys
import tempfile
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import pairwise
from pathlib import Path
from random import Random

from bench.agents.processes import cpu_seconds, resident_bytes
from numapin.cluster.dry_runs import dry_run
from numapin.cluster.pods import read_cluster_pod
from numapin.config.file import read_config
from numapin.config.plan import make_plan
from numapin.errors import Refusal
from numapin.kube.client import NODES
from numapin.manager.ports import Snapshot
from numapin.model.ledger import Ledger, Owner
from numapin.placement import NodeState
from numapin.placement.node import Mode, Unassign
from numapin.placement.published import ATTRIBUTE
from numapin.reporting.topology import TOPOLOGIES, render
from numapin.topology.cpuset import format_cpulist
from numapin.topology.example import synthetic
from tests.support.cluster_objects import pod
from tests.support.control_plane import ControlPlane
from tests.support.steered_cluster import ExtenderProcess

MACHINE = synthetic(2, 4, 6, 2, cores_per_cache=3, memory_per_node=64 << 30).layout()  # like two EPYC 7451
DEFAULTS = read_config({}).to_json()
SIZES = {1: 22, 2: 26, 3: 3, 4: 21, 6: 10, 8: 11, 12: 4}
PODS = "/api/v1/namespaces/default/pods"
SPREAD = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway"}
ROUNDS = 4
MOST_SECONDS_TO_READY, MOST_MIB, MOST_MS_PER_POD = 30, 500, 10


def any_size(random):
    return random.choices(list(SIZES), list(SIZES.values()))[0]


def replica(name, number):
    made = pod(name, any_size(Random(number // 10)), memory="3Gi")
    made["metadata"]["ownerReferences"][0]["uid"] = f"{name.partition('-')[0]}-{number // 10}"
    return made


WORKLOADS = {
    "replica sets of 10": lambda name, number, random: replica(name, number),
    "single pods of 7 sizes": lambda name, number, random: pod(name, any_size(random)),
    "no two alike": lambda name, number, random: pod(name, any_size(random), memory=f"{100 + number}Mi"),
    "one NUMA node required": lambda name, number, random: pod(
        name, any_size(random), annotations={"single-numa-node": "require"}
    ),
    "with a soft spread": lambda name, number, random: pod(
        name, any_size(random), memory="2Gi", topologySpreadConstraints=[SPREAD]
    ),
    "on shared CPUs": lambda name, number, random: pod(name, f"{100 + number}m"),
}


def with_pod(state, document):
    read = read_cluster_pod(document)
    with suppress(Refusal):
        return dry_run(state, read.demand, (), read.uid).node
    return state


def churned_states(random):
    """One node under churn between half and nine tenths full, after each event."""
    plan = make_plan(MACHINE, read_config({"reservedCPUs": format_cpulist(MACHINE.cores[0])}))
    state = NodeState.of(plan, Ledger()).after(Mode(synchronized=True))
    for number in range(sys.maxsize):
        if state.ledger.exclusive.bit_count() < random.uniform(0.5, 0.9) * plan.ordinary.bit_count():
            state = with_pod(state, pod(f"resident-{number}", any_size(random)))
        else:
            uid = random.choice(list(state.allocations))
            state = state.after(Unassign(Owner(uid, "c0")))
            state = state.after(state.ledger.changed(remove=state.ledger.of_pod(uid)))
        if number > 50:
            yield state


class Fleet:
    def __init__(self, client, nodes, residents):
        self.client = client
        self.states = dict(
            zip((f"node-{number:05}" for number in range(nodes)), churned_states(Random(1)), strict=False)
        )
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(self._create, self.states, [residents] * nodes))

    def _create(self, name, residents):
        """Only the shared pods are objects, so the stock filters pass every node and the extender is offered most."""
        room = {"cpu": "94", "memory": "500Gi", "pods": "250"}
        metadata = {"name": name, "labels": {"kubernetes.io/hostname": name, "topology.kubernetes.io/zone": name[-1]}}
        self.client.create(NODES, {"metadata": metadata, "status": {"capacity": room, "allocatable": room}})
        for number in range(residents):
            stored = self.client.create(PODS, pod(f"{name}-{number}", "50m", nodeName=name))
            self.states[name] = with_pod(self.states[name], stored)
        self.client.create(TOPOLOGIES, self._rendered(name))

    def start(self, stored):
        name = stored["spec"]["nodeName"]
        self.states[name] = with_pod(self.states[name], stored)
        self.client.patch(f"{TOPOLOGIES}/{name}", self._rendered(name))
        self.client.patch(f"{PODS}/{stored['metadata']['name']}/status", {"status": {"phase": "Running"}})

    def _rendered(self, name):
        """Leaves out the settings that have their defaults, since an earlier release cannot read a newer key."""
        topology = render(Snapshot(1, self.states[name], None), name)
        (attribute,) = (each for each in topology["attributes"] if each["name"] == ATTRIBUTE)
        number, _, packed = attribute["value"].partition(":")
        state = json.loads(zlib.decompress(base64.b64decode(packed)))
        state["config"] = {key: value for key, value in state["config"].items() if value != DEFAULTS.get(key)}
        attribute["value"] = f"{number}:{base64.b64encode(zlib.compress(json.dumps(state).encode())).decode()}"
        return topology


def place(fleet, extender, scheduler, title, numbers):
    """Milliseconds of the extender's CPU."""
    random, client, count = Random(f"{title}{numbers}"), fleet.client, len(numbers)
    workload = f"{scheduler}{list(WORKLOADS).index(title)}"
    binds = extender.metric("requests_total", verb="bind", result="ok")
    before, label = cpu_seconds(extender.process.pid), f"{workload}-{numbers.start}"
    for number in numbers:
        made = WORKLOADS[title](f"{workload}-{number}", number, random)
        made["metadata"]["labels"] = {"workload": label}
        made["spec"]["schedulerName"] = scheduler
        client.create(PODS, made)
    deadline = time.monotonic() + 600 + count
    while (bound := extender.metric("requests_total", verb="bind", result="ok") - binds) < count:
        if time.monotonic() > deadline:
            sys.exit(f"only {bound:.0f} of {count} pods were bound by the extender")
        time.sleep(1)
    for stored in client.list(PODS, labelSelector=f"workload={label}"):
        fleet.start(stored)
    time.sleep(0.3)
    return 1000 * (cpu_seconds(extender.process.pid) - before)


def measure(control_plane, fleet, programs, count):
    """Returns by release and measure the figure, its unit and its target."""
    extenders, figures = {}, {}
    with ExitStack() as stack:
        for name, program in programs.items():
            log, began = control_plane.directory / f"{name}-extender.log", time.monotonic()
            extenders[name] = extender = ExtenderProcess(control_plane.kubeconfig, log, program)
            stack.callback(extender.kill)
            extender.start(wait=False)
            while extender.readiness() != 200:
                time.sleep(0.2)
            figures[name] = {
                "Ready": (time.monotonic() - began, "s", MOST_SECONDS_TO_READY),
                "  of which its own CPU": (cpu_seconds(extender.process.pid), "s", MOST_SECONDS_TO_READY),
            }
        for name, extender in extenders.items():
            control_plane.start_scheduler(name, **extender.scheduler_configuration(name))
        for title in WORKLOADS:
            used, turns = dict.fromkeys(extenders, 0), list(extenders)
            for start, end in pairwise(count * number // ROUNDS for number in range(ROUNDS + 1)):
                for name in turns:
                    used[name] += place(fleet, extenders[name], name, title, range(start, end))
                turns.reverse()
            for name, total in used.items():
                figures[name][f"CPU for a pod: {title}"] = total / count, "ms", MOST_MS_PER_POD
        for name, extender in extenders.items():
            figures[name]["Peak memory"] = resident_bytes(extender.process.pid, "VmHWM") / 2**20, "MiB", MOST_MIB
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--nodes", type=int, default=5000)
    parser.add_argument("--residents", type=int, default=2, help="Pod objects on each node from the start")
    parser.add_argument("--pods", type=int, default=300, help="of each workload")
    parser.add_argument("--earlier", metavar="COMMAND", help="runs an earlier release's numapin")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, ControlPlane(Path(directory)) as control_plane:
        fleet = Fleet(control_plane.client, arguments.nodes, arguments.residents)
        programs = {"earlier": shlex.split(arguments.earlier)} if arguments.earlier else {}
        figures = measure(
            control_plane, fleet, programs | {"present": [sys.executable, "-m", "numapin"]}, arguments.pods
        )
    present, earlier = figures["present"], figures.get("earlier")
    met = []
    for title, (figure, unit, most) in present.items():
        if earlier and unit == "ms":
            most = earlier[title][0]
        before = f"{figure / earlier[title][0]:5.2f} of the earlier release's, " if earlier else ""
        met.append(figure <= most)
        print(f"{title:42} {figure:7.1f} {unit:4}{before}at most {most:.3g}{'' if met[-1] else '  MISSED'}")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
