"""`numapin scheduler`: the extender for kube-scheduler."""

from pathlib import Path

import click

from numapin.app import logs
from numapin.cli import options


@click.command()
@options.kubeconfig
@click.option(
    "--http",
    default="127.0.0.1:9845",
    show_default=True,
    metavar="ADDR",
    callback=options.address,
    help="Where to serve kube-scheduler, the probes and the metrics. Whoever reaches it can bind pods.",
)
@click.option(
    "--metrics-http",
    metavar="ADDR",
    callback=options.address,
    help="Also serve /metrics, /healthz and /readyz here, and nothing else.",
)
@click.option("--log-level", type=click.Choice(["debug", "info", "warning", "error"]), default="info")
def command(
    kubeconfig: Path | None, http: tuple[str, int], metrics_http: tuple[str, int] | None, log_level: str
) -> None:
    """Steer kube-scheduler to the nodes where pods fit cleanly, until SIGTERM."""
    logs.configure(log_level)
    from numapin.scheduler import service

    service.run(service.Settings(kubeconfig, http, metrics_http), tasks=[])
