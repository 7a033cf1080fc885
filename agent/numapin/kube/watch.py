"""Following a collection of API objects: list it, watch it, and list it again when the watch has expired.

When etcd is restored from a snapshot, the server's resourceVersion goes back. A watch from a later one gets no error,
only silence. So a watch is short, and each time that it is resumed the server is asked where it is.
"""

import asyncio
import logging
import random
import threading
import time
from collections.abc import Callable, Collection
from http import HTTPStatus
from typing import Generic, TypeVar

from numapin.backoff import Backoff
from numapin.kube.client import LONGEST_BACKOFF_SECONDS, ApiError, Json, KubeClient, in_thread

T = TypeVar("T")

log = logging.getLogger(__name__)

_WATCH_SECONDS = (90, 150)
_WATCHES_PER_LIST = 15  # in case a restored server had already passed the position when it was asked
_HEALTHY_SECONDS = 1.0


class Watch(Generic[T]):
    """Requests, parsing and `read` run on a thread; the three callbacks run on the loop, in the server's order.

    `on_list` replaces everything known so far. It comes first, and again whenever events may have been missed.
    A list is one request, unless there is a `page_size`. With `only_metadata`, events may lack all else.
    """

    def __init__(
        self,
        client: KubeClient,
        path: str,
        field_selector: str,
        *,
        read: Callable[[Json], T],
        on_list: Callable[[list[T]], None],
        on_change: Callable[[T], None],
        on_delete: Callable[[T], None],
        unread: Collection[str] = (),
        page_size: int | None = None,
        only_metadata: bool = False,
    ) -> None:
        self._client = client
        self._path = path
        self._selector = field_selector
        self._read = read
        self._on_list = on_list
        self._on_change = on_change
        self._on_delete = on_delete
        self._unread = unread
        self._page_size = page_size
        self._only_metadata = only_metadata
        self._watches = 0
        self._position: str | None = None
        self._stopped = threading.Event()
        self._worth_retrying = threading.Event()
        client.outage.on_end(self._worth_retrying.set)
        self.error: str | None = None

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        try:
            await in_thread(lambda: self._follow(loop))
        finally:
            self._stopped.set()
            self._worth_retrying.set()

    def _follow(self, loop: asyncio.AbstractEventLoop) -> None:
        backoff = Backoff(0.2, LONGEST_BACKOFF_SECONDS)
        while not self._stopped.is_set():
            started = time.monotonic()
            retry_after = 0.0
            try:
                resumed = self._position is not None and self._watches < _WATCHES_PER_LIST
                if not resumed:
                    self._list(loop)
                self._watch(loop, self._check_position if resumed else self._opened)
            except ApiError as error:
                retry_after = error.retry_after
                if self.error is None and time.monotonic() - started > _HEALTHY_SECONDS:
                    backoff.reset()  # a new outage
                self._failed(error)
            except Exception as error:  # something in between answered in the server's place
                self._position = None
                self._failed(ApiError(f"the answer is not a Kubernetes object: {error!r}"))
            else:
                if time.monotonic() - started > _HEALTHY_SECONDS:
                    backoff.reset()
                    self._watches += 1
            self._worth_retrying.clear()  # or a list that works would hurry a watch that does not
            if not self._stopped.wait(retry_after):
                self._worth_retrying.wait(backoff.delay())

    def _check_position(self) -> None:
        """Asks once the watch is open, so that a server that is down or hangs costs no second request."""
        page = next(self._client.pages(self._path, 1, self._unread, fieldSelector=self._selector))
        reached, position = page["metadata"]["resourceVersion"], self._position or ""
        if reached.isdecimal() and position.isdecimal() and int(reached) < int(position):
            log.warning("the API server has gone back to an earlier state; listing again", extra={"path": self._path})
            raise ApiError("the watch is ahead of the server", HTTPStatus.GONE)
        self._opened()

    def _list(self, loop: asyncio.AbstractEventLoop) -> None:
        items: list[T] = []
        self._position, self._watches = None, 0
        if self._page_size:
            pages = self._client.pages(self._path, self._page_size, self._unread, fieldSelector=self._selector)
        else:
            pages = self._client.stream(self._path, self._unread, fieldSelector=self._selector)
        for page in pages:
            items += self._read_all(page.pop("items"))
        self._position = page["metadata"]["resourceVersion"]
        if not self._stopped.is_set():
            loop.call_soon_threadsafe(self._on_list, items)

    def _watch(self, loop: asyncio.AbstractEventLoop, on_open: Callable[[], None]) -> None:
        events = self._client.watch(
            self._path,
            random.randint(*_WATCH_SECONDS),
            on_open,
            self._unread,
            self._only_metadata,
            fieldSelector=self._selector,
            resourceVersion=self._position or "",
            allowWatchBookmarks="true",
        )
        for event in events:
            if self._stopped.is_set():
                return
            self._position = event["object"]["metadata"]["resourceVersion"]
            if event["type"] != "BOOKMARK":
                for item in self._read_all([event["object"]]):
                    loop.call_soon_threadsafe(self._on_delete if event["type"] == "DELETED" else self._on_change, item)

    def _opened(self) -> None:
        self.error = None

    def _read_all(self, objects: list[Json]) -> list[T]:
        items = []
        for found in objects:
            try:
                items.append(self._read(found))
            except Exception:  # one odd object must not blind the agent to the rest
                log.exception("skipped an object", extra={"path": self._path, "object": found["metadata"].get("name")})
        return items

    def _failed(self, error: ApiError) -> None:
        # A server restored from a backup answers 504 to a position that it has not reached.
        if error.status in (HTTPStatus.GONE, HTTPStatus.NOT_FOUND, HTTPStatus.GATEWAY_TIMEOUT):
            self._position = None
        if error.status == HTTPStatus.GONE:
            return
        if self.error is None:
            log.warning("cannot watch; retrying", extra={"path": self._path, "error": str(error)})
        self.error = str(error)
