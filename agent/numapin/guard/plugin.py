"""The guard's process: stays connected to the runtime. Keep its imports light, as it runs on every node."""

import asyncio
import gc
import logging
import signal
from contextlib import AsyncExitStack, suppress

import uvloop

from numapin.backoff import Backoff
from numapin.errors import NumapinError
from numapin.guard.answers import Answers
from numapin.host.paths import HostPaths
from numapin.nri.dialling import dial, shake_hands
from numapin.nri.session import Session

log = logging.getLogger(__name__)

_NAME, _INDEX = "numapin-guard", "99"  # the last index, so that it sees what every other plugin did
_REDIAL_SECONDS = 0.04  # after a restart, the runtime serves the kubelet without waiting for plugins


def run(paths: HostPaths, *, refuse: bool, ready_port: int | None) -> None:
    guard = _Guard(paths, Answers(paths, refuse=refuse), ready_port)
    gc.freeze()
    with suppress(asyncio.CancelledError):
        uvloop.run(guard.run())


class _Guard:
    def __init__(self, paths: HostPaths, answers: Answers, ready_port: int | None) -> None:
        self._socket = paths.nri_socket
        self._answers = answers
        self._ready_port = ready_port
        self._trouble = ""

    async def run(self) -> None:
        task = asyncio.current_task()
        assert task
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        # A handshake can stall every container operation on the node, so a failing one is not repeated eagerly.
        backoff = Backoff(_REDIAL_SECONDS, 30)
        while True:
            redial = Backoff(_REDIAL_SECONDS, _REDIAL_SECONDS)
            session, connection = await dial(self._socket, self._session, redial, self._report)
            try:
                trouble = await shake_hands(session, connection, _NAME, _INDEX)
                if not trouble:
                    backoff.reset()
                    trouble = await self._serve(session, connection.closed)
            finally:
                connection.close("the guard hung up")
            self._report(f"{trouble}; connecting again")
            await asyncio.sleep(backoff.delay())

    def _session(self) -> Session:
        return Session(self._answers, lambda _name, _seconds: None, reads_listing=False)

    async def _serve(self, session: Session, closed: asyncio.Future[str]) -> str:
        """The port is open only meanwhile, so a rolling update ends the old guard only once this one is in place."""
        async with AsyncExitStack() as stack:
            if self._ready_port is not None:
                try:
                    server = await asyncio.start_server(lambda _, writer: writer.close(), port=self._ready_port)
                except OSError as error:
                    raise NumapinError(f"cannot listen on --ready-port {self._ready_port}: {error}") from error
                stack.callback(server.close)
            self._trouble = ""
            log.info("guarding %s %s", session.runtime.runtime_name, session.runtime.runtime_version)
            return await asyncio.shield(closed)

    def _report(self, trouble: str) -> None:
        if trouble != self._trouble:
            log.warning("%s", trouble)
        self._trouble = trouble
