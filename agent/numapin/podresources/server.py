"""Serves the kubelet's PodResources v1 API, for programs that ask it which CPUs and memory a container has.

Each call is passed to the kubelet, and its answer is completed on a thread from the newest snapshot. If the kubelet
fails, so does the call: an answer without its devices would tell the caller that they are free.
"""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from numapin.host.channel import unix_channel
from numapin.manager.ports import Snapshot
from numapin.periodic import periodic
from numapin.podresources.answers import complete_allocatable, complete_listing, complete_pod
from numapin.podresources.wire import pod_resources_pb2 as wire
from numapin.problems import Problem, ProblemKind

log = logging.getLogger(__name__)

_Answer = TypeVar("_Answer", bound=Message)
_Context = grpc.aio.ServicerContext[bytes, bytes]

_SERVICE = "v1.PodResourcesLister"
_TIMEOUT_SECONDS = 5.0
_CHECK_SECONDS = 5.0
_MOST_CALLS = 16  # at once; gRPC refuses more with RESOURCE_EXHAUSTED, as the kubelet does over its rate limit


class PodResourcesServer:
    def __init__(self, socket: Path, kubelet_socket: Path, *, standalone: bool) -> None:
        self._socket = socket
        self._kubelet_socket = kubelet_socket
        self._standalone = standalone
        self._snapshot: Snapshot | None = None
        self._one_at_a_time = asyncio.Lock()  # each busy thread takes turns with the loop that answers the runtime
        self._error: str | None = None

    def problems(self) -> list[Problem]:
        return ProblemKind.POD_RESOURCES.cases(self._error)

    def publish(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    async def run(self) -> None:
        """Opens the socket again if it is removed."""
        removed = asyncio.Event()
        await periodic(lambda: self._serve_or_report(removed), _CHECK_SECONDS, removed)

    async def _serve_or_report(self, removed: asyncio.Event) -> None:
        try:
            await self._serve()
            removed.set()
        except (OSError, RuntimeError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it cannot be bound"
            message = f"cannot serve the PodResources API on {self._socket}: {cause}"
            if self._error is None:
                log.warning(message)
            self._error = message

    async def _serve(self) -> None:
        methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            "List": grpc.unary_unary_rpc_method_handler(self._list),
            "Get": grpc.unary_unary_rpc_method_handler(self._get),
            "GetAllocatableResources": grpc.unary_unary_rpc_method_handler(self._allocatable),
        }
        self._socket.parent.mkdir(mode=0o750, exist_ok=True)
        self._socket.unlink(missing_ok=True)
        handler = grpc.method_handlers_generic_handler(_SERVICE, methods)
        server = grpc.aio.server(handlers=[handler], maximum_concurrent_rpcs=_MOST_CALLS)
        server.add_insecure_port(f"unix:{self._socket}")
        try:
            await server.start()
            self._error = None
            while await asyncio.to_thread(self._socket.exists):
                await asyncio.sleep(_CHECK_SECONDS)
        finally:
            await server.stop(None)

    async def _list(self, request: bytes, context: _Context) -> bytes:
        return await self._answer("List", request, context, wire.Listing(), complete_listing)

    async def _allocatable(self, request: bytes, context: _Context) -> bytes:
        return await self._answer("GetAllocatableResources", request, context, wire.Allocatable(), complete_allocatable)

    async def _get(self, request: bytes, context: _Context) -> bytes:
        try:
            wanted = wire.PodName.FromString(request)
        except DecodeError:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the request is not a GetPodResourcesRequest")
        if self._has_kubelet():
            return await self._answer("Get", request, context, wire.OnePod(), complete_pod)
        listed = wire.Listing.FromString(await self._list(b"", context)).pods
        found = next((pod for pod in listed if (pod.namespace, pod.name) == (wanted.namespace, wanted.name)), None)
        if found is None:
            await context.abort(grpc.StatusCode.NOT_FOUND, "no such pod holds CPUs")
        return wire.OnePod(pod=found).SerializeToString()

    def _has_kubelet(self) -> bool:
        return not self._standalone or self._kubelet_socket.exists()

    async def _answer(
        self,
        method: str,
        request: bytes,
        context: _Context,
        answer: _Answer,
        complete: Callable[[Snapshot, _Answer], None],
    ) -> bytes:
        theirs = await self._ask_kubelet(method, request, context) if self._has_kubelet() else b""
        snapshot = self._snapshot
        if snapshot is None:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the runtime has not listed its containers to numapin yet")
        if not snapshot.offering:
            return theirs  # numapin pins nothing, and the kubelet's own managers may

        def completed() -> bytes:
            answer.ParseFromString(theirs)
            complete(snapshot, answer)
            return answer.SerializeToString()

        try:
            async with self._one_at_a_time:
                return await asyncio.to_thread(completed)
        except DecodeError:
            await context.abort(grpc.StatusCode.INTERNAL, "the kubelet's answer cannot be read")

    async def _ask_kubelet(self, method: str, request: bytes, context: _Context) -> bytes:
        async with unix_channel(self._kubelet_socket) as channel:
            call: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(f"/{_SERVICE}/{method}")
            try:
                return await call(request, timeout=_TIMEOUT_SECONDS)
            except grpc.aio.AioRpcError as error:
                await context.abort(error.code(), f"the kubelet: {error.details()}")
