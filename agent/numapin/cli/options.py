"""Options that several commands share, spelt as kubectl spells them."""

from pathlib import Path

import click

from numapin.text import OBJECT_NAME, quoted

HIGHEST_PORT = 65535


def name(text: str) -> str:
    """Of a Kubernetes object. It ends up in a URL."""
    if not OBJECT_NAME.fullmatch(text):
        raise click.BadParameter(f'{quoted(text)} is not a name; use lower-case letters, digits, "-" and "."')
    return text


def address(_context: click.Context, _parameter: click.Parameter, text: str | None) -> tuple[str, int] | None:
    """A callback for an option that names where to listen."""
    if text is None:
        return None
    host, _, port = text.rpartition(":")
    if not (port.isascii() and port.isdigit() and len(port) <= 5 and int(port) <= HIGHEST_PORT):
        raise click.BadParameter(f"{quoted(text)} is not an address such as :9842 or 127.0.0.1:0")
    return host.strip("[]"), int(port)


NAME = click.types.convert_type(name)
FILE = click.Path(path_type=Path, dir_okay=False, allow_dash=True, readable=False)
DIRECTORY = click.Path(path_type=Path, file_okay=False, exists=True)

output = click.option(
    "-o",
    "--output",
    type=click.Choice(["json", "yaml"], case_sensitive=False),
    help="Print JSON or YAML instead of text.",
)
host_root = click.option(
    "--host-root",
    type=DIRECTORY,
    metavar="DIR",
    help="Where the node's files (sys, proc, var, run) are found.",
)
config = click.option("--config", type=FILE, metavar="FILE", help="The agent's configuration.")
kubeconfig = click.option(
    "--kubeconfig",
    type=FILE,
    metavar="FILE",
    help="Defaults to $KUBECONFIG, then ~/.kube/config, then the pod's service account.",
)
context = click.option("--context", metavar="NAME", help="The kubeconfig context to use.")
namespace = click.option("-n", "--namespace", type=NAME, help="The pod's namespace; defaults to the context's.")
