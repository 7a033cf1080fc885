"""`numapin guard`: the agent's stand-in."""

from pathlib import Path

import click

from numapin import logs
from numapin.cli import options
from numapin.guard import plugin
from numapin.host.paths import HostPaths


@click.command()
@options.host_root
@click.option(
    "--refuse/--no-refuse",
    default=True,
    help="Refuse a container that may need CPUs of its own (the default), or start it on the shared CPUs.",
)
@click.option(
    "--ready-port",
    type=click.IntRange(1, 65535),
    metavar="PORT",
    help="Accept TCP connections on this port while the runtime calls the guard, for a readiness probe.",
)
@click.option("--nri-socket", type=click.Path(path_type=Path), metavar="FILE", help="Instead of var/run/nri/nri.sock.")
def command(host_root: Path | None, refuse: bool, ready_port: int | None, nri_socket: Path | None) -> None:
    """Pin or refuse the containers that the agent does not answer for, until SIGTERM."""
    logs.configure("info")
    paths = HostPaths.under(host_root or Path("/"), nri_socket=nri_socket)
    plugin.run_in_pod(paths, refuse=refuse, ready_port=ready_port)
