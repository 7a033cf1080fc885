"""OUTAGE_SECONDS=300 pytest -s tests/integration/test_api_faults.py -k outage runs the long form."""

import itertools
import os
import random
import statistics
import time

import pytest

from numapin.kube.client import NODES
from numapin.reporting.slices import SLICES
from numapin.topology.cpuset import parse_cpulist, union
from tests.support.agent import eventually
from tests.support.kubelet import ClaimFailed
from tests.support.live_node import KINDS, UNTOUCHED
from tests.support.proxy import HANG_UP, HOLD, Answer
from tests.support.runtime import BURSTABLE, GUARANTEED

ON_NODE_1 = {"numapin.dev/zones": "1:strict"}
NODE_1 = parse_cpulist("4-7,12-15")
OUTAGE_SECONDS = float(os.environ.get("OUTAGE_SECONDS", "2"))


def test_an_agent_that_starts_without_the_api_server_pins_and_reports_later(node):
    claim = node.claim("db", {"numa-1": 2})
    node.proxy.go_down()
    assert node.start().run("early", cpu=2, annotations=ON_NODE_1).cpus.bit_count() == 2
    with pytest.raises(ClaimFailed, match="no answer from the API server"):
        node.kubelet.prepare(claim)
    assert (node.agent.get("/healthz")[0], node.agent.get("/readyz")[0]) == (200, 200)
    node.proxy.come_back()
    node.kubelet.prepare(claim)
    node.wait_for((4, 10, 6))


def test_refused_writes_are_tried_again_no_sooner_than_the_server_asks(node):
    node.start().wait_for(UNTOUCHED)
    answers = {kind: [Answer(409), Answer(429, retry_after=2), Answer(503)] for kind in KINDS}

    def interfere(request):
        left = next((answers[kind] for kind in KINDS if request.is_write and request.path.startswith(kind)), None)
        return left.pop(0) if left else None

    node.proxy.interfere = interfere
    node.run("db", cpu=2, annotations=ON_NODE_1)
    node.wait_for((6, 12, 6))
    for kind in KINDS:
        _, throttled, following, _ = node.proxy.writes(kind)[-4:]
        assert following.time - throttled.time >= 2


def test_a_failing_object_holds_up_no_other(node):
    node.proxy.interfere = lambda request: Answer(500) if request.is_write and request.path.startswith(NODES) else None
    node.start().run("db", cpu=2, annotations=ON_NODE_1)
    node.wait_for((6, None, 6))
    eventually(lambda: "[!]node degraded" in node.agent.get("/readyz")[1])


def test_an_expired_watch_and_a_rotated_token_lose_no_change(node):
    uid = node.bind_pod("job", {"cpu": "2", "memory": "1Gi"}, restartPolicy="Never")
    job = node.start().run("job", cpu=2, uid=uid, annotations=ON_NODE_1)
    node.wait_for((6, 12, 6))
    node.runtime.stop_container(job)
    node.proxy.rotate_token("second")
    node.proxy.interfere = lambda request: Answer(410) if request.is_watch else None
    node.proxy.cut_connections()
    node.set_phase("job", "Succeeded")  # only a new list can tell the agent
    node.wait_for(UNTOUCHED)


def test_a_watch_that_is_never_answered_is_made_again(node):
    node.start().wait_for(UNTOUCHED)
    node.proxy.go_down(HOLD)
    eventually(lambda: any(each.is_watch and each.path.startswith(SLICES) for each in node.proxy.held))
    node.proxy.come_back()
    node.client.delete(f"{SLICES}/{node.slices()[0]['metadata']['name']}")
    node.wait_for(UNTOUCHED)


def test_requests_that_hang_do_not_keep_the_agent_from_stopping(node):
    node.start().wait_for(UNTOUCHED)
    node.proxy.go_down(HOLD)
    node.run("db", cpu=2)
    eventually(lambda: node.proxy.held)
    assert node.agent.stop() == 0
    assert "Traceback" not in node.agent.log
    assert node.figures() == UNTOUCHED


class Churn:
    def __init__(self, node):
        self._node = node
        self._random = random.Random(5)
        self._numbers = itertools.count()
        self.exclusive, self._shared = [], []

    def run_for(self, seconds):
        """Returns how long each container took to create."""
        end, durations = time.monotonic() + seconds, []
        while time.monotonic() < end:
            durations.append(self._replace(self.exclusive, 3, GUARANTEED, cpu=self._random.randint(1, 3)))
            durations.append(self._replace(self._shared, 10, BURSTABLE, cpu=0.1))
            time.sleep(0.03)
        return durations

    def _replace(self, running, most, qos, cpu):
        runtime = self._node.runtime
        if len(running) == most:
            runtime.delete(running.pop(self._random.randrange(most)))
        pod = runtime.run_pod(f"p{next(self._numbers)}", qos, cpu, namespace=self._node.namespace)
        started = time.perf_counter()
        container = runtime.create_container(pod, cpu=cpu)
        duration = time.perf_counter() - started
        assert container.cpus, "the container was not pinned"
        runtime.start_container(container)
        running.append(container)
        return duration


def summary(durations):
    percentiles = statistics.quantiles(durations, n=100, method="inclusive")
    figures = {"p50": percentiles[49], "p99": percentiles[98], "longest": max(durations)}
    return f"{len(durations)} creations, " + ", ".join(
        f"{name} {value * 1e3:.1f} ms" for name, value in figures.items()
    )


@pytest.mark.timeout(2 * OUTAGE_SECONDS + 120)
def test_an_outage_under_churn_stops_no_container_and_the_reports_catch_up(node):
    node.start().wait_for(UNTOUCHED)
    churn = Churn(node)
    before, during = churn.run_for(OUTAGE_SECONDS / 5), []
    for how in (HANG_UP, Answer(503), HOLD):
        node.proxy.go_down(how)
        during += churn.run_for(OUTAGE_SECONDS / 3)
    if 13 - union(container.cpus for container in churn.exclusive).bit_count() == node.figures()[1]:
        node.runtime.delete(churn.exclusive.pop())  # or the stale figures would pass for the right ones
    node.proxy.come_back()
    ended = time.monotonic()

    held = union(container.cpus for container in churn.exclusive)
    free_on_node_1 = (NODE_1 & ~held).bit_count()
    spare = 13 - held.bit_count()  # of 14 CPUs, one is kept for the shared containers
    expected = min(free_on_node_1, spare), spare, min(free_on_node_1, spare)
    node.wait_for(expected)
    eventually(lambda: "degraded" not in node.agent.get("/readyz")[1])
    print(f"\nbefore: {summary(before)}\nduring: {summary(during)}\nright after {time.monotonic() - ended:.1f} s")
    node.proxy.deliver()
    assert node.figures() == expected
    assert node.runtime.synchronizations == 1
