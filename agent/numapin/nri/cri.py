"""The runtime's CRI socket, which a node may have in one of several places."""

from pathlib import Path

import grpc

from numapin.host.channel import unix_channel
from numapin.host.paths import HostPaths
from numapin.nri.connection import CallFailed
from numapin.nri.wire.cri_pb2 import StopContainerRequest, UpdateContainerResourcesRequest

_PROMPT_SECONDS = 30


def usual_socket(runtime_name: str, runtime_version: str) -> str:
    """On the host, as a value for the chart."""
    if runtime_name.lower() == "cri-o":
        return "/run/crio/crio.sock"
    if "k3s" in runtime_version:  # RKE2's containerd says so too
        return "/run/k3s/containerd/containerd.sock"
    return "/run/containerd/containerd.sock (MicroK8s: /var/snap/microk8s/common/run/containerd.sock)"


class Cri:
    """A node can have a second runtime, such as Docker's containerd. The right one knows the node's containers."""

    def __init__(self, paths: HostPaths) -> None:
        self._paths = paths
        self._working: Path | None = None

    def sockets(self) -> list[Path]:
        """Those that exist, with the one that worked last in front."""
        places = self._paths.cri_sockets
        found = dict.fromkeys(path.resolve() for path in places if path.exists())
        if len(places) > 1:  # a link such as var/run could lead out of the host's root, which nobody has asked for
            root = self._paths.root.resolve()
            found = dict.fromkeys(path for path in found if path.is_relative_to(root))
        return sorted(found, key=lambda path: path != self._working)

    async def prompt(self, container_id: str) -> Path:
        """An empty resize makes the runtime call UpdateContainer. Gives the socket, or raises CallFailed."""
        request = UpdateContainerResourcesRequest(container_id=container_id, linux={})
        failures = []
        for socket in self.sockets():
            try:
                await _call(socket, "UpdateContainerResources", request.SerializeToString(), _PROMPT_SECONDS)
            except CallFailed as error:
                failures.append(str(error))
            else:
                self._working = socket
                return socket
        raise CallFailed("; ".join(failures) or self.absence)

    async def stop(self, container_id: str, grace_seconds: int, seconds: float) -> None:
        """Raises CallFailed. A runtime that does not know the container would report success, so it is asked first."""
        sockets = self.sockets()
        socket = sockets[0] if len(sockets) == 1 else await self.prompt(container_id)
        request = StopContainerRequest(container_id=container_id, timeout=grace_seconds)
        await _call(socket, "StopContainer", request.SerializeToString(), seconds)

    @property
    def absence(self) -> str:
        places = self._paths.cri_sockets
        return "there is no CRI socket " + (f"at {places[0]}" if len(places) == 1 else "in any of the usual places")


async def _call(socket: Path, method: str, request: bytes, seconds: float) -> None:
    async with unix_channel(socket) as channel:
        call: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]
        call = channel.unary_unary(f"/runtime.v1.RuntimeService/{method}")
        try:
            await call(request, timeout=seconds)
        except grpc.aio.AioRpcError as error:
            raise CallFailed(f"the CRI socket {socket} answers: {error.details()}") from error
