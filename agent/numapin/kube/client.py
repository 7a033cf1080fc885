"""Requests to the API server, on paths and with plain dicts. They block, so the event loop makes them `in_thread`."""

import asyncio
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlencode

from numapin import __version__
from numapin.errors import NumapinError
from numapin.kube.credentials import load_api
from numapin.kube.parsing import parse, parse_list
from numapin.text import printable

NODES = "/api/v1/nodes"

LONGEST_BACKOFF_SECONDS = 30.0  # as client-go: every node retries against a server that is trying to recover

Json = dict[str, Any]
_Body = Json | list[Json] | bytes | None

NO_ANSWER = 0
_JSON = "application/json"
_PROTOBUF = "application/vnd.kubernetes.protobuf"
_METADATA = f"{_JSON};as=PartialObjectMetadata;g=meta.k8s.io;v=v1,{_JSON}"
_LONGEST_RETRY_AFTER = 60.0
_LIST_SECONDS = 30.0  # in a large cluster the server may scan every pod for one page
_LONGEST_MESSAGE = 500
_TOKEN_SECONDS = 60.0
_CHUNK_BYTES = 1 << 16

T = TypeVar("T")


class Outage:
    """Hears how each request ends, on any thread, so that long waits between retries do not outlast an outage."""

    def __init__(self) -> None:
        self._is_on = False
        self._listeners: list[Callable[[], object]] = []

    def on_end(self, listener: Callable[[], object]) -> None:
        self._listeners.append(listener)

    def request_failed(self) -> None:
        self._is_on = True

    def request_succeeded(self) -> None:
        if self._is_on:
            self._is_on = False
            for listener in self._listeners:
                listener()


class ApiError(NumapinError):
    """`status` is the HTTP status, or NO_ANSWER."""

    def __init__(self, message: str, status: int = NO_ANSWER, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after

    @property
    def outcome_unknown(self) -> bool:
        """Whether a write that ended this way may have been applied, or may still be."""
        return self.status in (NO_ANSWER, HTTPStatus.REQUEST_TIMEOUT) or self.status >= HTTPStatus.INTERNAL_SERVER_ERROR


class KubeClient:
    """May be shared between threads. Repeats a request only after a 401, which shows that it had no effect."""

    def __init__(self, load: Callable[[], Any], timeout: float) -> None:
        self._load = load
        self._timeout = timeout
        self._authorization: tuple[object, float, dict[str, str]] = None, 0, {}
        self.outage = Outage()
        self.api = load()
        """The `kubernetes.client.ApiClient` underneath."""

    def get(self, path: str, **query: str) -> Json:
        return self._request("GET", path, query)

    def find(self, path: str) -> Json | None:
        """Like `get`, with None for an object that does not exist."""
        try:
            return self.get(path)
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    def pages(self, path: str, page_size: int = 500, unread: Collection[str] = (), **query: str) -> Iterator[Json]:
        """The `unread` keys are dropped as each object is parsed."""
        query["limit"] = str(page_size)
        while True:
            with self._open("GET", path, query, None, max(self._timeout, _LIST_SECONDS)) as response:
                page = parse(response.data, unread)
            yield page
            if not (token := page["metadata"].get("continue")):
                return
            query["continue"] = token

    def stream(self, path: str, unread: Collection[str] = (), **query: str) -> Iterator[Json]:
        """Like `pages`, but in one request, and only the last page has the list's metadata.

        The server's index of pods by node serves only the first page of a list. Memory holds one item at a time.
        """
        with self._open("GET", path, query, None, max(self._timeout, _LIST_SECONDS)) as response:
            yield from parse_list(response.stream(_CHUNK_BYTES), unread)

    def list(self, path: str, **query: str) -> Iterator[Json]:
        for page in self.pages(path, 500, (), **query):
            yield from page["items"]

    def create(self, path: str, body: Json, **query: str) -> Json:
        return self._request("POST", path, query, body)

    def put(self, path: str, body: Json) -> Json:
        return self._request("PUT", path, {}, body)

    def patch(self, path: str, body: Json) -> Json:
        """A JSON merge patch."""
        return self._request("PATCH", path, {}, body)

    def json_patch(self, path: str, operations: Iterable[Json]) -> Json:
        return self._request("PATCH", path, {}, list(operations))

    def get_protobuf(self, path: str) -> bytes:
        """The only encoding in which an object's opaque JSON keeps its bytes."""
        with self._open("GET", path, {}, None, self._timeout, _PROTOBUF) as response:
            return bytes(response.data)

    def put_protobuf(self, path: str, body: bytes) -> Json:
        return self._request("PUT", path, {}, body)

    def delete(self, path: str, preconditions: Json | None = None) -> Json:
        return self._request("DELETE", path, {}, {"preconditions": preconditions or {}})

    def watch(
        self,
        path: str,
        seconds: int,
        on_open: Callable[[], None] = lambda: None,
        unread: Collection[str] = (),
        only_metadata: bool = False,
        **query: str,
    ) -> Iterator[Json]:
        """The events of one watch request, which the server ends after `seconds`."""
        query |= {"watch": "true", "timeoutSeconds": str(seconds)}
        with self._open("GET", path, query, None, self._timeout, _METADATA if only_metadata else _JSON) as response:
            if response.connection and response.connection.sock:  # the headers come at once; events need not
                response.connection.sock.settimeout(seconds + self._timeout)
            on_open()
            for line in response:
                event = parse(line, unread)
                if event.get("type") == "ERROR":
                    status = event["object"]
                    raise ApiError(f"the watch of {path} ended: {_message_of(status)}", status.get("code", NO_ANSWER))
                yield event

    def _request(self, method: str, path: str, query: dict[str, str], body: _Body = None) -> Json:
        with self._open(method, path, query, body, self._timeout) as response:
            return parse(response.data)

    @contextmanager
    def _open(
        self, method: str, path: str, query: dict[str, str], body: _Body, patience: float, accept: str = _JSON
    ) -> Iterator[Any]:
        from urllib3.exceptions import HTTPError

        target = f"{path}?{urlencode(query)}" if query else path
        try:
            response = self._send(method, target, body, patience, accept)
            if response.status == HTTPStatus.UNAUTHORIZED:
                response.drain_conn()
                self.api = self._load()  # the token may have been rotated
                response = self._send(method, target, body, patience, accept)
            try:
                if response.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
                    self.outage.request_failed()
                if response.status >= HTTPStatus.MULTIPLE_CHOICES:
                    raise _refusal(method, path, response)
                self.outage.request_succeeded()
                yield response
            finally:
                response.close()  # a response that was read to its end has already given its connection back
                response.release_conn()
        except (HTTPError, OSError, ValueError) as error:
            self.outage.request_failed()
            cause = printable(str(error))[:_LONGEST_MESSAGE]
            raise ApiError(f"no answer from the API server at {self.api.configuration.host}: {cause}") from error

    def _credentials(self, api: Any) -> dict[str, str]:
        """Kept for a minute, as in client-go, because a kubeconfig's loader goes through all its settings each time."""
        loaded, expires, headers = self._authorization
        if loaded is not api or time.monotonic() > expires:
            settings = api.configuration.auth_settings().values()
            headers = {each["key"]: each["value"].strip() for each in settings}  # a token file may end in a line break
            self._authorization = api, time.monotonic() + _TOKEN_SECONDS, headers
        return headers

    def _send(self, method: str, target: str, body: _Body, patience: float, accept: str) -> Any:
        from kubernetes.client.exceptions import ApiException
        from kubernetes.config import ConfigException

        api = self.api
        headers = {
            "Accept": accept,
            "Content-Type": _content_type(method, body),
            "User-Agent": f"numapin/{__version__}",
        }
        try:
            headers |= self._credentials(api)
            url = api.configuration.host + target
            return api.call_api(method, url, headers, body, _request_timeout=(self._timeout, patience)).response
        except (ApiException, ConfigException) as error:  # a TLS failure; a token that cannot be read again
            raise OSError(getattr(error, "reason", error)) from error


def connect(kubeconfig: Path | None, context: str | None = None, timeout: float = 5.0) -> KubeClient:
    """Use the file given; without one, $KUBECONFIG, the pod's service account or ~/.kube/config. Sends nothing yet."""
    return KubeClient(lambda: load_api(kubeconfig, context), timeout)


def _content_type(method: str, body: _Body) -> str:
    if method == "PATCH":
        return "application/json-patch+json" if isinstance(body, list) else "application/merge-patch+json"
    return _PROTOBUF if isinstance(body, bytes) else _JSON


def _refusal(method: str, path: str, response: Any) -> ApiError:
    try:
        status = parse(response.data)
    except ValueError:
        status = {"message": response.data.decode(errors="replace").strip() or response.reason}
    header = response.headers.get("Retry-After", "")
    retry_after = min(float(header), _LONGEST_RETRY_AFTER) if header.isdecimal() else 0.0
    message = f"the API server answered {response.status} to {method} {path}: {_message_of(status)}"
    return ApiError(message, response.status, retry_after)


def _message_of(status: Json) -> str:
    return printable(str(status.get("message", "no reason given"))[:_LONGEST_MESSAGE])


async def in_thread(work: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, but a request that hangs never delays the process's exit."""
    outcome: Future[T] = Future()

    def perform() -> None:
        if not outcome.set_running_or_notify_cancel():
            return
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=perform, daemon=True).start()
    return await asyncio.wrap_future(outcome)
