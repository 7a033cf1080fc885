"""`numapin release`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import click

from numapin.cli import options
from numapin.cli.agents import Agent, Finder, ask_each, finder_options
from numapin.cli.output import print_data, warn
from numapin.control.views import RELEASE_SECONDS, Released, Summary
from numapin.errors import InputError, NumapinError
from numapin.text import counted, printable


@click.command()
@click.argument("node", required=False, type=options.NAME)
@click.option("--all", "every_node", is_flag=True, help="Release every node that has an agent.")
@click.option("--force", is_flag=True, help="Go on although pods hold claims or agents do not answer.")
@click.option("--dry-run", is_flag=True, help="Only check that nothing stands in the way.")
@options.output
@finder_options
def command(node: str | None, every_node: bool, force: bool, dry_run: bool, output: str | None, finder: Finder) -> None:
    """Undo what numapin did on NODE: widen cpusets, restore quotas and withdraw what it published.

    The agent then pins nothing until it is restarted. If a pod still holds a claim, nothing changes on any node,
    since that pod could not be deleted once the agent is gone.

    \b
      numapin release --all --dry-run
      numapin release worker-1
    """
    if node and every_node:
        raise InputError("name a node or pass --all, not both")
    if not (node or every_node or finder.is_local):
        raise InputError("name the node to release, or pass --all")
    agents = _checked(finder.agents() if every_node else [finder.agent(node)], force)
    if dry_run or not agents:
        click.echo(f"{counted(len(agents), 'node')} to release; nothing was changed", err=bool(output))
    results = [] if dry_run else list(_release(agents, force))
    if output:
        print_data([result.to_json() for result in results], output)
    else:
        for result in results:
            click.echo(printable(_describe(result)))
    if not force and any(result.problems for result in results):
        raise NumapinError("the release is incomplete; run it again, or accept that with --force")


def _checked(agents: Sequence[Agent], force: bool) -> list[Agent]:
    """Those that answer. Every node is checked before any is changed."""
    for agent in agents:
        agent.release_token()  # a user who may not read it learns so first, from a dry run too
    answering, obstacles = [], []
    for agent, answer in ask_each(agents, "Checking for claims", lambda each: each.get(Summary, "/v1/summary")):
        if isinstance(answer, Summary):
            answering.append(replace(agent, node=answer.node))
            obstacles += [f"{answer.node}: {claim.holding}" for claim in answer.claims]
        elif agent.node:
            obstacles.append(f"{agent.node}: {answer}")
        else:
            raise answer
    if obstacles and not force:
        listed = "".join(f"  {printable(obstacle)}\n" for obstacle in obstacles)
        raise NumapinError(f"nothing was released:\n{listed}Delete such pods and mend such agents, or pass --force.")
    for obstacle in obstacles:
        warn(printable(obstacle))
    return answering


def _release(agents: Sequence[Agent], force: bool) -> Iterator[Released]:
    def release(agent: Agent) -> Released:
        return agent.post(
            Released, "/v1/release", RELEASE_SECONDS, force=str(force).lower(), token=agent.release_token()
        )

    for agent, answer in ask_each(agents, "Releasing", release):
        yield answer if isinstance(answer, Released) else Released(agent.node, 0, (str(answer),))


def _describe(result: Released) -> str:
    if result.problems:
        return f"{result.node} not fully released: {'; '.join(result.problems)}"
    return f"{result.node} released: {counted(result.containers, 'container')} unpinned"
