"""Wires the scheduler's parts together, and runs them until a signal or a fault."""

import asyncio
import contextlib
import gc
import logging
import signal
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import uvloop
from aiohttp import web

from numapin.app.http import listen_tcp
from numapin.kube.client import connect
from numapin.scheduler.extender import Extender
from numapin.scheduler.metrics import Metrics
from numapin.scheduler.server import Server
from numapin.scheduler.sources import Sources
from numapin.scheduler.view import ClusterView

log = logging.getLogger(__name__)

_BACKLOG = 1024  # kube-scheduler opens a connection for each bind of a burst
_SHUTDOWN_SECONDS = 2.0
_OBJECTS_BETWEEN_COLLECTIONS = 20_000  # one reply can make more than Python's 700


class Settings(NamedTuple):
    kubeconfig: Path | None
    http: tuple[str, int]
    metrics_http: tuple[str, int] | None = None


Task = Callable[["Service"], Awaitable[None]]
"""Started once the view is complete. One that raises ends the process."""


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.client = connect(settings.kubeconfig)
        self.view = ClusterView()
        self.extender = Extender(self.view)
        self.ready = asyncio.Event()
        metrics = Metrics(self.extender)
        self.registry = metrics.registry
        self._sources = Sources(self.client, self.view)
        self._server = Server(self.client, self.extender, self._sources, metrics, self.ready)

    async def run(self, tasks: Sequence[Task]) -> None:
        async with contextlib.AsyncExitStack() as stack:
            await self._listen(stack, self.settings.http, with_verbs=True)
            if self.settings.metrics_http:
                await self._listen(stack, self.settings.metrics_http, with_verbs=False)
            await asyncio.gather(self._sources.run(), self._once_listed(tasks))

    async def _listen(self, stack: contextlib.AsyncExitStack, address: tuple[str, int], *, with_verbs: bool) -> None:
        listener = listen_tcp(*address)
        application = self._server.application(with_verbs=with_verbs)
        runner = web.AppRunner(application, access_log=None, shutdown_timeout=_SHUTDOWN_SECONDS)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.SockSite(runner, listener, backlog=_BACKLOG).start()
        what = "the extender" if with_verbs else "metrics and probes"
        log.info(f"serving {what}", extra={"port": listener.getsockname()[1]})

    async def _once_listed(self, tasks: Sequence[Task]) -> None:
        while not self._sources.are_listed:
            await asyncio.sleep(0.02)
        for name in self.view.node_names():  # or the first pods would wait for every node's replay
            self.view.prospect(name)
            await asyncio.sleep(0)
        gc.freeze()  # a full collection would otherwise walk every node and pod, in the middle of a reply
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        running = asyncio.gather(self._expire(), *(task(self) for task in tasks))
        await asyncio.sleep(0)  # the tasks add their vetoes and listeners before the first filter
        self.ready.set()
        log.info("ready", extra={"nodes": len(self.view.node_names()), "pods": len(self.view.pods)})
        await running

    async def _expire(self) -> None:
        while True:
            await asyncio.sleep(1)
            self.view.expire()


def run(settings: Settings, tasks: Sequence[Task]) -> None:
    uvloop.run(_until_signalled(Service(settings), tasks))


async def _until_signalled(service: Service, tasks: Sequence[Task]) -> None:
    running = asyncio.create_task(service.run(tasks))
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, running.cancel)
    with contextlib.suppress(asyncio.CancelledError):
        await running
