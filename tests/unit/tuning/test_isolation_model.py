"""Random episodes with partitions, in which host writes fail and the agent is killed between any two of them."""

import errno
import os
import random
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest

from numapin.errors import Refusal, StoreError
from numapin.manager.isolation import RETRY_SECONDS
from numapin.topology.cpuset import format_cpulist, parse_cpulist
from tests.support.cpuset_kernel import EXCLUSIVE, KernelRuntime
from tests.support.isolated_node import IsolatedNode, Killed
from tests.support.oci_runtimes import CONTAINERD, CRIO, OLD_CRUN, SystemdRuntime
from tests.support.runtime import BURSTABLE, GUARANTEED, Refused

STEPS = int(os.environ.get("NUMAPIN_PARTITION_STEPS", 100))
SEEDS = int(os.environ.get("NUMAPIN_PARTITION_SEEDS", 3))
GUARANTEED_PODS = "/kubepods/pod"
INJECTED = ("Input/output error", "the disk is full")
FOREIGN = {"kubepods": parse_cpulist("8")}
ANNOTATIONS = [{}, {}, {"numapin.dev/pool": "exclusive"}, {"numapin.dev/one-thread-per-core": "true"}]
RUNTIMES = [KernelRuntime, *(partial(SystemdRuntime, name=name, oci=OLD_CRUN) for name in (CRIO, CONTAINERD))]


class Model(IsolatedNode):
    def __init__(self, root, monkeypatch, seed):
        self.random, self.counts, self.faulty, self.broken = random.Random(seed), Counter(), False, []
        super().__init__(root, monkeypatch, runtime=RUNTIMES[seed % len(RUNTIMES)])
        self.kernel.set("/kubepods", EXCLUSIVE, "8")

    def happens(self, fault, chance):
        happens = self.faulty and self.random.random() < chance
        self.counts[fault] += happens
        return happens

    def maybe_die(self):
        if self.happens("kill", 0.04):
            raise Killed

    def write_file(self, file, line):
        self.maybe_die()
        if self.happens("failed write", 0.1):
            raise OSError(errno.EIO, "Input/output error")
        if file.endswith(EXCLUSIVE):
            key = str(Path(file).parent.relative_to(self.kernel.root))
            original, stored = format_cpulist(FOREIGN.get(key, 0)), self.originals["exclusiveCPUs"].get(f"/{key}")
            if line != original and not (stored and stored.value == original):
                self.broken.append(f"{key} is written before its original is stored")
        self.kernel.write_file(file, line)
        self.counts[Path(file).name] += 1
        self.maybe_die()

    def save_originals(self, originals):
        self.maybe_die()
        if self.happens("failed save", 0.2):
            self.originals.setdefault("exclusiveCPUs", {})
            raise StoreError("the disk is full")
        self.originals = originals
        self.maybe_die()

    def pick(self, under=""):
        among = [each for each in self.runtime.running() if each.pod["linux"]["cgroup_parent"].startswith(under)]
        return self.random.choice(among) if among else None

    def start(self, pod, name="app", **details):
        container = self.runtime.create_container(pod, name, **details)
        container.again = name, details
        self.runtime.begin_start(container)
        if self.runtime.plugin and not self.faulty and self.was_calm:
            self.check_apart()
        self.runtime.finish_start(container)

    def shared_comes(self):
        if len(self.runtime.running()) < 9:
            self.start(self.runtime.run_pod("web", BURSTABLE, 0.1), cpu=0.1, limit=self.random.choice([0, 0, 2]))

    def exclusive_comes(self):
        cpu, annotations = self.random.choice([1, 2, 2, 4, 1.5]), self.random.choice(ANNOTATIONS)
        pod = self.runtime.run_pod("db", GUARANTEED, annotations=annotations | {"numapin.dev/movable": "true"})
        if self.random.random() < 0.3:
            self.start(pod, "sidecar", cpu=0.5)
        self.start(pod, cpu=cpu)

    def claim_is_used(self):
        env = self.claim(self.random.choice("ab"), 2)
        self.start(self.runtime.run_pod("user", BURSTABLE, 0.1), cpu=0.1, env=env)

    def claim_goes(self):
        self.manager.claim_released(self.random.choice("ab"))

    def pod_goes(self):
        if picked := self.pick():
            for container in [each for each in self.runtime.running() if each.pod is picked.pod]:
                self.runtime.stop_container(container)
            self.runtime.stop_pod(picked.pod)
            self.runtime.remove_pod(picked.pod)
            if self.random.random() < 0.7:
                self.kernel.remove(picked.pod["linux"]["cgroup_parent"])

    def container_restarts(self):
        if container := self.pick():
            self.runtime.stop_container(container)
            self.start(container.pod, container.again[0], **container.again[1])

    def resize(self):
        if container := self.pick(GUARANTEED_PODS):
            self.runtime.resize(container, cpu := self.random.choice([0.5, 1, 2, 4]))
            container.again[1]["cpu"] = cpu

    def move(self):
        if container := self.pick(GUARANTEED_PODS):
            self.manager.move([container.id], self.random.randrange(2))

    def switch(self):
        self.manager.reconfigure(self.read_config(self.random.choice(["auto", "auto", "auto", "off"])))

    def check_apart(self):
        """No container can run on another's exclusive CPUs."""
        for container in self.runtime.running():
            if entry := self.manager.container(container.id):
                for other in self.manager.containers():
                    if other is not entry and not other.own_cpus & entry.own_cpus:
                        assert not self.runtime.runs_on(container) & other.own_cpus

    def check_settled(self):
        self.check_apart()
        taken = 0
        for container in self.runtime.running():
            entry, partition = self.manager.container(container.id), self.isolation.partition(container.id)
            unused = self.manager.ledger.exclusive & ~entry.own_cpus
            assert self.runtime.runs_on(container) & ~unused == entry.desired.cpus
            if partition and partition.state == "valid":
                taken |= partition.cpus
                self.counts["valid"] += 1
            else:
                assert partition is None or partition.state == "impossible" or partition.cause.endswith(INJECTED)
        assert self.kernel.runs_on() == self.machine.online & ~taken
        assert self.kernel.listed()["kubepods"] == FOREIGN["kubepods"] | taken

    def calm_down(self):
        self.faulty = False
        if not self.runtime.plugin:
            self.restart()
        for seconds in (0, *RETRY_SECONDS):
            self.settle(seconds)

    def run(self, steps):
        weights = {self.shared_comes: 5, self.exclusive_comes: 6, self.pod_goes: 9, self.container_restarts: 2}
        weights |= {self.resize: 3, self.move: 2, self.claim_is_used: 2, self.claim_goes: 1, self.switch: 1}
        weights |= {self.restart: 1, self.send: 2, self.land: 1, self.isolation_checks: 2}
        self.was_calm = True
        for _ in range(steps):
            self.faulty = self.random.random() < 0.5
            try:
                with suppress(Refusal, Refused):
                    self.random.choices(list(weights), list(weights.values()))[0]()
            except Killed:
                self.runtime.plugin = None
            self.was_calm = not self.runtime.plugin or self.random.random() < 0.4
            if self.was_calm:
                self.calm_down()
                self.check_settled()
            assert not self.broken

    def isolation_checks(self):
        self.now += 3
        self.manager.check_isolation()


@pytest.mark.parametrize("seed", range(SEEDS))
def test_nobody_runs_on_another_s_cpus_and_all_is_put_back(tmp_path, monkeypatch, caplog, seed):
    model = Model(tmp_path, monkeypatch, seed)
    model.run(STEPS)

    model.calm_down()
    model.faulty = True
    with suppress(Killed):
        model.manager.release()
    model.faulty = False
    model.restart()
    model.manager.release()
    model.settle()
    assert (model.isolation.restore(), model.kernel.listed(), model.originals["exclusiveCPUs"]) == ([], FOREIGN, {})
    assert {model.runtime.runs_on(each) for each in model.runtime.running()} <= {model.machine.online}
    assert "Traceback" not in caplog.text
    print(dict(model.counts))
    assert len(+model.counts) == 7, "every kind of write and fault has happened"
