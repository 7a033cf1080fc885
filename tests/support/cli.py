"""Runs a command in this process. A traceback fails the test."""

import json

from click.testing import CliRunner

from numapin.cli.main import numapin


def run(*arguments, stdin=None, env=None):
    return CliRunner().invoke(numapin, list(map(str, arguments)), input=stdin, env=env, catch_exceptions=False)


def run_json(*arguments, stdin=None):
    result = run(*arguments, "-o", "json", stdin=stdin)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)
