"""A write of the claimed state times out, the claim is released, and then that write is delivered."""

import asyncio
import contextlib

from numapin.kube.client import ApiError, connect
from numapin.reporting import extended
from numapin.reporting.reporter import Reporter
from tests.support.agent import eventually
from tests.support.live_node import KINDS, UNTOUCHED, ClusterNode
from tests.support.proxy import HOLD, Proxy
from tests.support.snapshots import claimed, plain, snapshot

ON_NODE_1 = {"numapin.dev/zones": "1:strict"}


def hold_one_write_of_each_kind(proxy):
    waiting = set(KINDS)

    def interfere(request):
        kind = next((kind for kind in KINDS if request.is_write and request.path.startswith(kind)), None)
        if kind not in waiting:
            return None
        waiting.remove(kind)
        return HOLD

    proxy.interfere = interfere


def test_no_object_goes_back_to_the_claimed_state(node):
    node.start().wait_for(UNTOUCHED)
    claim, first = node.claim("db", {"numa-1": 2}), len(node.proxy.writes())
    hold_one_write_of_each_kind(node.proxy)
    node.kubelet.prepare(claim)
    plain_container = node.run("plain", cpu=2, annotations=ON_NODE_1)  # a claim alone changes no slice
    eventually(lambda: len(node.proxy.held) == len(KINDS))
    node.runtime.delete(plain_container)
    node.kubelet.unprepare(claim)

    queued = node.agent.metric("report_queued_version")
    eventually(lambda: node.agent.metric("report_published_version") >= len(KINDS) * queued)
    assert len(node.proxy.writes()) >= first + 2 * len(KINDS)
    assert node.proxy.deliver() == [409] * len(KINDS)
    assert node.figures() == UNTOUCHED


async def figures_after_late_writes(control_plane, directory):
    """The same with the reporter alone, so that its fencing can be taken out."""
    node = ClusterNode(control_plane)
    with Proxy(control_plane, directory) as proxy, contextlib.ExitStack() as cleanup:
        cleanup.callback(node.remove)
        reporter = Reporter(connect(proxy.kubeconfig, timeout=1.5), node.name)
        running = asyncio.create_task(reporter.run())
        try:
            reporter.publish(snapshot())
            await reporter.flush()
            hold_one_write_of_each_kind(proxy)
            reporter.publish(snapshot(claimed("db", "4,12", "numa-1"), plain("plain", "5,13")))
            await asyncio.to_thread(eventually, lambda: len(proxy.held) == len(KINDS))
            reporter.publish(snapshot())
            await reporter.flush()
        finally:
            running.cancel()  # or its watches would repair the damage before it is seen
            await asyncio.wait([running])
        proxy.deliver()
        return node.figures()


async def test_the_reporter_fences_every_object(control_plane, tmp_path):
    assert await figures_after_late_writes(control_plane, tmp_path) == UNTOUCHED


async def test_without_the_write_after_a_timeout_every_object_goes_back(control_plane, tmp_path, monkeypatch):
    monkeypatch.setattr(ApiError, "outcome_unknown", False)
    assert await figures_after_late_writes(control_plane, tmp_path) == (4, 10, 6)


async def test_without_preconditions_the_node_goes_back(control_plane, tmp_path, monkeypatch):
    monkeypatch.setattr(extended, "preconditions", lambda stored: {})
    assert await figures_after_late_writes(control_plane, tmp_path) == (8, 10, 8)
