"""What each release stored opens whole. tests/data/README.md describes the files."""

import base64
import contextlib
import json
import shutil
import sqlite3
from typing import NamedTuple

import pytest

from numapin.dra.cdi import recover_claims
from numapin.host.paths import HostPaths
from numapin.model.records import to_record
from numapin.store.sqlite import SqliteStore
from numapin.topology.cpuset import format_cpulist, parse_cpulist
from numapin.topology.example import synthetic
from tests.support.agent import Agent, eventually, host_root
from tests.support.builders import CONFINED
from tests.support.cgroups import CgroupTree
from tests.support.cli import run, run_json
from tests.support.runtime import BURSTABLE, FakeContainer, FakeRuntime
from tests.support.shared import CHECKOUT
from tests.support.sysfs import write_file


class Release(NamedTuple):
    name: str
    config: dict
    claims: dict
    containers: dict
    """The CPUs granted to each pod's container. It has none on a claim or in a pool."""
    instances: list
    before_resize: str

    @property
    def data(self):
        return CHECKOUT / f"tests/data/release-{self.name}"

    @property
    def exclusive(self):
        return parse_cpulist(
            ",".join(filter(None, [*self.claims.values(), *self.containers.values(), *self.instances]))
        )

    def read(self, name):
        return json.loads((self.data / name).read_text())

    def records(self):
        """Reads the ledger without numapin's code."""
        uri = f"{(self.data / 'ledger.db').as_uri()}?immutable=1"
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as connection:
            return by_name(json.loads(record) for (record,) in connection.execute("SELECT record FROM grants"))


FIRST = Release(
    "0.1.0",
    config={
        "reservedCPUs": "0,32",
        "reservedNamespaces": ["kube-system", "infra"],
        "weights": {"averageCPU": 7},
        "rebalance": {"mode": "off"},
        "dra": {"draCPUCompatibility": True},
    },
    claims={"plain": "18-19,50-51", "one-thread": "20-21,52-53", "unused": "10,22,54"},
    containers={
        "exclusive": "3-4,35-36",
        "half-core": "5,33,37",
        "hugepages": "7,39",
        "kept-quota": "9,41",
        "mixed": "1",
        "moved": "16-17,48-49",
        "on-claim": "",
        "on-one-thread": "",
        "resized": "2,6,34,38",
        "wide-memory": "8,40",
    },
    instances=[],
    before_resize="2,34",
)
SECOND = Release(
    "0.2.0",
    config={
        "reservedCPUs": "0,32",
        "reservedNamespaces": ["infra"],
        "isolation": {"partitions": "auto", "interrupts": "away", "namespaces": ["default"]},
        "weights": {"averageCPU": 7},
        "pools": [
            {"name": "team", "namespaces": ["default"], "per": "namespace"},
            {"name": "warm", "namespaces": ["default"], "per": "container", "minCPUs": 2, "keep": 2},
        ],
        "rebalance": {"mode": "off"},
    },
    claims={"plain": "16-17,48-49", "one-thread": "18-19,50-51", "unused": "12,20,52"},
    containers={
        "exclusive": "3-4,35-36",
        "hugepages": "7,39",
        "late": "13,45",
        "late-restarting": "14,46",
        "mixed": "5",
        "on-claim": "",
        "on-one-thread": "",
        "resized": "6,8,38,40",
        "team-a": "",
        "team-b": "",
        "tuned": "10,42",
        "warm": "",
        "wide-memory": "9,41",
    },
    instances=["1,33", "11,37,43", "2,34"],
    before_resize="6,38",
)
only_the_second = pytest.mark.parametrize("release", [SECOND], ids=[SECOND.name])


@pytest.fixture(params=[FIRST, SECOND], ids=lambda release: release.name)
def release(request):
    return request.param


@pytest.fixture
def root(release):
    """The host as the release left it."""
    with host_root(synthetic(2, 1, 16, 2, hugepages_per_node={2 << 20: 1 << 30})) as directory:
        paths = HostPaths.under(directory)
        paths.state_dir.mkdir(parents=True)
        for file in (release.data / "ledger.db", *release.data.glob("late-starts.json")):
            shutil.copy(file, paths.state_dir)
        shutil.copytree(release.data / "cdi", paths.cdi_dir)
        shutil.copy(release.data / "boot_id", directory / "proc/sys/kernel/random")
        yield directory


@pytest.fixture
def runtime(release, root):
    runtime = FakeRuntime(root)
    for each in release.read("runtime.json"):
        container = FakeContainer(each["pod"], each["container"] | {"env": []})
        container.spec.env.extend(map(base64.b64decode, each["container"].get("env", ())))
        runtime.pods[container.pod["id"]], runtime.containers[container.id] = container.pod, container
    with runtime:
        yield runtime


def by_name(records):
    return {(record["name"], record.get("container")): record for record in records}


def assert_same(records, released):
    """Later releases may add keys."""
    assert records.keys() == released.keys()
    assert {name: {key: records[name].get(key) for key in record} for name, record in released.items()} == released


def load(root, boot_id=None):
    boot_id = boot_id or (root / "proc/sys/kernel/random/boot_id").read_text().strip()
    with contextlib.closing(SqliteStore(HostPaths.under(root).state_dir, boot_id)) as store:
        return store.load()


def test_the_ledger_opens_whole(release, root):
    stored = load(root)

    assert_same(by_name(map(to_record, stored.ledger)), release.records())
    assert {grant.pod: format_cpulist(grant.cpus) for grant in stored.ledger.containers.values()} == release.containers
    assert sorted(format_cpulist(grant.cpus) for grant in stored.ledger.instances.values()) == release.instances
    assert stored.ledger.has_pinned
    assert stored.config.to_json() == release.config | CONFINED


def test_after_a_reboot_the_ledger_gives_its_claims(release, root):
    assert {grant.name: format_cpulist(grant.cpus) for grant in load(root, "another boot").ledger} == release.claims


def test_the_cdi_files_give_the_claims(release):
    claims = {(name, None): release.records()[name, None] for name in release.claims}
    assert_same(by_name(map(to_record, recover_claims(release.data / "cdi"))), claims)


def test_simulate_replays_the_snapshot_as_the_release_did(release):
    def rows(result):
        return {row["pod"]: row for row in result["containers"]}

    released = rows(release.read("simulated.json"))
    assert released.keys() == {*release.containers, "web", "dns"}
    assert_same(rows(run_json("simulate", "--from", release.data / "snapshot.json")), released)


def pinnings(runtime):
    """A quota of 0 limits as little as one of -1."""
    return {each.pod["name"]: (each.cpus, each.mems, max(each.quota, 0)) for each in runtime.running()}


def assert_only_gained(release, runtime, before):
    """Each container has the same exclusive CPUs and quota, and at least its shared CPUs and memory nodes."""
    after = pinnings(runtime)
    kept = {
        name: (cpus & (before[name][0] | release.exclusive), mems & before[name][1], quota)
        for name, (cpus, mems, quota) in after.items()
        if name in before
    }
    assert kept == before


def devices(cdi_dir):
    return {file.name: json.loads(file.read_text())["devices"] for file in cdi_dir.glob("*.json")}


def test_with_the_earlier_defaults_an_upgrade_keeps_every_cpuset_and_record(release, root, runtime):
    before = pinnings(runtime)
    with Agent(root, release.config | CONFINED) as agent:
        runtime.wait_for_plugin()
        assert pinnings(runtime) == before
        assert agent.stop() == 0
    ours = [record for record in agent.records() if record["logger"].startswith("numapin")]  # gRPC may log at a stop
    assert [record for record in ours if record["level"] == "error"] == []
    assert_same(by_name(map(to_record, load(root).ledger)), release.records())
    assert devices(agent.paths.cdi_dir) == devices(release.data / "cdi")


def test_an_upgrade_moves_no_exclusive_cpu_and_narrows_no_memory(release, root, runtime):
    before = pinnings(runtime)
    with Agent(root, release.config) as agent:
        runtime.wait_for_plugin()
        assert_only_gained(release, runtime, before)
        runtime.run("new", BURSTABLE, cpu=0.1)
        assert_only_gained(release, runtime, before)
        assert agent.stop() == 0
    assert load(root).ledger.exclusive == release.exclusive


def test_without_the_ledger_the_cdi_files_keep_the_claims(release, root, runtime):
    (HostPaths.under(root).state_dir / "ledger.db").unlink()
    before = {name: pinnings(runtime)[name] for name in ("on-claim", "on-one-thread")}
    with Agent(root, release.config):
        runtime.wait_for_plugin()
        assert_only_gained(release, runtime, before)
        assert not runtime.run("new", BURSTABLE, cpu=0.1).cpus & parse_cpulist(",".join(release.claims.values()))


def test_a_resized_container_gives_back_the_cpus_that_it_got_last(release, root, runtime):
    [resized] = (each for each in runtime.running() if each.pod["name"] == "resized")
    with Agent(root, release.config):
        runtime.wait_for_plugin()
        runtime.resize(resized, 2)
        assert format_cpulist(resized.cpus) == release.before_resize


def test_the_stored_configuration_stands_in_for_a_refused_one(release, root, runtime):
    before = pinnings(runtime)
    with Agent(root, {"reservedCPUs": "none"}):
        runtime.wait_for_plugin()
        assert_only_gained(release, runtime, before)
        assert format_cpulist(runtime.run("new", BURSTABLE, cpu=0.1, namespace="infra").cpus) == "0,32"


@only_the_second
def test_a_release_after_an_upgrade_restores_the_host_settings(release, root, runtime):
    files = release.read("host.json")
    CgroupTree(root)
    for name, values in files.items():
        write_file(root / name, values["left"])
    for cpu in (10, 42):
        write_file(
            root / f"sys/devices/system/cpu/cpu{cpu}/cpufreq/scaling_available_governors", "performance powersave"
        )
    for number in (30, 31):
        (root / f"proc/irq/{number}/eth{number}").mkdir()
    with Agent(root, release.config):
        runtime.wait_for_plugin()
        released = run("release", "--force", f"--host-root={root}")
        assert released.exit_code == 0, released.output
    assert {name: (root / name).read_text().strip() for name in files} == {
        name: values["original"] for name, values in files.items()
    }


@only_the_second
def test_containers_that_started_late_are_still_known(release, root, runtime):
    def reported():
        return {record["pod"] for record in agent.records() if record.get("reason") == "NotRestarted"}

    with Agent(root, release.config) as agent:
        runtime.wait_for_plugin()
        eventually(lambda: len(reported()) > 1)
        assert reported() == {"default/late", "default/late-restarting"}
