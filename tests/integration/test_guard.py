"""The real agent and the real guard against upstream's adaptation library, while either is away.

Starting an agent is slow, so each test follows one node through several situations.
"""

import json
import signal
import socket
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack

import pytest

from numapin.guard.table import table_path
from numapin.nri import marks
from numapin.topology.cpuset import parse_cpulist
from tests.support import cgroup_values, nri_driver
from tests.support.agent import Agent, eventually, host_root
from tests.support.cgroup_values import BURSTABLE, GUARANTEED
from tests.support.guard import Guard

SHARED_POOL = parse_cpulist("1-7,9-15")


class Node:
    """An agent and a guard, and an owner of two CPUs that runs throughout."""

    def __init__(self, stack, release):
        self._stack = stack
        self.root = stack.enter_context(host_root())
        self.driver = stack.enter_context(nri_driver.NriDriver(nri_driver.build(release), self.root))
        self.agent = stack.enter_context(Agent(self.root))
        self.guard = self.start_guard()
        self.driver.wait_for_plugin()
        self.table = table_path(self.agent.paths)
        self.owner_pod, self.owner = self.run("owner", GUARANTEED, 2)
        self.fallback = SHARED_POOL & ~self.cpus(self.owner)

    def start_guard(self, *arguments):
        guard = self._stack.enter_context(Guard(self.root, *arguments))
        self.driver.wait_for_plugin()
        return guard

    def start_agent(self):
        self.agent.start()
        self.driver.wait_for_plugin()

    def run(self, name="web", qos=BURSTABLE, cpu=0.1, container_annotations=None, **details):
        pod = cgroup_values.sandbox(name, qos, cpu, **details)
        container = cgroup_values.container(pod, cpu=cpu) | {"annotations": container_annotations or {}}
        self.driver.run(nri_driver.start_steps(pod, container))
        return pod, container

    def refusal(self, pod, **container):
        create = {"do": "CreateContainer", "container": cgroup_values.container(pod, **container)}
        return self.driver.attempt([{"do": "RunPodSandbox", "pod": pod}, create])[1].get("error", "")

    def start_in(self, pod, **details):
        container = cgroup_values.container(pod, **details)
        self.driver.run(nri_driver.container_steps(container))
        return container

    def seen(self, container):
        return self.driver.inspect()["containers"][container["id"]]

    def cpus(self, container):
        return parse_cpulist(self.seen(container)["cpus"])

    def probe(self, *arguments, **details):
        """The CPUs that a new container starts on; 0 for unpinned."""
        return self.cpus(self.run(*arguments, **details)[1])

    def probe_past(self, process):
        """The runtime drops a plugin that does not answer in time. Its timeout is that short only meanwhile."""
        pod = cgroup_values.sandbox("web", BURSTABLE, 0.1)
        self.driver.run([{"do": "RunPodSandbox", "pod": pod}, {"do": "SetTimeout", "micros": 2 * 10**6}])
        process.send_signal(signal.SIGSTOP)
        container = self.start_in(pod, cpu=0.1)
        self.driver.run([{"do": "SetTimeout", "micros": 120 * 10**6}])
        return self.cpus(container)


@pytest.fixture
def node(request):
    with ExitStack() as stack:
        yield Node(stack, getattr(request, "param", "newest"))


@pytest.mark.parametrize("node", nri_driver.MODULE_FILES, indirect=True)
def test_the_guard_stands_in_for_a_killed_agent(node):
    assert "pinned a container" not in node.guard.log
    node.agent.kill()

    _, web = node.run("web", cpu=0.1)
    assert node.cpus(web) == node.fallback

    forged = {marks.ANSWERED: node.owner["id"]}  # CRI-O copies a pod's annotations to its containers
    assert node.probe(annotations=forged, container_annotations=forged) == node.fallback

    before = node.seen(node.owner)
    node.driver.run([{"do": "StopContainer", "id": node.owner["id"]}])
    assert "not answering" in node.refusal(node.owner_pod, cpu=3)
    successor = node.start_in(node.owner_pod, cpu=2)
    assert node.seen(successor) == before
    assert before["quota"] == 0

    database = cgroup_values.sandbox("database", GUARANTEED, 2)
    assert "the numapin agent of this node is not answering" in node.refusal(database, cpu=2)
    claim_holder = cgroup_values.sandbox("claim-holder")
    assert "not answering" in node.refusal(claim_holder, env=["NUMAPIN_CLAIM_1=token"])

    node.start_agent()
    own = node.cpus(node.start_in(database, cpu=2))
    assert own.bit_count() == 2
    assert node.seen(successor) == before
    assert node.cpus(web) == node.fallback & ~own


def test_what_the_agent_needs_in_order_to_return_is_never_refused(node):
    node.agent.kill()
    assert node.probe("network", GUARANTEED, 1, namespace="kube-system") == node.fallback
    assert node.probe("agent", GUARANTEED, 1, labels={"app.kubernetes.io/name": "numapin"}) == node.fallback


def test_a_hanging_agent_is_covered_and_a_hanging_guard_changes_nothing(node):
    assert node.probe_past(node.guard.process) == node.fallback
    assert node.probe() == node.fallback
    node.guard.process.send_signal(signal.SIGCONT)
    node.driver.wait_for_plugin()

    assert node.probe_past(node.agent.process) == node.fallback
    assert "pinned a container" in node.guard.log


def test_both_are_replaced_under_a_churn_of_shared_pods(node):
    """In the order of a rolling update: two guards overlap, and there is no agent for a while."""
    seen = {node.probe()}
    assert node.agent.stop() == 0
    seen.add(node.probe())
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    successor = node.start_guard(f"--ready-port={port}")
    eventually(lambda: "guarding" in successor.log)
    socket.create_connection(("127.0.0.1", port)).close()

    pod, container = node.run("between-two-guards")
    seen.add(node.cpus(container))
    assert (node.guard.log + successor.log).count(pod["name"]) == 1

    node.guard.process.terminate()
    node.agent.start()
    while "synchronized" not in node.agent.log:
        pod, container = node.run()
        seen.add(node.cpus(container))
        node.driver.run([*nri_driver.end_steps(pod, container), {"do": "Pause", "micros": 20_000}])
    node.driver.wait_for_plugin()
    assert node.guard.process.wait() == 0
    successor.kill()
    assert seen | {node.probe()} == {node.fallback}


def test_containers_start_unpinned_without_a_table_that_can_be_used(node):
    node.agent.kill()
    whole = node.table.read_text()
    for content, logged in (
        (whole[:40], "it cannot be read"),
        (json.dumps(json.loads(whole) | {"boot": "another"}), "before the node rebooted"),
        ("[]", "it is not a table"),
        (None, "there is none"),
    ):
        node.table.write_text(content) if content else node.table.unlink()
        assert node.probe("database", GUARANTEED, 2) == 0
        assert logged in node.guard.log

    newer = json.loads(whole) | {"format": 2, "owners": "in another form"}
    node.table.write_text(json.dumps(newer))
    assert node.probe("database", GUARANTEED, 2) == node.fallback


def test_the_cpus_that_a_guard_gave_are_never_adopted(node):
    node.run("large", GUARANTEED, 10)
    node.agent.kill()
    node.guard.kill()
    node.start_guard("--no-refuse")
    _, database = node.run("database", GUARANTEED, 2)
    shared = node.cpus(database)
    assert shared.bit_count() == 2

    node.start_agent()
    eventually(lambda: any(record.get("reason") == "PinnedLate" for record in node.agent.records()))


def test_after_a_release_nothing_is_refused(node):
    command = [sys.executable, "-m", "numapin", "release", f"--host-root={node.root}"]
    subprocess.run(command, check=True)
    node.agent.kill()
    assert node.probe("database", GUARANTEED, 2) == 0


def test_the_guard_returns_after_the_runtime_restarts(node):
    node.agent.kill()
    node.driver.__exit__()
    node.driver.__enter__().wait_for_plugin()
    assert node.probe() == node.fallback


def starts_across_restarts(node, restarts=20):
    """Pods come every 10 ms from the moment that the runtime listens. Counts how they fare until one is pinned."""
    outcomes = Counter()
    for _ in range(restarts):
        node.driver.__exit__()
        node.driver.__enter__()
        for _ in range(3000):
            pod = cgroup_values.sandbox("web", BURSTABLE, 0.1)
            container = cgroup_values.container(pod, cpu=0.1)
            steps = [{"do": "RunPodSandbox", "pod": pod}, {"do": "CreateContainer", "container": container}]
            _, created, inspected = node.driver.attempt([*steps, {"do": "Inspect"}])
            if "error" in created:
                assert "numapin-guard" in created["error"]
                outcomes["refused"] += 1
            elif inspected["shown"]["containers"][container["id"]]["cpus"]:
                outcomes["pinned"] += 1
                break
            else:
                outcomes["unpinned"] += 1
            node.driver.run([{"do": "Pause", "micros": 10_000}])
    return outcomes


def test_the_validator_lets_nothing_start_unpinned_after_the_runtime_restarts(node):
    without = starts_across_restarts(node)
    node.driver.arguments = ["-require=numapin-guard"]
    validated = starts_across_restarts(node)
    print(f"without the validator: {dict(without)}; with it: {dict(validated)}")
    assert without["pinned"] == validated["pinned"] == 20
    assert validated["unpinned"] == 0
