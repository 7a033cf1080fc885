"""Kills the real agent at random moments while pods and claims come and go, and checks what it had answered."""

import itertools
import random
import threading
from dataclasses import dataclass

import grpc

from numapin.topology.cpuset import parse_cpulist, union
from numapin.topology.example import synthetic
from tests.support.agent import Agent, host_root
from tests.support.kubelet import FakeKubelet, store_claim
from tests.support.runtime import BURSTABLE, FakeContainer, FakeRuntime

MACHINE = synthetic(sockets=2, nodes_per_socket=1, cores_per_node=24, threads=2)
RESERVED = "0,48"
POOL = MACHINE.online & ~parse_cpulist(RESERVED)
MOST_HOLDERS = 10  # of at most 4 CPUs each, so that nothing is ever refused


@dataclass(eq=False)
class Holder:
    """A pod with exclusive CPUs, or a claim with the pod that uses it."""

    count: int
    claim: dict | None = None
    env: list | None = None  # from the claim's prepare
    container: FakeContainer | None = None
    running: bool = False
    cpus: int = 0  # once the agent has said which


class Churn:
    def __init__(self, runtime, rng, client, node_name):
        self.runtime, self.rng, self.client, self.node_name = runtime, rng, client, node_name
        self.kubelet = FakeKubelet(runtime.paths.root)
        self.holders, self.shared, self.to_unprepare = [], [], []
        self.steps = 0
        self._names = (f"{node_name}-{number}" for number in itertools.count())

    def step(self):
        self.steps += 1
        try:
            self.rng.choice([self._add_holder, self._add_holder, self._change_holder, self._replace_shared])()
            self.retry_kubelet_calls()
        except grpc.RpcError:
            pass  # the agent is dead, and the kubelet will ask again
        self._note_answers()

    def retry_kubelet_calls(self):
        while self.to_unprepare:
            self.kubelet.unprepare(self.to_unprepare[0])
            del self.to_unprepare[0]
        for holder in self.holders:
            if holder.claim and not holder.env:
                holder.env = self.kubelet.prepare(holder.claim)

    def forget_stopped_containers(self):
        """Only the store knows their CPUs."""
        for holder in self.holders:
            if not holder.claim and not (holder.running and holder.container.cpus):
                holder.cpus = 0

    def check(self):
        """When the agent has synchronized."""
        self._note_answers()
        for holder in self.holders:
            assert not holder.running or holder.container.cpus.bit_count() == holder.count
            assert not holder.env or self.kubelet.prepare(holder.claim) == holder.env, "a claim was granted anew"
        exclusive = union(holder.cpus for holder in self.holders)
        assert not exclusive & ~POOL
        assert all(each.cpus and not each.cpus & (exclusive | ~POOL) for each in self.shared)

    def _note_answers(self):
        for holder in self.holders:
            if holder.running and holder.container.cpus:
                assert holder.cpus in (0, holder.container.cpus), "exclusive CPUs have moved"
                holder.cpus = holder.container.cpus
        held = [holder.cpus for holder in self.holders]
        assert sum(held) == union(held), "a CPU has two owners"

    def _add_holder(self):
        if len(self.holders) >= MOST_HOLDERS:
            self.remove(self.rng.choice(self.holders))
            return
        self.holders.append(holder := Holder(self.rng.randint(1, 4)))
        if self.client and self.rng.random() < 0.3:
            devices = {f"numa-{self.rng.randrange(2)}": holder.count}
            holder.claim = store_claim(self.client, next(self._names), devices, node_name=self.node_name)
            holder.env = self.kubelet.prepare(holder.claim)
        self._start(holder)

    def _change_holder(self):
        holder = self.rng.choice(self.holders) if self.holders else None
        if holder and holder.running:
            self.runtime.stop_container(holder.container)
            holder.running = False
        elif holder and (holder.env or not holder.claim):
            self._start(holder)

    def _start(self, holder):
        if holder.container:
            self.runtime.remove_container(holder.container)
            holder.container = self.runtime.run_container(holder.container.pod, cpu=holder.count, env=holder.env or ())
        else:
            holder.container = self.runtime.run(next(self._names), cpu=holder.count, env=holder.env or ())
        holder.running = True

    def remove(self, holder):
        self.holders.remove(holder)
        if holder.container:
            self.runtime.delete(holder.container)
        if holder.claim:
            self.to_unprepare.append(holder.claim)

    def _replace_shared(self):
        if len(self.shared) > 5:
            self.runtime.delete(self.shared.pop(0))
        self.shared.append(self.runtime.run(next(self._names), BURSTABLE, cpu=0.1, limit=self.rng.choice([0, 2])))


def survive_kills(kills, lose_store, cluster=None, node_name="node1"):
    """`lose_store` says for each kill in turn if the store is deleted. With a cluster, there are claims too."""
    rng = random.Random(kills)
    with host_root(MACHINE) as root, FakeRuntime(root) as runtime:
        churn = Churn(runtime, rng, cluster and cluster.client, node_name)
        with Agent(root, {"reservedCPUs": RESERVED}, cluster and cluster.kubeconfig, node_name) as agent:
            for is_lost in itertools.islice(itertools.cycle(lose_store), kills):
                _catch_up(churn)
                _churn_until_killed(churn, agent, rng)
                if is_lost:
                    for file in agent.paths.state_dir.glob("*.db*"):
                        file.unlink()
                    churn.forget_stopped_containers()
                agent.start()
            _catch_up(churn)
            _check_that_nothing_has_leaked(churn)
    print(f"{kills} kills in {churn.steps} steps")


def _catch_up(churn):
    churn.runtime.wait_for_plugin()
    if churn.client:
        churn.kubelet.register()
        churn.retry_kubelet_calls()
    churn.check()


def _churn_until_killed(churn, agent, rng):
    killer = threading.Timer(rng.uniform(0.02, 0.25), agent.kill)
    killer.start()
    try:
        while killer.is_alive():
            churn.step()
    finally:
        killer.join()
    for _ in range(rng.randrange(4)):
        churn.step()


def _check_that_nothing_has_leaked(churn):
    for holder in list(churn.holders):
        churn.remove(holder)
    churn.retry_kubelet_calls()
    assert churn.runtime.run("last", BURSTABLE).cpus == POOL
