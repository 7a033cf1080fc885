"""How long a real runtime takes to start an exclusive container, alone and beside shared containers.

The node is the emulated one of the end-to-end tests, so only the ratios within one run mean anything. A sample is the
time between two lines of containerd's log: the arrival of CreateContainer, and the return of StartContainer.
The guard is a shared container too. It runs throughout, and is not counted.
"""

import argparse
import re
import sys
from collections import defaultdict
from datetime import datetime
from statistics import median

from e2e.harness import node
from e2e.harness.agent import Agent
from e2e.harness.cluster import running_cluster
from e2e.harness.manifests import burstable, guaranteed
from e2e.harness.runtime import Containerd, chosen_runtime
from e2e.harness.shell import eventually
from e2e.harness.workloads import Workloads, numbers

MODES = {  # by the names that `numapin status` gives them
    "partitions": {"isolation": {"enabled": True}, "host": {"writableCgroups": True}},
    "cgroups": {"isolation": {"enabled": False}, "host": {"writableCgroups": True}},
    "updates": {"isolation": {"enabled": False}, "host": {"writableCgroups": False}},
}
TARGETS = {"partitions": 1.25, "cgroups": 1.5}
CROWD_PODS = 2  # sandboxes are slow to start, and get no updates


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m bench.runtime", description=__doc__)
    parser.add_argument("--mode", action="append", choices=MODES, help="may be repeated (default: all)")
    parser.add_argument("--samples", type=int, default=3, help="for each figure (default: 3)")
    parser.add_argument("--shared", type=int, default=40, help="containers in the crowd (default: 40)")
    arguments = parser.parse_args()
    if arguments.samples < 1 or arguments.shared < CROWD_PODS:
        parser.error(f"it takes at least 1 sample and {CROWD_PODS} shared containers")
    if not isinstance(chosen_runtime(), Containerd):
        parser.error("it reads containerd's log, so NUMAPIN_E2E_RUNTIME must name a containerd")
    return arguments


def crowd(containers):
    for index in range(CROWD_PODS):
        pod = burstable(f"crowd-{index}")
        (main,) = pod["spec"]["containers"]
        pod["spec"]["containers"] = [main | {"name": f"c{each}"} for each in range(index, containers, CROWD_PODS)]
        yield pod


class Bench:
    def __init__(self, cluster):
        self._cluster = cluster
        self._agent = Agent(cluster)
        self.pods = Workloads(cluster)

    def measure(self, mode, shared, samples):
        if self._agent.is_installed:
            self._agent.upgrade(**MODES[mode])
            self._agent.await_ready()
        else:
            self._agent.install(**MODES[mode])
        assert self._agent.status()["summary"]["isolation"] == mode
        for _ in range(samples):
            self._await_rest()
            seconds = self._sample(mode, shared)
            print(f"{mode}, beside {shared}: {seconds:.2f} s", file=sys.stderr)
            yield seconds

    def _sample(self, mode, shared):
        self.pods.start(guaranteed("timed", 2))
        cpus = self.pods.cgroup("timed").cpus
        others = self._crowd_cpus()
        # A start that is quick because the neighbours kept the CPUs does not count.
        assert cpus in node.CORES
        assert len(others) == shared
        assert not any(cpus & theirs for theirs in others)
        partition = self.pods.in_cgroup("timed", "cat cpuset.cpus.partition").strip()
        assert partition == ("root" if mode == "partitions" else "member")
        seconds = self._start_seconds(self.pods.container("timed")["containerID"].removeprefix("containerd://"))
        self.pods.delete("timed")
        for attempt in eventually():
            with attempt:
                assert all(cpus < theirs for theirs in self._crowd_cpus())
        return seconds

    def _crowd_cpus(self):
        pods = [pod for pod in self._cluster.get("pods")["items"] if pod["metadata"]["name"].startswith("crowd-")]
        ids = [each["containerID"].split("//")[1] for pod in pods for each in pod["status"]["containerStatuses"]]
        lines = self._cluster.node.sh("cd /sys/fs/cgroup/kubepods.slice; grep -H '' */*/*.scope/cpuset.cpus.effective")
        return [numbers(line.split(":")[1]) for line in lines.splitlines() if any(each in line for each in ids)]

    def _start_seconds(self, container):
        log = self._cluster.node.sh("journalctl --unit=containerd --output=cat --lines=1000")
        sandbox = re.search(rf'CreateContainer within sandbox \\"(\w+).* returns container id \\"{container}', log)[1]
        begin, end = (
            datetime.fromisoformat(re.search(rf'time="(\S+)" level=info msg="{message}', log)[1])
            for message in (
                rf'CreateContainer within sandbox \\"{sandbox}\\" for container',
                rf'StartContainer for \\"{container}\\" returns successfully',
            )
        )
        return (end - begin).total_seconds()

    def _await_rest(self):
        """Until the updates that followed the last sample are through, so that they are not charged to the next."""
        for attempt in eventually():
            with attempt:
                self._cluster.node.sh("for _ in 1 2 3 4; do pgrep -f '(runc|crun) --roo[t]' && exit 1; sleep 0.5; done")
                assert not any(each["pending"] for each in self._agent.status()["containers"])


def describe(samples):
    return f"{median(samples):.2f} s ({min(samples):.2f} to {max(samples):.2f})"


def main():
    arguments = parse_arguments()
    modes, shared = arguments.mode or list(MODES), arguments.shared
    seconds = defaultdict(list)
    with running_cluster() as cluster:
        bench = Bench(cluster)
        cluster.kubectl("delete", "pods", "--all")  # a kept cluster has some
        # The first mode is measured just before and just after the crowd arrives, which also saves a restart.
        for mode in reversed(modes):
            seconds[mode, 0] += bench.measure(mode, 0, arguments.samples)
        for pod in crowd(shared):
            bench.pods.start(pod)
        for mode in modes:
            seconds[mode, shared] += bench.measure(mode, shared, arguments.samples)

    print(f"| Mode | Alone, median (range) | Beside {shared} shared containers | Ratio | Target |")
    print("|---|---|---|---|---|")
    for mode in modes:
        alone, beside = seconds[mode, 0], seconds[mode, shared]
        ratio = median(beside) / median(alone)
        print(f"| {mode} | {describe(alone)} | {describe(beside)} | {ratio:.2f} | {TARGETS.get(mode, '')} |")


if __name__ == "__main__":
    main()
