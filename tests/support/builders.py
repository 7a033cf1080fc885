"""The real manager on a made-up node, whose runtime applies every update at once."""

import itertools
import json
from dataclasses import dataclass

from numapin.config.file import read_config
from numapin.config.plan import make_plan
from numapin.control.describing import reasoning_of
from numapin.errors import StoreError
from numapin.host.kubelet import KubeletSettings
from numapin.manager import ResourceManager
from numapin.model.ledger import Ledger
from numapin.model.records import from_record, to_record
from numapin.model.workloads import (
    Claim,
    ClaimPart,
    Constraints,
    Container,
    Pinning,
    Pod,
    PodContainer,
    Qos,
    Resources,
    Sandbox,
)
from numapin.topology.cpuset import format_cpulist
from numapin.topology.example import two_socket

GIB = 1 << 30
CONFINED = {"sharedScope": "numa", "exclusiveMemory": "local"}
_numbers = itertools.count(1)


class MemoryStore:
    def __init__(self):
        self.ledger = Ledger()
        self.config = None
        self.failing = False

    def save(self, ledger):
        self._check()
        self.ledger = ledger

    def save_config(self, config):
        self._check()
        self.config = config

    def load(self):
        return Ledger(has_pinned=self.ledger.has_pinned).changed(
            add=[from_record(json.loads(json.dumps(to_record(grant)))) for grant in self.ledger]
        )

    def _check(self):
        if self.failing:
            raise StoreError("the disk is full")


class Snapshots(list):
    publish = list.append


def demand(cpu=0, limit=None, memory=GIB, hugepages=None):
    """In CPUs. The limit is the request unless it is given."""
    return Resources(round(cpu * 1000), round((cpu if limit is None else limit) * 1000), memory, hugepages or {})


def sandbox(name, qos=Qos.GUARANTEED, cpu=0, namespace="default", annotations=None, labels=None):
    """An annotation's key without a dot is one of numapin's, for the whole pod."""
    annotations = {key if "." in key else f"numapin.dev/{key}": value for key, value in (annotations or {}).items()}
    uid, sandbox_id = f"uid-{namespace}-{name}", f"sandbox-{next(_numbers)}"
    return Sandbox(sandbox_id, uid, namespace, name, qos, round(cpu * 1000), labels or {}, annotations)


def container(pod, name, wants, **fields):
    return Container(f"container-{next(_numbers)}", pod.id, name, wants, Pinning(quota=wants.cpu_limit * 100), **fields)


def pod_object(pod, phase="Running", own_resources=None, **containers):
    return Pod(pod.uid, pod.namespace, pod.name, pod.qos, phase, containers, own_resources)


def spec(cpu=0, hugepages=None, **fields):
    return PodContainer(resources=demand(cpu, hugepages=hugepages), requests={"cpu": round(cpu * 1000)}, **fields)


def overlaid(old, new):
    return Pinning(*(newer or older for newer, older in zip(new, old, strict=True)))


@dataclass
class Running:
    sandbox: Sandbox
    container: Container
    cgroup: Pinning

    @property
    def id(self):
        return self.container.id

    @property
    def cpus(self):
        return format_cpulist(self.cgroup.cpus)

    @property
    def mems(self):
        return format_cpulist(self.cgroup.mems)


class Node:
    """By default: node 0 has CPUs 0-3,8-11, node 1 has 4-7,12-15, n and n+8 are siblings, and 0,8 are reserved."""

    def __init__(self, topology=None, devices=None, expects_pods=False, kubelet=None, **config):
        self.machine = (topology or two_socket()).layout()
        self.devices = devices or {}
        self.expects_pods = expects_pods
        self.store = MemoryStore()
        self.kubelet = kubelet or KubeletSettings()
        self.store.config = self.kubelet.as_default_for(read_config(config), self.machine)
        self.sandboxes, self.running = {}, {}
        self.notices, self.snapshots, self.updated = [], Snapshots(), []
        self.now = 0.0
        self.restart()

    def ports(self):
        """More of the manager's, for subclasses."""
        return {}

    def restart(self, lose_store=False):
        if lose_store:  # claims come back from their CDI files
            self.store.ledger = Ledger().changed(add=self.store.ledger.claims.values())
        plan = make_plan(self.machine, self.store.config, self.store.ledger.exclusive)
        self.manager = ResourceManager(
            plan,
            self.store.load(),
            self.store,
            self.snapshots,
            self.notices.append,
            own_pod_uid="uid-numapin-agent",
            clock=lambda: self.now,
            locate=self.devices.get,
            **self.ports(),
        )
        if self.expects_pods:
            self.manager.expect_pods()
        listed = [each.container._replace(current=each.cgroup, started=True) for each in self.running.values()]
        self.manager.synchronize(self.sandboxes.values(), listed)
        self.deliver()

    def deliver(self):
        for container_id, pinning in self.manager.take_updates():
            self.running[container_id].cgroup = overlaid(self.running[container_id].cgroup, pinning)
            self.updated.append(container_id)

    def pod(self, name, **fields):
        pod = sandbox(name, **fields)
        self.sandboxes[pod.id] = pod
        self.manager.sandbox_started(pod)
        return pod

    def create(self, pod, name, wants, **fields):
        created = container(pod, name, wants, **fields)
        adjustment = self.manager.container_created(pod, created)
        cgroup = created.current
        if self.manager.pinning_enabled:
            created, cgroup = created._replace(announced_cpus=adjustment.own_cpus), overlaid(cgroup, adjustment.pinning)
        running = self.running[created.id] = Running(pod, created, cgroup)
        self.manager.container_progressed(created.id, started=True)
        self.deliver()
        return running

    def guaranteed(self, cpu, annotations=None, namespace="default", memory=GIB, hugepages=None, **fields):
        pod = self.pod(f"pod-{next(_numbers)}", cpu=cpu, namespace=namespace, annotations=annotations)
        return self.create(pod, "main", demand(cpu, memory=memory, hugepages=hugepages), **fields)

    def burstable(self, cpu=0.1, limit=0, annotations=None, namespace="default", memory=GIB, **fields):
        pod = self.pod(
            f"pod-{next(_numbers)}", qos=Qos.BURSTABLE, cpu=cpu, namespace=namespace, annotations=annotations
        )
        return self.create(pod, "main", demand(cpu, limit, memory), **fields)

    def unseen(self, cpu, qos=Qos.GUARANTEED, cpus=0, **fields):
        """A container that starts while the agent is away."""
        pod = sandbox(f"pod-{next(_numbers)}", qos, cpu)
        created = container(pod, "main", demand(cpu), **fields)
        self.sandboxes[pod.id] = pod
        self.running[created.id] = Running(pod, created, created.current._replace(cpus=cpus))
        return self.running[created.id]

    def stop(self, running):
        del self.running[running.id]
        self.manager.container_stopped(running.id)
        self.deliver()

    def delete(self, running):
        self.stop(running)
        del self.sandboxes[running.sandbox.id]
        self.manager.sandbox_stopped(running.sandbox.id)
        self.deliver()

    def resize(self, running, cpu, memory=GIB):
        wants = demand(cpu, memory=memory)
        requested = Pinning(quota=wants.cpu_limit * 100)
        self.manager.container_resized(running.id, wants, requested)
        running.container, running.cgroup = (
            running.container._replace(resources=wants),
            overlaid(running.cgroup, requested),
        )
        self.deliver()

    def claim(self, name, counts, namespace="default", isolated=False, **wishes):
        """`counts` is CPUs by NUMA node."""
        parts = tuple(
            ClaimPart("cpus", f"numa-{node}", count, self.machine.node[node].cpus, isolated, Constraints(**wishes))
            for node, count in counts.items()
        )
        grant = self.manager.claim_allocated(Claim(f"uid-{name}", namespace, name, parts))
        self.deliver()
        return grant

    def release(self, grant):
        self.manager.claim_released(grant.uid)
        self.deliver()

    def reconfigure(self, **config):
        self.manager.reconfigure(self.kubelet.as_default_for(read_config(config), self.machine))
        self.deliver()

    def decision(self, running):
        return reasoning_of(self.manager.decision(self.manager.container(running.id)))

    def pool(self, running):
        return self.manager.container(running.id).pool

    def told(self, kind):
        return [notice.message for notice in self.notices if notice.kind is kind]
