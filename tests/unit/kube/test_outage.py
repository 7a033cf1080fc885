import asyncio
import io
import threading
from types import SimpleNamespace

import pytest
from urllib3 import HTTPResponse

from numapin.backoff import Backoff
from numapin.kube.client import ApiError, KubeClient
from numapin.kube.watch import Watch
from numapin.reporting.reporter import Reporter
from tests.support.api_model import KINDS, ModelApi
from tests.support.snapshots import snapshot


class Client(KubeClient):
    """Answers each request with `status`, or not at all."""

    def __init__(self, status):
        super().__init__(lambda: SimpleNamespace(configuration=SimpleNamespace(host="test")), 1)
        self.status = status

    def _send(self, *_):
        if self.status is None:
            raise OSError("connection refused")
        body = io.BytesIO(b'{"metadata": {"resourceVersion": "1"}, "items": []}')
        return HTTPResponse(body, status=self.status, preload_content=False)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


@pytest.fixture
def backing_off(monkeypatch):
    """Makes every wait between retries endless, and counts them."""
    waits = []
    monkeypatch.setattr(Backoff, "delay", lambda _: waits.append(1) or 3600)
    return waits


@pytest.mark.parametrize(("status", "ends"), [(None, 1), (503, 1), (403, 0), (404, 0)])
def test_only_the_first_success_after_an_outage_is_announced(status, ends):
    client, heard = Client(status), []
    client.outage.on_end(lambda: heard.append("over"))
    with pytest.raises(ApiError):
        client.get("/things")
    assert heard == []

    client.status = 200
    client.get("/things")
    client.get("/things")

    assert len(heard) == ends


async def test_another_requests_success_ends_a_watchs_wait(backing_off):
    client, listed = Client(None), threading.Event()
    watch = Watch(client, "/things", "", read=dict, on_list=lambda _: listed.set(), on_change=dict, on_delete=dict)
    task = asyncio.create_task(watch.run())
    await until(lambda: backing_off)

    client.status = 200
    client.get("/other")

    await until(listed.is_set)
    task.cancel()
    assert listed.is_set()


async def test_the_end_of_an_outage_ends_the_writers_waits(backing_off):
    api = ModelApi()
    api.down = True
    reporter = Reporter(api, "node1")
    reporter.publish(snapshot())
    tasks = [asyncio.create_task(each.run()) for each in reporter.objects]
    await until(lambda: len(backing_off) == len(KINDS))

    api.down = False
    api.outage.request_failed()
    api.outage.request_succeeded()

    await until(lambda: not reporter.problems())
    for task in tasks:
        task.cancel()
    assert all(api.objects[kind] for kind in KINDS)
