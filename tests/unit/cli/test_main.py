import json

import pytest

from numapin import __version__
from numapin.cli.main import numapin
from tests.support.cli import run
from tests.support.manifests import pod


@pytest.mark.parametrize("name", numapin.list_commands(None))
def test_every_command_is_listed_and_has_help(name):
    assert f"\n  {name} " in run("--help").stdout
    assert run(name, "-h").stdout.startswith(f"Usage: numapin {name} ")


@pytest.mark.parametrize("before", [["-n", "status"], ["-n=status"], ["--namespace=status"]])
def test_options_as_kubectls_users_write_them(before):
    result = run(*before, "simulate", "--example-machine", "-", "-o=json", stdin=json.dumps(pod("db")))
    assert json.loads(result.stdout)["containers"][0]["namespace"] == "status"


def test_version():
    assert run("--version").stdout == f"numapin {__version__}\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["stats"], 'did you mean "status"?'),
        (["status", "../secrets"], "is not a name"),
        (["explain", "Pod?"], "is not a name"),
        (["status", "-o", "wide"], "is not one of"),
        (["snapshot"], "name a node"),
        (["release"], "name the node to release, or pass --all"),
        (["release", "node1", "--all"], "not both"),
    ],
)
def test_a_mistake_on_the_command_line_exits_with_2(arguments, message):
    result = run(*arguments)
    assert result.exit_code == 2
    assert message in result.stderr


@pytest.mark.parametrize("name", ["status", "snapshot", "release"])
def test_an_agent_that_is_not_running_exits_with_1(name, tmp_path):
    result = run(name, "--host-root", tmp_path)
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr.startswith(f"error: no agent answers at {tmp_path}/var/lib/numapin/control.sock")


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_completion_scripts(shell):
    assert f"_NUMAPIN_COMPLETE={shell}_complete" in run("completion", shell).stdout


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("s", ["simulate", "status", "snapshot", "scheduler"]), ("status --w", ["--watch"]), ("status -o y", ["yaml"])],
)
def test_completion(typed, offered):
    words = {"COMP_WORDS": f"numapin {typed}", "COMP_CWORD": str(len(typed.split()))}
    result = run(env={"_NUMAPIN_COMPLETE": "bash_complete", **words})
    assert [line.partition(",")[2] for line in result.stdout.splitlines()] == offered
