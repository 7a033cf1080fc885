"""How a plugin gets from no connection to being called by the runtime."""

import asyncio
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from numapin.backoff import Backoff
from numapin.nri.connection import CallFailed, Connection
from numapin.nri.session import Session
from numapin.nri.wire.nri_pb2 import RegisterPluginRequest

_LISTENING_INTERVAL = 0.05


async def dial(
    path: Path, new_session: Callable[[], Session], backoff: Backoff, report: Callable[[str], None]
) -> tuple[Session, Connection]:
    """Tries until it succeeds. `report` hears why each attempt failed."""
    while True:
        session = new_session()  # anew, as its clock for Synchronize starts now
        protocol = partial(Connection, session.serve, session.served)
        try:
            _, connection = await asyncio.get_running_loop().create_unix_connection(protocol, str(path))
        except OSError as error:
            report(_why_not_connected(path, error))
            await asyncio.sleep(backoff.delay())
        else:
            return session, connection


async def shake_hands(session: Session, connection: Connection, name: str, index: str) -> str | None:
    """Why the plugin is not active, if so. After a failed or late Synchronize, the runtime may not hang up."""
    registration = asyncio.create_task(_register(connection, name, index))
    try:
        # There is no deadline, because the runtime sends Synchronize only once no container is being stopped.
        while not (session.handshake.done() or connection.closed.done()):
            session.still_listening()
            await either(session.handshake, connection.closed, _LISTENING_INTERVAL)
    finally:
        registration.cancel()
    return session.handshake.result() if session.handshake.done() else connection.closed.result()


async def either(one: asyncio.Future[Any], other: asyncio.Future[Any], timeout: float | None = None) -> None:
    await asyncio.wait([one, other], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)


async def _register(connection: Connection, name: str, index: str) -> None:
    request = RegisterPluginRequest(plugin_name=name, plugin_idx=index)
    try:
        await connection.call("RegisterPlugin", request.SerializeToString())
    except CallFailed as error:
        connection.close(f"the runtime refused to register {name}: {error}")


def _why_not_connected(path: Path, error: OSError) -> str:
    if isinstance(error, FileNotFoundError):
        return (
            f"there is no NRI socket at {path}. Turn NRI on in the runtime and restart it (containerd: disable = false "
            'under [plugins."io.containerd.nri.v1.nri"]; CRI-O: enable_nri = true), or give its path with --nri-socket'
        )
    if isinstance(error, ConnectionRefusedError):
        return f"nothing listens on the NRI socket {path}. Check that the runtime is running, with NRI turned on"
    if isinstance(error, PermissionError):
        return f"no permission to open the NRI socket {path}. Run the agent as root"
    return f"cannot connect to the NRI socket {path}: {error.strerror or error}. Check --nri-socket"
