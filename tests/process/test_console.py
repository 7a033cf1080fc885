"""The commands, probes and metrics, against the real agent."""

import json
import re
import signal
import socket
import stat
import subprocess
import sys

import pytest

from numapin.dra.cdi import CdiDirectory
from numapin.model.workloads import CLAIM_VARIABLE
from numapin.topology.cpuset import format_cpulist, parse_cpulist
from tests.support.agent import Agent, eventually
from tests.support.builders import Node
from tests.support.cgroups import CgroupTree
from tests.support.cli import run, run_json
from tests.support.runtime import BURSTABLE, OLD_NRI, FakeRuntime, Refused

EVERY_CPU = parse_cpulist("0-15")
SECRET = {"kubectl.kubernetes.io/last-applied-configuration": "password: hunter2"}


def lines(*arguments):
    result = run(*arguments)
    assert result.exit_code == 0, result.output
    return [" ".join(line.split()) for line in result.stdout.splitlines()]


def show_cgroup(root, container):
    tree, path = CgroupTree(root), container.spec.linux.cgroups_path
    tree.set_cpuset(path, format_cpulist(container.cpus) or "0-15", format_cpulist(container.mems) or "0-1")
    tree.set_quota(path, container.quota or -1)


def prepare_claim(root):
    """As an earlier agent would have left it. Returns its token."""
    grant = Node().claim("fast", {1: 2})
    CdiDirectory(root / "var/run/cdi").match({grant.uid: grant})
    return grant.token


def test_status_shows_owners_and_metrics_count_them_without_names(root, runtime, agent):
    runtime.run("payments", cpu=2)
    runtime.run("storefront", BURSTABLE, cpu=1.5)
    with pytest.raises(Refused):
        runtime.run("greedy", cpu=64)

    shown = lines("status", "node1", "--host-root", root)
    assert shown[0].startswith("node1 enforcing")
    assert "cache 0 0 # 1 A 2 . 3 ." in shown
    assert "A exclusive 1,9 0-1 default/payments/app" in shown
    assert "shared 2-7,10-15 0-1 default/storefront/app" in shown
    pools = run_json("status", "--host-root", root)["summary"]["pools"]
    assert pools == {"reserved": "0,8", "shared": "2-7,10-15", "exclusive": "1,9", "isolated": ""}
    assert 'serves "node1", not "node2"' in run("status", "node2", "--host-root", root).stderr

    assert agent.metric("pool_cpus", pool="exclusive", numa_node="0") == 2
    assert agent.metric("allocatable_cpus", pool="exclusive") == 10
    assert agent.metric("containers", pool="shared") == agent.metric("placements_total") == 1
    assert agent.metric("refusals_total") == agent.metric("ready") == agent.metric("mode", mode="enforce") == 1
    assert agent.metric("nri_reply_duration_seconds_count", method="CreateContainer") == 3

    public = "".join(agent.get(path)[1] for path in ("/metrics", "/healthz", "/readyz"))
    assert not re.search("payments|storefront|greedy", public)
    assert agent.get("/v1/status")[0] == 404
    assert stat.S_IMODE((root / "var/lib/numapin/control.sock").stat().st_mode) == 0o600


def test_readiness_gives_its_reason_and_a_refused_configuration_names_no_pod(root):
    with Agent(root) as agent:
        eventually(lambda: "there is no NRI socket" in agent.get("/readyz")[1])
        assert (agent.get("/readyz")[0], agent.get("/healthz")[0]) == (503, 200)
        assert "not ready" in lines("status", "--host-root", root)[0]
        with FakeRuntime(root) as runtime:
            agent.wait_ready()
            runtime.run("payments", cpu=2)
            agent.configure({"reservedCPUs": "0,1,8,9"})
            eventually(lambda: "[!]config degraded" in agent.get("/readyz")[1])
            status, body = agent.get("/readyz")
            assert (status, "payments" in body, agent.metric("config_valid")) == (200, False, 0)
            assert "default/payments/app holds 1,9" in lines("status", "--host-root", root)[1]


def test_explain_gives_the_reasoning_and_the_real_cgroup_also_after_a_restart(root, runtime, agent):
    odd = runtime.run("odd", cpu=3, memory=1 << 30, annotations={"numapin.dev/whole-core": "require"})
    show_cgroup(root, odd)
    with pytest.raises(Refused):
        runtime.run("greedy", cpu=64)
    assert any(line.startswith("Refused:") and "64" in line for line in lines("explain", "greedy", "--host-root", root))

    assert re.search(r"\n\d+s +InvalidAnnotation +1 ", run("explain", "odd", "--host-root", root).stdout)
    before = run_json("explain", "pod/odd", "--host-root", root)
    [container] = before["containers"]
    assert container["actual"] == container["intended"] == {"cpus": "1-2,9", "mems": "0-1", "quota": -1}
    assert container["reasoning"]["rule"] == "Guaranteed with a CPU request of 3"
    assert list(container["reasoning"]["passedOver"]) == ["1"]
    assert 'did you mean "whole-cores"?' in before["complaints"][0]
    assert "InvalidAnnotation" in {event["reason"] for event in before["events"]}

    agent.kill()
    agent.start().wait_ready()
    assert run_json("explain", "odd", "--host-root", root)["containers"] == before["containers"]

    CgroupTree(root).set_cpuset(odd.spec.linux.cgroups_path, "0-15", "0-1")
    assert "Differs: CPUs 0-15 -> 1-2,9" in lines("explain", "odd", "--host-root", root)
    runtime.stop_container(odd)
    assert "Actual: it is not running" in lines("explain", "odd", "--host-root", root)
    elsewhere = run("explain", "odd", "-n", "shop", "--host-root", root)
    assert (elsewhere.exit_code, "has no pod shop/odd" in elsewhere.stderr) == (1, True)


def test_observe_mode_shows_what_would_change_and_changes_nothing(root, runtime):
    database = runtime.run("db", cpu=2, memory=1 << 30)
    show_cgroup(root, database)
    with Agent(root, {"mode": "observe"}) as agent:
        agent.wait_ready()
        status, explanation = lines("status", "--host-root", root), lines("explain", "db", "--host-root", root)
        assert "CPUs any -> 1,9, memory nodes any -> 0-1, quota lifted default/db/app" in status
        assert "Would change: CPUs 0-15 -> 1,9, quota lifted" in explanation
        assert lines("release", "--host-root", root) == ["node1 released: 0 containers unpinned"]
    assert (database.cpus, database.updates) == (0, 0)


def test_a_snapshot_holds_no_secret_and_replays_the_node(root, runtime, tmp_path):
    token = prepare_claim(root)
    with Agent(root) as agent:
        agent.wait_ready()
        running = [
            runtime.run("db", cpu=2, annotations=SECRET, env=["PASSWORD=hunter2"]),
            runtime.run("encoder", BURSTABLE, env=[f"{CLAIM_VARIABLE}X={token}"]),
            runtime.run("web", BURSTABLE, cpu=0.5, limit=1, annotations={"numapin.dev/zones": "1:strict"}),
        ]
        saved = run("snapshot", "--host-root", root).stdout
    assert token not in saved
    assert "hunter2" not in saved
    replayed = run_json("simulate", "--from", "-", stdin=saved)["containers"]
    assert {row["pod"]: row["cpus"] for row in replayed} == {
        container.pod["name"]: format_cpulist(container.cpus) for container in running
    }


def test_release_stops_for_a_claim_and_otherwise_puts_everything_back(root, runtime):
    token = prepare_claim(root)
    with Agent(root) as agent:
        agent.wait_ready()
        database, web = runtime.run("db", cpu=2), runtime.run("web", BURSTABLE)
        encoder = runtime.run("encoder", BURSTABLE, env=[f"{CLAIM_VARIABLE}X={token}"])

        refused = run("release", "--host-root", root)
        assert refused.exit_code == 1
        assert "node1: the claim fast is held by default/encoder" in refused.stderr
        assert run("release", "--host-root", root, "--force", "--dry-run").exit_code == 0
        assert (database.cpus, database.quota) == (parse_cpulist("1,9"), -1)

        assert lines("release", "--host-root", root, "--force") == ["node1 released: 3 containers unpinned"]
        assert database.cpus == web.cpus == encoder.cpus == EVERY_CPU
        assert database.quota == 200_000
        assert runtime.run("later", cpu=2).cpus == 0
        assert agent.metric("mode", mode="released") == 1


def test_release_waits_until_the_runtime_has_taken_the_updates(root):
    with FakeRuntime(root, OLD_NRI) as runtime, Agent(root) as agent:
        agent.wait_ready()
        database = runtime.run("db", cpu=2)
        with command("release", "--host-root", root) as release:
            eventually(lambda: agent.metric("mode", mode="released"))
            assert "Waiting for the runtime: 1 container" in lines("status", "--host-root", root)
            with pytest.raises(subprocess.TimeoutExpired):
                release.wait(0.5)
            runtime.run("prompts-a-reply", BURSTABLE)
            assert release.wait(30) == 0
        assert database.cpus == EVERY_CPU


def test_a_node_where_nothing_was_pinned_is_released_without_its_runtime(root):
    with Agent(root) as agent:
        agent.get("/healthz")
        eventually((root / "var/lib/numapin/control.sock").exists)
        assert lines("release", "--host-root", root) == ["node1 released: 0 containers unpinned"]


def command(*arguments):
    return subprocess.Popen([sys.executable, "-m", "numapin", *map(str, arguments)], stdout=subprocess.PIPE, text=True)


def test_watch_prints_each_change(root, runtime, agent):
    with command("status", "--watch", "-o", "json", "--host-root", root) as watch:
        try:
            assert json.loads(watch.stdout.readline())["summary"]["pools"]["exclusive"] == ""
            runtime.run("db", cpu=2)
            eventually(lambda: json.loads(watch.stdout.readline())["summary"]["pools"]["exclusive"] == "1,9")
        finally:
            watch.send_signal(signal.SIGTERM)


def test_the_control_port_is_on_loopback_alone(root):
    with Agent(root, arguments=["--control-port=0"]) as agent:
        [port] = eventually(lambda: [record["port"] for record in agent.records() if "loopback" in record["message"]])
        socket.create_connection(("127.0.0.1", port)).close()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.2", port))
