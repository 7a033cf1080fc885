"""The extender's cost in a large cluster. Run `python -m bench.scheduler` from the checkout; it needs micromamba.

A real API server holds the Nodes and their NodeResourceTopology objects, no two in the same state. The real
kube-scheduler places the pods. In place of the agents, this program publishes each node again once a pod is bound to
it, and reading that counts towards the pod's cost. Exits with 1 if a target is missed.
"""

import argparse
import os
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from random import Random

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
from numapin.reporting.topology import TOPOLOGIES, render
from numapin.topology.cpuset import format_cpulist
from numapin.topology.example import synthetic
from tests.support.cluster_objects import pod
from tests.support.control_plane import ControlPlane
from tests.support.steered_cluster import SCHEDULER_NAME, ExtenderProcess

MACHINE = synthetic(2, 4, 6, 2, cores_per_cache=3, memory_per_node=64 << 30).layout()  # like two EPYC 7451
SIZES = {1: 22, 2: 26, 3: 3, 4: 21, 6: 10, 8: 11, 12: 4}
PODS = "/api/v1/namespaces/default/pods"
SPREAD = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway"}
MOST_SECONDS_TO_READY, MOST_MIB, MOST_MS_PER_POD = 30, 500, 10


def any_size(random):
    return random.choices(list(SIZES), list(SIZES.values()))[0]


WORKLOADS = {
    "replicas of 7 sizes": lambda name, number, random: pod(name, any_size(random)),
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
        metadata = {"name": name, "labels": {"kubernetes.io/hostname": name}}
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
        return render(Snapshot(1, self.states[name], None), name)


def cpu_seconds(process):
    user, system = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def peak_mib(process):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1024


def place(fleet, extender, label, make, count):
    """Milliseconds of the extender's CPU for each pod."""
    random, client = Random(label), fleet.client
    before, binds = cpu_seconds(extender.process), extender.metric("requests_total", verb="bind", result="ok")
    for number in range(count):
        made = make(f"{label}-{number}", number, random)
        made["metadata"]["labels"] = {"workload": label}
        made["spec"]["schedulerName"] = SCHEDULER_NAME
        client.create(PODS, made)
    deadline = time.monotonic() + 600 + count
    while (bound := extender.metric("requests_total", verb="bind", result="ok") - binds) < count:
        if time.monotonic() > deadline:
            sys.exit(f"only {bound:.0f} of {count} pods were bound by the extender")
        time.sleep(3)
    for stored in client.list(PODS, labelSelector=f"workload={label}"):
        fleet.start(stored)
    time.sleep(1)
    return 1000 * (cpu_seconds(extender.process) - before) / count


def report(measure, figure, unit, most):
    print(f"{measure:42} {figure:7.1f} {unit:4} at most {most}{'' if figure <= most else '  MISSED'}", flush=True)
    return figure <= most


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--nodes", type=int, default=5000)
    parser.add_argument("--residents", type=int, default=2, help="Pod objects on each node from the start")
    parser.add_argument("--pods", type=int, default=300, help="of each workload")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, ControlPlane(Path(directory)) as control_plane:
        fleet = Fleet(control_plane.client, arguments.nodes, arguments.residents)
        extender = ExtenderProcess(control_plane.kubeconfig, Path(directory) / "extender.log")
        try:
            began = time.monotonic()
            extender.start(wait=False)
            while extender.readiness() != 200:
                time.sleep(0.2)
            met = [report("Ready", time.monotonic() - began, "s", MOST_SECONDS_TO_READY)]
            report("  of which its own CPU", cpu_seconds(extender.process), "s", MOST_SECONDS_TO_READY)
            control_plane.start_scheduler(**extender.scheduler_configuration())
            for number, (title, make) in enumerate(WORKLOADS.items()):
                cost = place(fleet, extender, f"w{number}", make, arguments.pods)
                met.append(report(f"CPU for a pod: {title}", cost, "ms", MOST_MS_PER_POD))
            met.append(report("Peak memory", peak_mib(extender.process), "MiB", MOST_MIB))
        finally:
            extender.kill()
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
