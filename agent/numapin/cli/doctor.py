"""`numapin doctor`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import click
from rich.text import Text

from numapin.cli import options
from numapin.cli.agents import Finder
from numapin.cli.config_input import read_config_file
from numapin.cli.examination import Examination
from numapin.cli.main import EXIT_FAILED
from numapin.cli.output import print_data, progress, show, table
from numapin.doctor.findings import Finding, Result
from numapin.errors import InputError
from numapin.host.paths import HostPaths
from numapin.host.platforms import on_host, platform_at
from numapin.text import printable

_STYLES = {
    Result.OK: "green",
    Result.NOTE: "blue",
    Result.UNKNOWN: "cyan",
    Result.WARNING: "yellow",
    Result.FAILED: "bold red",
}


@click.command()
@click.argument("node", required=False, type=options.NAME)
@options.host_root
@click.option("--kubelet-dir", type=options.DIRECTORY, metavar="DIR", help="If not var/lib/kubelet in the host root.")
@click.option("--config", type=options.FILE, metavar="FILE", help="Check this configuration, not the installed one.")
@options.output
@options.kubeconfig
@options.context
@click.option(
    "--agent-namespace",
    type=options.NAME,
    envvar="NUMAPIN_NAMESPACE",
    show_envvar=True,
    help="Where numapin is installed; by default every namespace is searched.",
)
def command(
    node: str | None,
    host_root: Path | None,
    kubelet_dir: Path | None,
    config: Path | None,
    output: str | None,
    kubeconfig: Path | None,
    context: str | None,
    agent_namespace: str | None,
) -> None:
    """Check whether a node is ready for numapin, and say how to mend what is not. Changes nothing.

    NODE is examined through the API server, with your own rights. --host-root examines a node's files. Give both to
    see everything. Exits with 0 for go, 1 for no-go and 2 for bad input.

    \b
      numapin doctor worker-1
      sudo numapin doctor --host-root /
    """
    if not (node or host_root):
        raise InputError("name a node, or pass --host-root / on the node itself")
    if kubelet_dir and not host_root:
        raise InputError("--kubelet-dir is for a check on the node itself; pass --host-root too")
    if host_root and not kubelet_dir and (platform := platform_at(host_root)) and platform.kubelet_dir:
        kubelet_dir = on_host(host_root, platform.kubelet_dir)
    examination = Examination(
        Finder(None, None, kubeconfig, context, agent_namespace),
        node,
        HostPaths.under(host_root, kubelet_dir=kubelet_dir) if host_root else None,
        read_config_file(config) if config else None,
    )
    with progress(f"Examining {node or 'this node'}"):
        findings = list(examination.findings())
        noise = list(examination.noise())
    go = all(finding.result is not Result.FAILED for finding in findings)
    if output:
        lists = {"findings": list(map(asdict, findings)), "noise": list(map(asdict, noise))}
        print_data({"node": node, "go": go, **lists}, output)
    else:
        show(table(["RESULT", "CHECK", "FINDING"], map(_row, findings)), "")
        if noise:
            show(table(["RESULT", "NOISE", "FINDING"], map(_row, noise)), "")
        show(_verdict(findings, go))
    if not go:
        raise click.exceptions.Exit(EXIT_FAILED)


def _row(finding: Finding) -> list[str | Text]:
    text = Text(printable(finding.message))
    if finding.fix:
        text.append("\nfix: ", "bold").append(printable(finding.fix))
    return [Text(finding.result, _STYLES[finding.result]), finding.check, text]


def _verdict(findings: Sequence[Finding], go: bool) -> Text:
    counts = Counter(finding.result for finding in findings)
    tally = ", ".join(f"{counts[result]} {result}" for result in reversed(Result) if counts[result])
    return Text.assemble(("Go", "bold green") if go else ("No-go", "bold red"), f": {tally}")
