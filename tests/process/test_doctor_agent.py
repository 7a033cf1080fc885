"""`numapin doctor` on a node whose agent runs."""

import json

from click.testing import CliRunner

from numapin.cli.main import numapin
from tests.support.agent import Agent, eventually, host_root
from tests.support.runtime import FakeRuntime
from tests.support.sysfs import write_file


def findings(root):
    """By check: the result, and the message."""
    run = CliRunner().invoke(numapin, ["doctor", "--host-root", str(root), "-o", "json"], catch_exceptions=False)
    return {each["check"]: (each["result"], each["message"]) for each in json.loads(run.stdout)["findings"]}


def test_the_agent_tells_its_connection_and_its_real_reservation():
    with host_root() as root:
        write_file(root / "var/lib/kubelet/config.yaml", 'reservedSystemCPUs: "2,10"')
        with FakeRuntime(root) as runtime, Agent(root, config={"reservedCPUs": "0,8"}):
            runtime.wait_for_plugin()
            eventually(lambda: findings(root).get("agent", "")[:1] == ("ok",))
            found = findings(root)
    assert found["nri"] == ("ok", "the agent is connected")
    assert found["reservation"][0] == "failed"
    assert "numapin reserves CPUs 0,8" in found["reservation"][1]


def test_by_default_the_agent_reserves_what_the_kubelet_does():
    with host_root() as root:
        write_file(root / "var/lib/kubelet/config.yaml", 'reservedSystemCPUs: "2,10"')
        with FakeRuntime(root) as runtime, Agent(root, config={}):
            runtime.wait_for_plugin()
            eventually(lambda: findings(root).get("agent", "")[:1] == ("ok",))
            assert findings(root)["reservation"] == ("ok", "numapin reserves CPUs 2,10, in step with the kubelet")


def test_an_agent_that_is_not_ready_says_why():
    with host_root() as root, Agent(root):
        eventually(lambda: findings(root).get("agent", "")[:1] == ("failed",))
        assert "NRI socket" in findings(root)["agent"][1]
