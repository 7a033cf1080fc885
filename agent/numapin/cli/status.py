"""`numapin status`."""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import click
from rich.console import Group
from rich.live import Live
from rich.text import Text

from numapin.cli import options
from numapin.cli.agents import Agent, Finder, ask_each, finder_options
from numapin.cli.node_report import MODE_WORDS, describe_node
from numapin.cli.output import Part, print_data, show, table, terminal
from numapin.control.views import Status, Summary
from numapin.errors import NumapinError
from numapin.text import printable

_WATCH_SECONDS = 2
_CLUSTER_WATCH_SECONDS = 10  # each round opens a port-forward to every node


class Report(NamedTuple):
    data: Any
    parts: list[Part]
    is_complete: bool = True


@click.command()
@click.argument("node", required=False, type=options.NAME)
@click.option("-w", "--watch", is_flag=True, help="Keep showing it as it changes.")
@options.output
@finder_options
def command(node: str | None, watch: bool, output: str | None, finder: Finder) -> None:
    """Show who has which CPUs on NODE. Without a node, show one line for each.

    \b
      numapin status
      numapin status worker-1 --watch
      numapin status --host-root /       # on the node itself
    """
    of_one_node = bool(node) or finder.is_local

    def fetch() -> Report:
        return _node_report(finder.agent(node)) if of_one_node else _cluster_report(finder.agents())

    report = fetch()
    if watch:
        with suppress(KeyboardInterrupt):
            _watch(_changes(report, fetch, _WATCH_SECONDS if of_one_node else _CLUSTER_WATCH_SECONDS), output)
        return
    if output:
        print_data(report.data, output)
    else:
        show(*report.parts)
    if not report.is_complete:
        raise NumapinError("some agents did not answer")


def _node_report(agent: Agent) -> Report:
    status = agent.get(Status, "/v1/status")
    return Report(status.to_json(), list(describe_node(status)))


def _cluster_report(agents: list[Agent]) -> Report:
    if not agents:
        raise NumapinError("no numapin agent runs in this cluster; check --context, or install the chart")
    answered = ask_each(agents, "Asking the agents", lambda agent: agent.get(Summary, "/v1/summary"))
    answers = {agent.node: answer for agent, answer in answered}
    data = [
        answer.to_json() if isinstance(answer, Summary) else {"node": node, "error": str(answer)}
        for node, answer in answers.items()
    ]
    return Report(data, list(_describe_cluster(answers)), all("error" not in entry for entry in data))


def _describe_cluster(answers: Mapping[str, Summary | NumapinError]) -> Iterator[Part]:
    headers = ("NODE", "STATUS", "EXCLUSIVE", "SHARED", "ISOLATED", "CLAIMS", "PENDING", "IMBALANCE", "VERSION")
    yield table(headers, ([node, *_summary_cells(answer)] for node, answer in answers.items()))
    for node, answer in answers.items():
        for problem in answer.problems if isinstance(answer, Summary) else [str(answer)]:
            yield Text.assemble((f"{node}: ", "yellow"), printable(problem))


def _summary_cells(answer: Summary | NumapinError) -> list[str | Text]:
    if not isinstance(answer, Summary):
        return [Text("unreachable", "red")]
    pools = answer.pools
    return [
        Text(MODE_WORDS[answer.mode], "yellow" if answer.problems else "")
        if answer.ready
        else Text("not ready", "red"),
        *(str(cpus.bit_count()) for cpus in (pools.exclusive, pools.shared, pools.isolated)),
        str(len(answer.claims)),
        str(answer.pending_updates - answer.deferred_updates),
        "-" if answer.imbalance is None else f"{answer.imbalance:.2f}",
        printable(answer.version),
    ]


def _changes(report: Report, fetch: Callable[[], Report], seconds: float) -> Iterator[Report]:
    """Outlasts a restart of the agent, which is when people watch."""
    shown = None
    while True:
        if report.data != shown:
            shown = report.data
            yield report
        time.sleep(seconds)
        try:
            report = fetch()
        except NumapinError as error:
            report = Report({"error": str(error)}, [Text(printable(str(error)), "red")])


def _watch(reports: Iterator[Report], output: str | None) -> None:
    console = terminal()
    if console.is_terminal and not output:
        with Live(console=console, auto_refresh=False, screen=True) as screen:
            for report in reports:
                screen.update(Group(*report.parts), refresh=True)
    for report in reports:
        if output == "json":
            click.echo(json.dumps(report.data))
        elif output:
            click.echo("---")
            print_data(report.data, output)
        else:
            show(*report.parts, "")
