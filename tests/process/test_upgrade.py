"""What release 0.1.0 stored opens whole. tests/data/README.md describes the files."""

import base64
import contextlib
import json
import shutil
import sqlite3

import pytest

from numapin.dra.cdi import recover_claims
from numapin.host.paths import HostPaths
from numapin.policy.records import to_record
from numapin.store.sqlite import SqliteStore
from numapin.topology.cpuset import format_cpulist, parse_cpulist
from numapin.topology.example import synthetic
from tests.support.agent import Agent, host_root
from tests.support.cli import run_json
from tests.support.runtime import BURSTABLE, FakeContainer, FakeRuntime
from tests.support.shared import CHECKOUT

DATA = CHECKOUT / "tests/data/release-0.1.0"
BOOT_ID = (DATA / "boot_id").read_text().strip()
CONFIG = {
    "reservedCPUs": "0,32",
    "reservedNamespaces": ["kube-system", "infra"],
    "sharedScope": "numa",
    "exclusiveMemory": "local",
    "weights": {"averageCPU": 7},
    "rebalance": {"mode": "off"},
    "dra": {"draCPUCompatibility": True},
}
CLAIMS = {"plain": "18-19,50-51", "one-thread": "20-21,52-53", "unused": "10,22,54"}
CONTAINERS = {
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
}


@pytest.fixture
def root():
    """The host as the release left it."""
    with host_root(synthetic(2, 1, 16, 2, hugepages_per_node={2 << 20: 1 << 30})) as directory:
        paths = HostPaths.under(directory)
        paths.state_dir.mkdir(parents=True)
        shutil.copy(DATA / "ledger.db", paths.state_dir)
        shutil.copytree(DATA / "cdi", paths.cdi_dir)
        shutil.copy(DATA / "boot_id", directory / "proc/sys/kernel/random")
        yield directory


@pytest.fixture
def runtime(root):
    runtime = FakeRuntime(root)
    for each in json.loads((DATA / "runtime.json").read_text()):
        container = FakeContainer(each["pod"], each["container"] | {"env": []})
        container.spec.env.extend(map(base64.b64decode, each["container"].get("env", ())))
        runtime.pods[container.pod["id"]], runtime.containers[container.id] = container.pod, container
    with runtime:
        yield runtime


@pytest.fixture(scope="module")
def written():
    """The records by name, read without numapin's code."""
    with contextlib.closing(sqlite3.connect(f"{(DATA / 'ledger.db').as_uri()}?immutable=1", uri=True)) as connection:
        return by_name(json.loads(record) for (record,) in connection.execute("SELECT record FROM grants"))


def by_name(records):
    return {record["name"]: record for record in records}


def assert_same(records, released):
    """Later releases may add keys."""
    assert records.keys() == released.keys()
    assert {name: {key: records[name].get(key) for key in record} for name, record in released.items()} == released


def load(root, boot_id=BOOT_ID):
    with contextlib.closing(SqliteStore(HostPaths.under(root).state_dir, boot_id)) as store:
        return store.load()


def test_the_ledger_opens_whole(root, written):
    stored = load(root)

    assert_same(by_name(map(to_record, stored.ledger)), written)
    assert {grant.pod: format_cpulist(grant.cpus) for grant in stored.ledger.containers.values()} == CONTAINERS
    assert stored.ledger.has_pinned
    assert stored.config.to_json() == CONFIG


def test_after_a_reboot_the_ledger_gives_its_claims(root):
    assert {grant.name: format_cpulist(grant.cpus) for grant in load(root, "another boot").ledger} == CLAIMS


def test_the_cdi_files_give_the_claims(written):
    assert_same(by_name(map(to_record, recover_claims(DATA / "cdi"))), {name: written[name] for name in CLAIMS})


def test_simulate_replays_the_snapshot_as_the_release_did():
    def rows(result):
        return {row["pod"]: row for row in result["containers"]}

    released = rows(json.loads((DATA / "simulated.json").read_text()))
    assert released.keys() == {*CONTAINERS, "web", "dns"}
    assert_same(rows(run_json("simulate", "--from", DATA / "snapshot.json")), released)


def pinnings(runtime):
    return {each.pod["name"]: (each.cpus, each.mems, each.quota) for each in runtime.running()}


def devices(cdi_dir):
    return {file.name: json.loads(file.read_text())["devices"] for file in cdi_dir.glob("*.json")}


def test_the_agent_starts_on_the_ledger_and_keeps_every_cpu_and_record(root, runtime, written):
    before = pinnings(runtime)
    with Agent(root, CONFIG) as agent:
        runtime.wait_for_plugin()
        assert pinnings(runtime) == before
        assert agent.stop() == 0
    ours = [record for record in agent.records() if record["logger"].startswith("numapin")]  # gRPC may log at a stop
    assert [record for record in ours if record["level"] == "error"] == []
    assert_same(by_name(map(to_record, load(root).ledger)), written)
    assert devices(agent.paths.cdi_dir) == devices(DATA / "cdi")


def test_without_the_ledger_the_cdi_files_keep_the_claims(root, runtime):
    (HostPaths.under(root).state_dir / "ledger.db").unlink()
    before = pinnings(runtime)
    with Agent(root, CONFIG):
        runtime.wait_for_plugin()
        for name in ("on-claim", "on-one-thread"):
            assert pinnings(runtime)[name] == before[name]
        assert not runtime.run("new", BURSTABLE, cpu=0.1).cpus & parse_cpulist(",".join(CLAIMS.values()))


def test_a_resized_container_gives_back_the_cpus_that_it_got_last(root, runtime):
    [resized] = (each for each in runtime.running() if each.pod["name"] == "resized")
    with Agent(root, CONFIG):
        runtime.wait_for_plugin()
        runtime.resize(resized, 2)
        assert format_cpulist(resized.cpus) == "2,34"


def test_the_stored_configuration_stands_in_for_a_refused_one(root, runtime):
    before = pinnings(runtime)
    with Agent(root, {"reservedCPUs": "none"}):
        runtime.wait_for_plugin()
        assert pinnings(runtime) == before
        assert format_cpulist(runtime.run("new", BURSTABLE, cpu=0.1, namespace="infra").cpus) == "0,32"
