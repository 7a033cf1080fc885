"""numapin installed away from the checkout, with only what pip brings."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from numapin.topology.cpuset import parse_cpulist
from tests.support.agent import Agent, host_root
from tests.support.runtime import FakeRuntime
from tests.support.shared import CHECKOUT
from tests.support.tools import tool


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed, so that the test also sees changes that are not."""
    copy = tmp_path_factory.mktemp("repository")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(CHECKOUT / name, copy)
    shutil.copytree(CHECKOUT / "agent", copy / "agent")
    call("git", "init", copy)
    call("git", "add", ".", cwd=copy)
    call("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "--no-gpg-sign", "-m.", cwd=copy)
    return copy


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """One for both ways of installing, as the dependencies take most of the time."""
    directory = tmp_path_factory.mktemp("environment")
    call(sys.executable, "-m", "venv", "--without-pip", directory)
    return directory


@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_simulate_and_run_work(source, repository, environment, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    python, numapin = environment / "bin/python", environment / "bin/numapin"
    pip = (sys.executable, "-m", "pip", "--python", python)
    requirement = f"git+{repository.as_uri()}"
    if source == "wheel":
        call(sys.executable, "-m", "pip", "wheel", "--no-deps", repository)
        [requirement] = tmp_path.glob("*.whl")
    call(*pip, "uninstall", "--yes", "numapin")
    call(*pip, "install", "--no-compile", "--constraint", CHECKOUT / "constraints.txt", requirement)
    assert call(python, "-c", "import numapin; print(numapin.__file__)").startswith(str(environment))

    simulated = call(
        numapin, "simulate", "--example-machine", "-", "-o=json", input=(CHECKOUT / "examples/demo.yaml").read_text()
    )
    assert [row["cpus"] for row in json.loads(simulated)["containers"] if row["pool"] == "exclusive"] == [
        "1-2,9-10",
        "4,12",
    ]

    with host_root() as root, FakeRuntime(root) as runtime:
        agent = Agent(root)
        agent.command[:3] = [numapin]
        with agent:
            runtime.wait_for_plugin()
            assert runtime.run("db", cpu=2).cpus == parse_cpulist("1,9")
            with_plugin = os.environ | {"PATH": f"{environment / 'bin'}:{os.environ['PATH']}"}
            assert "default/db/app" in call(tool("kubectl"), "numapin", "status", "--host-root", root, env=with_plugin)
            assert agent.stop() == 0
