"""The CPU time of commands, from the start of their process to its end."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from bench.agents.figures import Row, compared
from bench.agents.nodes import EARLIER, LARGE, PRESENT, USUAL, Bench
from bench.scheduler import Fleet
from tests.support.cluster_objects import pod
from tests.support.control_plane import ControlPlane
from tests.support.sysfs import write_sysfs

_PODS, _NODES, _PODS_PER_NODE = 5000, 2000, 3


def cpu_seconds(numapin: str, *arguments: str) -> float:
    with tempfile.TemporaryFile() as errors:
        process = subprocess.Popen([*shlex.split(numapin), *arguments], stdout=subprocess.DEVNULL, stderr=errors)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        if process.returncode:
            errors.seek(0)
            sys.exit(f"{numapin} {shlex.join(arguments)} failed:\n{errors.read().decode()[-3000:]}")
    return usage.ru_utime + usage.ru_stime


def status(bench: Bench) -> Iterator[Row]:
    """Each release's command asks its own agent."""
    with bench.both_releases(USUAL) as nodes:
        for command, *arguments in (["status"], ["explain", "pod-0", "--namespace={node}"]):
            sides = [
                [
                    numapin,
                    command,
                    *(each.format(node=node.name) for each in arguments),
                    f"--host-root={node.paths.root}",
                ]
                for numapin, node in zip((PRESENT, bench.earlier), nodes, strict=True)
            ]
            yield _compared(f"`{command}`, {USUAL}", *sides, rounds=bench.samples(5), at_most=0.4)


def simulate(bench: Bench) -> Iterator[Row]:
    """One pod in a hundred is exclusive."""
    with tempfile.TemporaryDirectory() as directory:
        root = write_sysfs(directory, LARGE.topology)
        pods = [pod(f"pod-{number}", "20m" if number % 100 else 2, memory="64Mi") for number in range(_PODS)]
        (root / "pods.yaml").write_text("\n---\n".join(map(json.dumps, pods)))
        (root / "config.yaml").write_text("reservedCPUs: '0'")
        arguments = ["simulate", f"--host-root={root}", f"--config={root}/config.yaml", f"{root}/pods.yaml"]
        yield _compared(f"`simulate`, {_PODS:,} pods", [PRESENT, *arguments], [bench.earlier, *arguments], 1, 0.5)


def rank(bench: Bench) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory, ControlPlane(Path(directory)) as cluster:
        Fleet(cluster.client, _NODES, _PODS_PER_NODE)
        (manifest := Path(directory, "pod.yaml")).write_text(json.dumps(pod("new", 4)))
        arguments = ["rank", str(manifest), f"--kubeconfig={cluster.kubeconfig}"]
        sides = [PRESENT, *arguments], [bench.earlier, *arguments]
        yield _compared(f"`rank`, {_NODES:,} nodes", *sides, rounds=bench.samples(3), at_most=0.5)


def _compared(what: str, ours: list[str], theirs: list[str], rounds: int, at_most: float) -> Row:
    taken = [([cpu_seconds(*ours)], [cpu_seconds(*theirs)]) for _ in range(rounds)]
    present, earlier = zip(*taken, strict=True)
    return compared(f"CPU time of {what}", present, EARLIER, earlier, at_most=at_most)
