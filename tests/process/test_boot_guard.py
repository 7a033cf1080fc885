"""The guard that the runtime starts. It runs in a chroot of the host root, which has no shell, libc or Python."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest

from numapin.guard.table import HOME, LAUNCHER, TABLE, decode, table_path
from numapin.topology.cpuset import parse_cpulist
from tests.support.agent import Agent, boot, eventually, host_root
from tests.support.runtime import BURSTABLE, FakeRuntime, Refused

SHARED = parse_cpulist("1-7,9-15")
BOUND = {"numapin.dev/memory": "local"}
STATIC = {"kubernetes.io/config.source": "file"}


@contextmanager
def started_by(runtime):
    """As a runtime starts a plugin: by its path on the host, with a connected socket and nothing else."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(runtime.paths.nri_socket))
        as_root = ["--map-root-user"] if os.geteuid() else []
        command = ["unshare", *as_root, f"--root={runtime.paths.root}", f"/opt/nri/plugins/{LAUNCHER}"]
        environment = {"NRI_PLUGIN_SOCKET": str(connection.fileno())}
        guard = subprocess.Popen(command, env=environment, pass_fds=[connection.fileno()])
    try:
        runtime.wait_for_plugin()
        yield guard
    finally:
        guard.kill()
        guard.wait()


def await_install(agent):
    plugins = agent.paths.nri_plugin_dir
    eventually(lambda: (plugins / LAUNCHER).exists())
    eventually(lambda: (plugins / HOME / TABLE).read_bytes() == table_path(agent.paths).read_bytes())


def reboot(agent):
    table_path(agent.paths).unlink()
    boot(agent.paths.root)


def test_after_a_reboot_no_container_starts_unpinned_and_nothing_that_the_agent_needs_waits():
    pools = [{"name": "web", "namespaces": ["web"], "match": {}, "per": "pod"}]
    with host_root() as root:
        agent = Agent(root, {"reservedCPUs": "0,8", "pools": pools}, arguments=["--install-guard"])
        with FakeRuntime(root) as runtime, agent:
            runtime.wait_for_plugin()
            db, member = runtime.run("db", cpu=2, uid="db"), runtime.run("a", BURSTABLE, 1, "web", uid="member")
            etcd = runtime.run("etcd", cpu=2, uid="etcd", annotations=STATIC | BOUND, memory=1 << 30)
            bound = runtime.run("bound", cpu=2, uid="bound", annotations=BOUND, memory=1 << 30)
            await_install(agent)
        reboot(agent)
        fallback = SHARED & ~db.cpus & ~member.cpus & ~etcd.cpus & ~bound.cpus

        with FakeRuntime(root) as runtime:
            with started_by(runtime):
                for waiting in ({"cpu": 2, "uid": "bound"}, {"cpu": 4}, {"qos": BURSTABLE, "cpu": 1, "uid": "member"}):
                    with pytest.raises(Refused, match="is not answering"):
                        runtime.run("waits", **waiting)
                returned = runtime.run("db", cpu=2, uid="db")
                assert (returned.cpus, returned.quota) == (db.cpus, -1)
                assert runtime.run("web", BURSTABLE, 0.1).cpus == fallback
                assert runtime.run("dns", cpu=1, namespace="kube-system").cpus == fallback
                network = runtime.run_pod("cni", cpu=1, labels={"pod-template-generation": "1"})
                assert runtime.run_container(network, cpu=1).cpus == fallback
                again = runtime.run("etcd", cpu=2, uid="etcd", annotations=STATIC)
                assert (again.cpus, again.env["NUMAPIN_CPUS"]) == (etcd.cpus, etcd.env["NUMAPIN_CPUS"])

                (root / "sys/devices/system/cpu/online").write_text("0-3\n")
                assert runtime.run("on-a-smaller-machine", BURSTABLE, 0.1).cpus == fallback & 0b1111
                (root / "sys/devices/system/cpu/online").write_text("0-15\n")

            with agent:
                eventually(lambda: "synchronized" in agent.log)
                assert (again.cpus, returned.cpus) == (etcd.cpus, db.cpus)


def test_a_release_removes_the_guard_and_a_running_one_then_ends():
    with host_root() as root:
        with FakeRuntime(root) as runtime, Agent(root, arguments=["--install-guard"]) as agent:
            runtime.wait_for_plugin()
            await_install(agent)
        with FakeRuntime(root) as runtime, started_by(runtime) as guard:
            with FakeRuntime(root) as other, agent:
                other.wait_for_plugin()
                subprocess.run([sys.executable, "-m", "numapin", "release", f"--host-root={root}"], check=True)
                assert not (root / "opt/nri").exists()
            assert guard.wait(30) == 0


def test_an_agent_without_the_flag_removes_the_guard_and_only_that():
    with host_root() as root, FakeRuntime(root) as runtime:
        with Agent(root, arguments=["--install-guard", "--no-refuse"]) as agent:
            runtime.wait_for_plugin()
            await_install(agent)
            assert decode(table_path(agent.paths).read_bytes()).never_refuse == ("*",)
        (another := agent.paths.nri_plugin_dir / "10-another").touch()
        with Agent(root):
            eventually(lambda: list(another.parent.iterdir()) == [another])


def doctor(root):
    command = [sys.executable, "-m", "numapin", "doctor", f"--host-root={root}"]
    return " ".join(subprocess.run(command, capture_output=True, text=True).stdout.split())


def test_a_host_that_cannot_have_the_guard_is_still_pinned_and_doctor_says_why():
    with host_root() as root, FakeRuntime(root) as runtime:
        (root / "opt").touch()
        with Agent(root, arguments=["--install-guard"]):
            runtime.wait_for_plugin()
            assert runtime.run("db", cpu=2).cpus.bit_count() == 2
            eventually(lambda: "cannot be installed in /opt/nri/plugins: Not a directory" in doctor(root))


def test_doctor_says_when_the_runtime_has_passed_the_guard_over():
    with host_root() as root:
        with FakeRuntime(root) as runtime, Agent(root, arguments=["--install-guard"]) as agent:
            runtime.wait_for_plugin()
            await_install(agent)
            assert "not running the guard" not in doctor(root)
        with FakeRuntime(root), agent:
            eventually(lambda: "the runtime is not running the guard in /opt/nri/plugins" in doctor(root))
