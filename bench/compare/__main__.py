"""Runs the same scenarios under the kubelet's static policy and under numapin, and prints what the workloads got.

The kubelet runs first and last, and the range of its samples is the noise. The exit status is 1 if the median under the
chart's defaults is worse than every one of those samples.
"""

import argparse
import sys
import time
from collections import defaultdict
from statistics import median

from bench.compare.scenarios import ROWS, SCENARIOS
from e2e.harness.agent import Agent
from e2e.harness.cluster import running_cluster
from e2e.harness.runtime import Containerd, chosen_runtime
from e2e.harness.workloads import Workloads

SETUPS = {  # each with its heading and the chart's values
    "kubelet": ("The kubelet's static policy", None),
    "defaults": ("The chart's defaults", {}),
    "readme": ("The README's command", {"isolation": {"enabled": True}}),
}


def parse_arguments():
    parser = argparse.ArgumentParser(prog="make compare", description=__doc__)
    parser.add_argument("--scenario", action="append", choices=SCENARIOS, help="may be repeated (default: all)")
    parser.add_argument("--setup", action="append", choices=SETUPS, help="may be repeated (default: all)")
    arguments = parser.parse_args()
    if not isinstance(chosen_runtime(), Containerd):
        parser.error("it reads containerd's log, so NUMAPIN_E2E_RUNTIME must name a containerd")
    return arguments


def switch_to(cluster, values):
    agent = Agent(cluster)
    if values is None:
        if agent.is_installed:
            agent.uninstall()
        cluster.switch_cpu_manager("static")
    elif agent.is_installed:
        agent.upgrade(**{"isolation": {}} | values)
        agent.await_ready()
    else:
        cluster.switch_cpu_manager("none")
        agent.install_with(**values)


def describe(samples, digits):
    middle, least, most = (f"{each(samples):.{digits}f}" for each in (median, min, max))
    return middle if least == most else f"{middle} ({least} to {most})"


def is_worse(row, samples, kubelet):
    ours = round(median(samples), row.digits)
    return ours < round(min(kubelet), row.digits) if row.more_is_better else ours > round(max(kubelet), row.digits)


def main():
    arguments = parse_arguments()
    samples = defaultdict(lambda: defaultdict(list))
    with running_cluster(isolcpus=False) as cluster:  # the kubelet would hand out isolated CPUs like any others
        for setup in arguments.setup or (*SETUPS, "kubelet"):
            switch_to(cluster, SETUPS[setup][1])
            for name in arguments.scenario or SCENARIOS:
                pods, began = Workloads(cluster), time.monotonic()
                try:
                    for row, sample in SCENARIOS[name](cluster, pods):
                        samples[row][setup].append(sample)
                        print(f"{setup}: {row}: {sample:.3f}", file=sys.stderr)
                finally:
                    pods.delete_all()
                print(f"{setup}: {name} took {time.monotonic() - began:.0f} s", file=sys.stderr)

    setups = [each for each in SETUPS if each in (arguments.setup or SETUPS)]
    print("| What a workload got |", " | ".join(SETUPS[each][0] for each in setups), "|")
    print("|---" * (len(setups) + 1) + "|")
    for name, of_row in samples.items():
        print(f"| {ROWS[name].title} |", " | ".join(describe(of_row[each], ROWS[name].digits) for each in setups), "|")
    if {"kubelet", "defaults"} <= set(setups):
        worse = [name for name, each in samples.items() if is_worse(ROWS[name], each["defaults"], each["kubelet"])]
        sys.exit(f"The chart's defaults are worse than the kubelet in: {', '.join(worse)}" if worse else 0)


main()
