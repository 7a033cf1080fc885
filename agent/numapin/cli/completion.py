"""`numapin completion`."""

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

from numapin.cli.main import COMPLETE_VARIABLE, numapin

_SHELLS = {"bash": BashComplete, "zsh": ZshComplete, "fish": FishComplete}


@click.command()
@click.argument("shell", type=click.Choice(list(_SHELLS)))
def command(shell: str) -> None:
    """Print a completion script for a shell.

    \b
      source <(numapin completion bash)
      source <(numapin completion zsh)
      numapin completion fish | source
    """
    click.echo(_SHELLS[shell](numapin, {}, "numapin", COMPLETE_VARIABLE).source())
