"""The two sockets by which the kubelet finds and calls one driver."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

import grpc

from numapin.dra.health import HealthService
from numapin.dra.service import ClaimService
from numapin.dra.wire import dra_health_pb2, dra_pb2, registration_pb2
from numapin.errors import NumapinError
from numapin.host.paths import HostPaths
from numapin.placement.devices import DRIVER
from numapin.text import printable

log = logging.getLogger(__name__)

_VERSIONS = ("v1", "v1beta1")  # the kubelet takes the first that it knows
_HEALTH_SERVICES = ("v1.DRAResourceHealth", "v1alpha1.DRAResourceHealth")
_LONGEST_SOCKET_PATH = 107
_GRACE_SECONDS = 1.0


class SocketError(NumapinError):
    pass


class Endpoint:
    def __init__(self, driver: str, service: ClaimService, health: HealthService, paths: HostPaths) -> None:
        self._driver = driver
        self._service = service
        self._health = health
        socket = paths.kubelet_dir / "plugins" / DRIVER / ("dra.sock" if driver == DRIVER else f"{driver}.sock")
        self._socket_on_host = "/" / socket.relative_to(paths.root) if socket.is_relative_to(paths.root) else socket
        handlers = [*map(self._claims_handler, _VERSIONS), *map(self._health_handler, _HEALTH_SERVICES)]
        self._claims = _Listener(socket, handlers)
        # Not <driver>-reg.sock for another project's driver name: that socket may still be its own.
        name = DRIVER if driver == DRIVER else f"numapin-{driver}"
        registry = paths.kubelet_dir / "plugins_registry"
        self._registration = _Listener(registry / f"{name}-reg.sock", [self._registration_handler()])
        self.registered = False
        self.rejection: str | None = None

    async def keep_open(self) -> None:
        """Open the sockets, or open them again if one has been removed. A new registration socket registers."""
        if self._claims.is_open and self._registration.is_open:
            return
        self.registered = False
        await self._registration.close()
        if not self._claims.is_open:
            await self._claims.close()
            await self._claims.open()
        await self._registration.open()

    async def close(self) -> None:
        self.registered, self.rejection = False, None
        await self._registration.close()
        await self._claims.close()

    def _claims_handler(self, version: str) -> grpc.GenericRpcHandler:
        async def prepare(request: dra_pb2.ClaimsRequest, _: object) -> dra_pb2.PrepareResponse:
            return await self._service.prepare(self._driver, request)

        async def unprepare(request: dra_pb2.ClaimsRequest, _: object) -> dra_pb2.UnprepareResponse:
            return await self._service.unprepare(request)

        methods = {
            "NodePrepareResources": _method(prepare, dra_pb2.ClaimsRequest),
            "NodeUnprepareResources": _method(unprepare, dra_pb2.ClaimsRequest),
        }
        return grpc.method_handlers_generic_handler(f"k8s.io.kubelet.pkg.apis.dra.{version}.DRAPlugin", methods)

    def _health_handler(self, service: str) -> grpc.GenericRpcHandler:
        async def watch(_request: object, _context: object) -> AsyncIterator[dra_health_pb2.HealthReport]:
            async for report in self._health.watch(self._driver, self._claims.closing):
                yield report

        method: grpc.RpcMethodHandler[Any, Any] = grpc.unary_stream_rpc_method_handler(
            watch, dra_health_pb2.WatchRequest.FromString, dra_health_pb2.HealthReport.SerializeToString
        )
        return grpc.method_handlers_generic_handler(service, {"NodeWatchResources": method})

    def _registration_handler(self) -> grpc.GenericRpcHandler:
        methods = {
            "GetInfo": _method(self._describe, registration_pb2.InfoRequest),
            "NotifyRegistrationStatus": _method(self._hear_verdict, registration_pb2.RegistrationStatus),
        }
        return grpc.method_handlers_generic_handler("pluginregistration.Registration", methods)

    async def _describe(self, _request: object, _context: object) -> registration_pb2.PluginInfo:
        return registration_pb2.PluginInfo(
            type="DRAPlugin",
            name=self._driver,
            endpoint=str(self._socket_on_host),
            supported_versions=[*(f"{version}.DRAPlugin" for version in _VERSIONS), *_HEALTH_SERVICES],
        )

    async def _hear_verdict(
        self, status: registration_pb2.RegistrationStatus, _context: object
    ) -> registration_pb2.RegistrationStatusResponse:
        self.registered = status.plugin_registered
        if self.registered:
            self.rejection = None
            log.info("registered with the kubelet", extra={"driver": self._driver})
        else:
            self.rejection = f"the kubelet refused driver {self._driver}: {printable(status.error)}"
            log.warning("the kubelet refused the driver", extra={"driver": self._driver, "error": status.error})
        return registration_pb2.RegistrationStatusResponse()


def _method(answer: Callable[[Any, Any], Awaitable[Any]], request_type: Any) -> "grpc.RpcMethodHandler[Any, Any]":
    return grpc.unary_unary_rpc_method_handler(answer, request_type.FromString, lambda reply: reply.SerializeToString())


class _Listener:
    """A gRPC server on one Unix socket."""

    def __init__(self, path: Path, handlers: Sequence[grpc.GenericRpcHandler]) -> None:
        self._path = path
        self._handlers = handlers
        self._server: grpc.aio.Server | None = None
        self._inode: int | None = None
        self.closing = asyncio.Event()
        """Ends the streams, for which a stopping server would wait."""

    @property
    def is_open(self) -> bool:
        try:
            return self._path.stat().st_ino == self._inode
        except OSError:
            return False

    async def open(self) -> None:
        if len(bytes(self._path)) > _LONGEST_SOCKET_PATH:
            raise SocketError(f"{self._path} is too long for a socket; give --kubelet-dir a shorter path")
        try:
            self._path.parent.mkdir(mode=0o750, parents=True, exist_ok=True)
            self._path.unlink(missing_ok=True)
            server = grpc.aio.server(handlers=self._handlers)
            server.add_insecure_port(f"unix:{self._path}")
            self._server, self.closing = server, asyncio.Event()
            await server.start()
            self._inode = self._path.stat().st_ino
        except (OSError, RuntimeError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it cannot be bound"
            raise SocketError(f"cannot listen on {self._path}: {cause}; mount its directory, writable") from error

    async def close(self) -> None:
        """Stopping the server removes its socket."""
        server, self._server, self._inode = self._server, None, None
        if server:
            self.closing.set()
            await server.stop(_GRACE_SECONDS)
