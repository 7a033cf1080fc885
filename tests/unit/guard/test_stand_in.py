"""When the guard that the runtime starts holds a container back, and when it gives up."""

import os

import pytest
from google.protobuf.json_format import ParseDict

from numapin.errors import Refusal
from numapin.guard.plugin import STAND_DOWN_SECONDS, StandIn
from numapin.guard.table import HOME, LAUNCHER, TABLE, Row, boot_id, encode, table_path
from numapin.host.paths import HostPaths
from numapin.nri.wire import nri_pb2 as wire
from tests.support import cgroup_values
from tests.support.sysfs import write_file

FALLBACK = Row("1-3", "0", 0, {})


class Host:
    def __init__(self, root):
        self.paths, self.now = HostPaths.under(root), 0
        self.launcher = self.paths.nri_plugin_dir / LAUNCHER
        write_file(self.launcher, "")
        write_file(self.launcher.parent / HOME / TABLE, encode("an earlier boot", FALLBACK, (), []).decode())
        write_file(self.paths.sys / "devices/system/cpu/online", "0-3")
        self._guard = StandIn(self.paths, self.launcher, lambda: self.now)

    def agent_shows_life(self):
        write_file(table_path(self.paths), encode(boot_id(self.paths), FALLBACK, (), []).decode())
        os.utime(table_path(self.paths), (self.now + 1, self.now + 1))

    def create(self, namespaces=(), **details):
        """What becomes of a Guaranteed container: "refused", or the CPUs that it starts on."""
        pod = cgroup_values.sandbox("db", cgroup_values.GUARANTEED, 2, **details)
        pod["linux"]["namespaces"] = [{"type": each} for each in namespaces]
        container = ParseDict(cgroup_values.container(pod, cpu=2), wire.Container())
        try:
            reply = self._guard.create(ParseDict(pod, wire.PodSandbox()), container)
        except Refusal:
            return "refused"
        return wire.CreateContainerResponse.FromString(reply).adjust.linux.resources.cpu.cpus


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path)


def test_it_removes_itself_when_no_agent_appears(host):
    assert host.create() == "refused"
    host.now += STAND_DOWN_SECONDS
    assert host.create() == "refused"
    host.now += 1
    assert host.create() == ""
    assert not host.launcher.exists()


def test_the_time_for_which_only_static_pods_start_does_not_count(host):
    for _ in range(3):
        assert host.create(annotations={"kubernetes.io/config.source": "file"}) == "1-3"
        host.now += 2 * STAND_DOWN_SECONDS
    assert host.create(annotations={"kubernetes.io/config.source": "api"}) == "refused"


def test_each_absence_of_the_agent_has_the_whole_time(host):
    for _ in range(3):
        assert host.create() == "refused"
        host.now += 2 * STAND_DOWN_SECONDS
        host.agent_shows_life()


def test_only_a_daemonset_on_the_hosts_network_is_taken_for_the_network_plugin(host):
    of_daemonset = {"pod-template-generation": "1"}
    assert host.create(["ipc"], labels=of_daemonset) == "1-3"
    assert host.create(["ipc", "network"], labels=of_daemonset) == "refused"
    assert host.create(["ipc"]) == "refused"
