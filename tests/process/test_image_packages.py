"""The commands, in an environment that has only the packages which the Dockerfile installs."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import distribution

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.agent import Agent
from tests.support.manifests import NUMA_NODE, ask, claim, container, pod, user
from tests.support.shared import CHECKOUT


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    """Runs the Dockerfile's own command for requirements.txt, and follows the requirements as pip would."""
    directory = tmp_path_factory.mktemp("build")
    shutil.copy(CHECKOUT / "pyproject.toml", directory)
    [command] = re.findall(r"python3( -c 'import tomllib.*?)>requirements", (CHECKOUT / "Dockerfile").read_text(), re.S)
    pending = subprocess.check_output(sys.executable + command, shell=True, cwd=directory, text=True).splitlines()
    found = {}
    while pending:
        wanted = Requirement(pending.pop())
        name = canonicalize_name(wanted.name)
        if name not in found and (not wanted.marker or wanted.marker.evaluate({"extra": ""})):
            found[name] = distribution(name)
            pending += found[name].requires or ()
    return found


@pytest.fixture(scope="module")
def python(packages, tmp_path_factory):
    directory = tmp_path_factory.mktemp("image")
    venv.create(directory, symlinks=True)
    site = sysconfig.get_path("purelib", "venv", {"base": directory})
    tops = {file.parts[0]: package for package in packages.values() for file in package.files}
    for top in tops.keys() - {"..", "__pycache__"}:
        os.symlink(tops[top].locate_file(top), f"{site}/{top}")
    os.symlink(CHECKOUT / "agent/numapin", f"{site}/numapin")
    return directory / "bin/python"


def simulate(python, *objects):
    command = [python, "-I", "-m", "numapin", "simulate", "--example-machine", "-", "-o=json"]
    return subprocess.run(command, input=json.dumps(objects), capture_output=True, text=True)


def test_what_only_simulate_needs_is_left_out(packages):
    assert not packages.keys() & {"cel-python", "google-re2", "jmespath", "lark", "pendulum"}


def test_every_module_can_be_imported(python):
    files = (CHECKOUT / "agent").glob("numapin/**/*.py")
    modules = [".".join(file.relative_to(CHECKOUT / "agent").with_suffix("").parts) for file in files]
    names = ", ".join(sorted(module.removesuffix(".__init__") for module in modules))
    done = subprocess.run([python, "-I", "-c", f"import {names}"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_agent_pins_and_answers(python, root, runtime):
    agent = Agent(root)
    agent.command[:1] = [python, "-I"]
    with agent:
        runtime.wait_for_plugin()
        assert runtime.run("db", cpu=2).cpus.bit_count() == 2
        status = subprocess.check_output([python, "-I", "-m", "numapin", "status", f"--host-root={root}"], text=True)
    assert "default/db/app" in status


def test_simulate_works_without_selectors(python):
    done = simulate(python, pod("db", container(cpu=2)), claim("cpus", ask(2)), user("dpdk", "cpus"))
    assert [row["cpus"] for row in json.loads(done.stdout)["containers"]] == ["1,9", "2,10"]


def test_simulate_stops_at_a_selector_and_names_the_missing_package(python):
    done = simulate(python, claim("cpus", ask(2, f"{NUMA_NODE} == 1")), user("dpdk", "cpus"))
    assert (done.returncode, done.stdout) == (1, "")
    assert "needs the package cel-python" in done.stderr
    assert "Traceback" not in done.stderr
