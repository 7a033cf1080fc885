"""The `numapin` command. Each subcommand is imported when it is used, so the daemon carries none of the others."""

import gc
import importlib
import sys
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import click
from click.shell_completion import CompletionItem

from numapin import __version__
from numapin.cli.collector import without_collector
from numapin.errors import InputError, NumapinError
from numapin.text import printable, quoted, suggestion

COMPLETE_VARIABLE = "_NUMAPIN_COMPLETE"
EXIT_FAILED = 1
EXIT_BAD_INPUT = 2  # as click's own usage errors

# The summaries are here so that help and completion import nothing.
_SECTIONS = {
    "Try it out": {
        "topology": "Show a machine's sockets, NUMA nodes, caches and cores.",
        "simulate": "Show which CPUs the pods of some manifests would get.",
        "rank": "Rank the nodes and zones where a pod fits aligned.",
        "convert": "Turn the settings of nri-plugins or the kubelet into numapin's.",
    },
    "Operate": {
        "doctor": "Check whether a node is ready for numapin.",
        "status": "Show who has which CPUs.",
        "top": "Show which containers wait for a CPU, and why.",
        "explain": "Show why a pod got its CPUs, and what it waits for.",
        "snapshot": "Save a node's topology, configuration and ledger.",
        "rebalance": "Plan moves that even out the load.",
        "release": "Undo everything, before uninstalling.",
    },
    "Set up": {
        "run": "Run the node agent.",
        "guard": "Stand in for the agent while it is away.",
        "scheduler": "Run the extender that steers kube-scheduler.",
        "completion": "Print a completion script for a shell.",
    },
}
_KUBECTL_OPTIONS = ("--kubeconfig", "--context", "-n", "--namespace")
_SUMMARIES = {name: summary for section in _SECTIONS.values() for name, summary in section.items()}


def _as_click_expects(args: list[str]) -> list[str]:
    """kubectl's users write `-o=json`, and put options before the command."""
    args = [word for arg in args for word in (arg.split("=", 1) if arg.startswith(("-o=", "-n=")) else [arg])]
    position = 0
    while position < len(args) and args[position].partition("=")[0] in _KUBECTL_OPTIONS:
        position += 1 if "=" in args[position] else 2
    return [*args[position : position + 1], *args[:position], *args[position + 1 :]]


@cache
def _imported(module: str) -> ModuleType:
    with without_collector():
        return importlib.import_module(module)


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_SUMMARIES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _SUMMARIES:
            return None
        command: click.Command = _imported(f"numapin.cli.{cmd_name}").command
        command.name = cmd_name
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, summaries in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(10), summary) for name, summary in summaries.items()])

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, _as_click_expects(args))

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in _SUMMARIES and not ctx.resilient_parsing:
            ctx.fail(f"unknown command {quoted(args[0])}; {suggestion(args[0], _SUMMARIES)}")
        return super().resolve_command(ctx, args)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        if incomplete.startswith("-"):
            return super().shell_complete(ctx, incomplete)
        return [CompletionItem(name, help=text) for name, text in _SUMMARIES.items() if name.startswith(incomplete)]

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except NumapinError as error:
            lines = "\n".join(printable(line) for line in str(error).split("\n"))
            click.echo(f"error: {lines}", err=True)
            ctx.exit(EXIT_BAD_INPUT if isinstance(error, InputError) else EXIT_FAILED)


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__, message="numapin %(version)s")
def numapin() -> None:
    """NUMA-aligned CPUs and memory for Kubernetes pods and claims."""


def main() -> None:
    is_plugin = Path(sys.argv[0]).name.startswith("kubectl-")
    try:
        numapin(prog_name="kubectl numapin" if is_plugin else "numapin", complete_var=COMPLETE_VARIABLE)
    finally:
        gc.freeze()  # or Python would search every module for garbage as it exits
