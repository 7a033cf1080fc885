"""Gets pending updates to the runtime when no reply is about to carry them, as after the release of a claim.

Urgent updates go at once. Deferred ones go in small batches, which leave the runtime free half of the time and wait
while a container starts.
"""

import asyncio
import logging
import re
import time
from contextlib import suppress
from enum import StrEnum

import grpc

from numapin.backoff import Backoff
from numapin.host.channel import unix_channel
from numapin.host.paths import HostPaths
from numapin.manager.manager import ResourceManager
from numapin.manager.updates import SMALL_BATCH
from numapin.nri import replies
from numapin.nri.connection import CallFailed, Connection
from numapin.nri.events import take_updates
from numapin.nri.wire.cri_pb2 import UpdateContainerResourcesRequest

log = logging.getLogger(__name__)

_FIRST_SAFE_RELEASE = (0, 12, 1)  # before it, an unsolicited update that overlaps any event can deadlock the runtime
_VERSION = re.compile(r"v?([0-9]{1,9})\.([0-9]{1,9})\.([0-9]{1,9})(-.*)?(\+.*)?")
_PROMPT_METHOD = "/runtime.v1.RuntimeService/UpdateContainerResources"
_PROMPT_TIMEOUT = 30
_LONGEST_HOLD_SECONDS = 15  # on a node where some container is always starting


class Way(StrEnum):
    UNSOLICITED = "unsolicited"
    PROMPT = "cri-prompt"
    NEXT_REPLY = "next-reply"


def takes_unsolicited_updates(nri_version: str) -> bool:
    match = _VERSION.fullmatch(nri_version)
    if not match:
        return False
    release = (int(match[1]), int(match[2]), int(match[3]))
    return release > _FIRST_SAFE_RELEASE or (release == _FIRST_SAFE_RELEASE and not match[4])  # not a pre-release


class Pusher:
    def __init__(self, manager: ResourceManager, connection: Connection, nri_version: str, paths: HostPaths) -> None:
        self._manager = manager
        self._connection = connection
        self._unsolicited = takes_unsolicited_updates(nri_version)
        self._paths = paths
        self._cri_socket = paths.cri_socket
        self._woken = asyncio.Event()
        self._rests_until = 0.0
        self._held_since: float | None = None

    @property
    def way(self) -> Way:
        if self._unsolicited:
            return Way.UNSOLICITED
        return Way.PROMPT if self._manager.own_container_id and self._cri_socket.exists() else Way.NEXT_REPLY

    def wake(self) -> None:
        self._woken.set()

    async def run(self) -> None:
        """Pushes one at a time, so that an older push never overtakes a newer one."""
        backoff, updates, works = Backoff(0.1, 10), self._manager.updates, True
        while True:
            self._woken.clear()
            way = self.way
            updates.set_pushed(works and way is not Way.NEXT_REPLY)
            if not self._manager.has_pending or way is Way.NEXT_REPLY:
                self._held_since = None
                await self._woken.wait()
                continue
            if not updates.has_urgent and (seconds := self._seconds_to_wait()) > 0:
                with suppress(TimeoutError):
                    async with asyncio.timeout(seconds):
                        await self._woken.wait()
                continue
            began, self._held_since = time.monotonic(), None
            try:
                await (self._send() if way is Way.UNSOLICITED else self._prompt())
                backoff.reset()
                now, works = time.monotonic(), True
                self._rests_until = now + (now - began)
            except CallFailed as error:
                updates.set_pushed(works := False)
                log.warning("cannot update running containers, and will try again: %s", error, extra={"way": way})
                await asyncio.sleep(backoff.delay())

    def _seconds_to_wait(self) -> float:
        """Before the next batch of deferred updates."""
        now = time.monotonic()
        if not self._manager.updates.start_under_way:
            return self._rests_until - now
        self._held_since = self._held_since or now
        return self._held_since + _LONGEST_HOLD_SECONDS - now

    async def _send(self) -> None:
        deferred = 0 if self._manager.updates.has_urgent else SMALL_BATCH
        batch, payload = take_updates(
            self._manager, replies.IN_OTHERS, deferred, unsolicited=True, cgroup_root=self._paths.cgroups
        )
        if not batch:
            return
        applied = False
        try:
            await self._connection.call("UpdateContainers", payload)
            applied = True
        finally:
            self._manager.updates.landed(unsolicited=True)
            self._manager.updates_settled(batch, applied)

    async def _prompt(self) -> None:
        """An empty resize of the agent's own container makes the runtime call UpdateContainer."""
        request = UpdateContainerResourcesRequest(container_id=self._manager.own_container_id, linux={})
        batches = self._manager.updates.batches
        async with unix_channel(self._cri_socket) as channel:
            update: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(_PROMPT_METHOD)
            try:
                await update(request.SerializeToString(), timeout=_PROMPT_TIMEOUT)
            except grpc.aio.AioRpcError as error:
                raise CallFailed(f"the CRI socket {self._cri_socket} answers: {error.details()}") from error
        if self._manager.has_pending and self._manager.updates.batches == batches and not self._woken.is_set():
            raise CallFailed(f"the runtime at {self._cri_socket} did not ask numapin; is it the one that NRI serves?")
