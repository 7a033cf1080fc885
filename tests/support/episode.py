"""Drives the model world at random, and checks the promises after every step."""

import random
from dataclasses import replace
from unittest.mock import patch

from numapin.config.file import read_config
from numapin.guard.table import table_path
from numapin.model.ledger import Owner
from numapin.model.workloads import Claim, ClaimPart, Constraints, Container, Level, Pinning, PodContainer, Qos
from numapin.placement import carrying
from numapin.topology.cpuset import members, parse_cpulist
from numapin.topology.example import synthetic, two_socket
from tests.support.api_model import KINDS, Fault
from tests.support.builders import GIB, demand, overlaid, pod_object, sandbox
from tests.support.promises import Promises, key_of
from tests.support.world import ModelContainer, ModelPod, World

MACHINES = [
    two_socket(),
    synthetic(2, 2, 3, 2, memory_per_node=4 * GIB, isolated=parse_cpulist("10-11,22-23")),
    synthetic(2, 1, 8, 1, cores_per_cache=4, hugepages_per_node={GIB: 2 * GIB}),
    synthetic(1, 1, 4, 4),
]
CONFIG_KEYS = {
    "reservedCPUs": ["0", "0,8", "1"],
    "availableCPUs": ["0-13", "2-7,10-15"],
    "reservedNamespaces": [["kube-system"], ["kube-system"], []],
    "sharedOnReserved": ["910m", 2],
    "isolatedNamespaces": [["a"]],
    "wholeCores": ["require"],
    "singleNUMANode": ["require"],
    "zoneChoice": ["spread"],
    "sharedMemory": ["local"],
    "preferSharedCPUs": [True],
    "liftQuota": [False],
    "rules": [[{"name": "r", "type": "apart", "selector": {}}]],
}
CONFINING_KEYS = {"sharedScope": ["all", "numa", "numa"], "exclusiveMemory": ["all", "local", "local"]}
POOL_KEYS = {
    "minCPUs": [2],
    "maxCPUs": [2, 4],
    "keep": [1],
    "cpus": ["4-7,12-15", "2-3,10-11"],
    "siblings": ["idle", "shared"],
    "burst": ["numa", "all"],
    "zoneChoice": ["spread"],
}
POOL_DEFAULTS = {"spread": ["2"], "whole-cores": ["require"], "isolated": ["prefer"], "memory": ["all"]}
POOL_NAMESPACES = {"p": ["a"], "q": ["a", "b"], "r": ["b"]}
BORROWERS = {"name": "idle", "namespaces": ["a", "b"], "match": {"qos": "BestEffort"}, "background": True}
ANNOTATIONS = {
    "pool": ["shared", "exclusive", "reserved", "untouched", "exclusiv", *POOL_NAMESPACES],
    "whole-cores": ["require"],
    "single-numa-node": ["require"],
    "single-cache": ["require"],
    "isolated": ["prefer", "require"],
    "same-node": ["prefer", "require"],
    "one-thread-per-core": ["true"],
    "spread": ["2", "all", "needed", "99999"],
    "core-kind": ["efficiency"],
    "device": ["eth9", "../.."],
    "memory": ["local", "all", "untouched"],
    "memory-nodes": ["1", "0-99999999999", "77"],
    "memory-types": ["hbm", "dram"],
    "zones": ["1", "0:strict", "9:strict", "\x1b[2J"],
    "together": ["g", "g:strict"],
    "apart": ["g", "h:strict"],
}
STEPS = {}


def step(weight):
    def register(method):
        STEPS[method] = weight
        return method

    return register


def spec_of(resources):
    return PodContainer(resources=resources, requests={"cpu": resources.cpu_request})


def object_of(pod):
    whole = demand(pod.own_request / 1000) if pod.own_request else None
    return pod_object(pod.sandbox, own_resources=whole, **{name: spec_of(each) for name, each in pod.demands.items()})


class Episode:
    def __init__(self, seed, root=None):
        """With a `root` for its table, three quarters of the episodes have a guard."""
        self.random = random.Random(seed)
        self.has_pools = seed % 2 == 1
        self.has_loans, self.has_averages = self.random.random() < 0.3, self.random.random() < 0.3
        self.has_pod_level, self.is_firm = self.random.random() < 0.3, self.random.random() < 0.4
        self.pools = []
        root = root if self.random.random() < 0.75 else None
        self.keys = self.configuration()
        self.world = World(self.random.choice(MACHINES), self.keys, self.random.random() < 0.7, root)
        self.world.has_api_server = self.has_pod_level
        self.world.start_agent()
        self.history = []
        self.promises = Promises(self.world)

    @patch.multiple(carrying, _FEWEST_SHARING=2, _WITNESSES=1)  # as on a node with hundreds of containers
    def run(self, steps):
        for method in self.random.choices(list(STEPS), list(STEPS.values()), k=steps):
            self.history.append(method.__name__)
            self._take(method)
        self._take(Episode.settle)

    def release(self):
        """Ends the episode."""
        world = self.world
        world.manager.release()
        world.reply()
        world.quotas.run(1, busy=())
        world.quotas.check_restored()
        assert not list(world.store.ledger)
        assert not (world.paths and table_path(world.paths).exists())

    def _take(self, method):
        """A claim's CDI file follows its grant."""
        world = self.world
        method(self)
        world.claims = {uid: world.manager.ledger.claims[uid] for uid in world.claims}
        self._check()

    def _check(self):
        """A grant that has lost CPUs may get them back, or others, before the next check."""
        self.promises.check()
        for grant in self.world.manager.ledger:
            if grant.cpus_before:
                self._free_grant_to_move(grant)

    # The kubelet and the runtime

    @step(10)
    def add_pod(self):
        world, choice = self.world, self.random.choice
        if len(world.pods) >= 8:
            return
        qos = choice([Qos.GUARANTEED, Qos.GUARANTEED, Qos.BURSTABLE, Qos.BEST_EFFORT])
        demands = {name: self.resources(qos) for name in "xy"[: choice([1, 1, 2])]}
        annotations = self.some(ANNOTATIONS, choice([0, 0.12])) | self.some({"movable": ["true"]}, 0.3)
        annotations |= self.some({"lend": ["true"]}, 0.6 * self.has_loans)
        annotations |= self.some({"quota": ["average"]}, 0.6 * self.has_averages)
        namespace = choice(["a", "a", "b", "b", "kube-system"])
        total = sum(each.cpu_request for each in demands.values()) / 1000
        pod = sandbox(f"p{next(world.numbers)}", qos, total, namespace, annotations, self.some({"app": "uv"}, 0.7))
        limits = [each.cpu_limit for each in demands.values()]
        pod = replace(pod, cgroup_parent=f"/{pod.uid}", quota=sum(limits) * 100 if all(limits) else 0)
        # Any pod can write any variable, and may even have learnt a token of another namespace.
        tokens = choice([(), (), (), ("forged",), *((claim.token,) for claim in world.claims.values())])
        world.pods[pod.uid] = ModelPod(pod, demands, tokens)
        if world.connected:
            world.manager.sandbox_started(pod)

    @step(3)
    def add_pod_with_a_pod_level_request(self):
        """Its Pod object mostly comes before its containers."""
        world, choice = self.world, self.random.choice
        if not self.has_pod_level or len(world.pods) >= 8:
            return
        whole = choice([2, 3, 4])
        demands = {name: demand(choice([0, 0, 0.5, 1]), memory=0) for name in "xy"[: choice([1, 2, 2])]}
        pod = sandbox(f"p{next(world.numbers)}", Qos.GUARANTEED, whole, "c")
        pod = replace(pod, cgroup_parent=f"/{pod.uid}", quota=whole * 100_000)
        world.pods[pod.uid] = ModelPod(pod, demands, own_request=whole * 1000)
        if self.random.random() < 0.7:
            world.manager.pod_changed(object_of(world.pods[pod.uid]))
        if world.connected:
            world.manager.sandbox_started(pod)

    @step(22)
    def create_container(self):
        world = self.world
        waiting = [(pod, name) for pod in world.pods.values() for name in pod.demands if name not in pod.live]
        waiting = [(pod, name) for pod, name in waiting if pod.backs_off.get(name, 0) <= len(self.history)]
        if not waiting:
            return
        pod, name = self.random.choice(waiting)
        wants = pod.demands[name]
        if pod.own_request and not wants.cpu_request:  # the runtime shows the pod's request as the container's
            wants = demand(pod.own_request / 1000)
        quota = Pinning(quota=wants.cpu_limit * 100)
        created = Container(f"c{next(world.numbers)}", pod.sandbox.id, name, wants, quota, claim_tokens=pod.tokens)
        created = created._replace(cgroups_path=f"{pod.sandbox.cgroup_parent}/{created.id}")
        if not world.connected:
            unpinned = created._replace(announced_cpus=self.random.getrandbits(4)), quota
            if answer := self.promises.guard.answer(pod.sandbox, created) if world.paths else unpinned:
                pod.live[name] = ModelContainer(pod, *answer)
            return
        self._deliver_late_events(only_of=(pod.sandbox.uid, name))
        self._check()
        with self.promises.request(may_refuse=not self.promises.must_run(pod.sandbox, name, wants)):
            ledger = world.manager.ledger
            plain = world.manager.plain_pinning(pod.sandbox.id, name, wants.cpu_request)
            adjustment = world.manager.container_created(pod.sandbox, created)
            if plain:
                assert adjustment == (plain, 0, 0, "", None)
                assert not world.manager.has_pending
                world.outcomes["foretold a plain container"] += 1
            self.promises.check_created(pod.sandbox, created, ledger)
            assert adjustment.pinning.cpus or pod.sandbox.namespace == "kube-system"
            created = created._replace(announced_cpus=adjustment.own_cpus)
            pod.live[name] = ModelContainer(pod, created, overlaid(quota, adjustment.pinning))
            batch = world.take_updates(created.id)
            if self.random.random() < 0.9:
                world.apply(batch)
            else:  # a later plugin fails the creation, and the runtime drops the whole reply
                self._check()
                self._stop(pod.live[name])

    @step(25)
    def advance_container(self):
        # A task that is built while the agent is away misses updates unseen; only the drift check finds those.
        if self.world.connected and (each := self._any(c for c in self.world.containers() if not c.started)):
            self._advance(each)

    @step(6)
    def stop_container(self):
        if each := self._any(self.world.containers()):
            self._stop(each)

    @step(3)
    def crash_container(self):
        if each := self._any(c for c in self.world.containers() if c.started):
            self._stop(each)
            each.pod.backs_off[each.container.name] = len(self.history) + self.random.choice([10, 40, 160])

    @step(6)
    def delete_pod(self):
        world = self.world
        if pod := self._any(world.pods.values()):
            for each in list(pod.live.values()):
                self._stop(each)
            del world.pods[pod.sandbox.uid]
            self._free_to_move(pod)
            if world.connected:
                world.manager.sandbox_stopped(pod.sandbox.id)

    @step(1)
    def replace_sandbox(self):
        world = self.world
        if pod := self._any(world.pods.values()):
            for each in list(pod.live.values()):
                self._stop(each)
            old, pod.sandbox = pod.sandbox, replace(pod.sandbox, id=f"s{next(world.numbers)}", cpu_request=pod.request)
            if world.connected:
                world.manager.sandbox_started(pod.sandbox)
                world.late_events.append((None, world.manager.sandbox_stopped, old.id))

    @step(4)
    def deliver_late_events(self):
        self._deliver_late_events()

    @step(4)
    def resize(self):
        world = self.world
        each = self._any(c for c in world.containers() if c.started and c.pod.sandbox.qos is not Qos.BEST_EFFORT)
        if not each or each.pod.own_request or not world.connected:
            return
        wants = self.resources(each.pod.sandbox.qos)._replace(hugepages=each.container.resources.hugepages)
        wants = wants._replace(cpu_limit=wants.cpu_limit or each.container.resources.cpu_limit)  # it cannot be removed
        requested = Pinning(quota=wants.cpu_limit * 100)
        owner = Owner(each.pod.sandbox.uid, each.container.name)
        before = self.promises.pinned.get(owner, (0, 0))[0]
        world.quotas.before_update([each.container.id])
        with self.promises.request():
            world.manager.container_resized(each.container.id, wants, requested)
            each.container = each.container._replace(resources=wants)
            each.pod.demands[owner.container] = wants
            world.update(each, requested)
            world.quotas.rewritten(each.pod.sandbox.cgroup_parent)
            world.reply()
            self.promises.may_move.add(owner)
            after = getattr(world.manager.ledger.containers.get(owner), "cpus", 0)
            assert before & after in (before, after), "a resize only adds CPUs or gives some back"

    @step(5)
    def prepare_claim(self):
        world, choice = self.world, self.random.choice
        nodes = self.random.sample(world.machine.cpu_nodes, min(choice([1, 1, 2]), len(world.machine.cpu_nodes)))
        wishes = Constraints(whole_cores=choice([Level.PREFER, Level.PREFER, Level.REQUIRE]))
        parts = tuple(ClaimPart("r", f"numa-{node.id}", choice([1, 2, 4]), node.cpus, False, wishes) for node in nodes)
        name = f"claim{next(world.numbers)}"
        claim = Claim(name, choice("ab"), name, parts, {part.device: part.count for part in parts})
        with self.promises.request():
            grant = world.claims[name] = world.manager.claim_allocated(claim)
            assert grant.cpus.bit_count() == sum(part.count for part in parts)
            assert world.manager.claim_allocated(claim) == grant

    @step(5)
    def unprepare_claim(self):
        world = self.world
        if claim := self._any(world.claims.values()):
            with self.promises.request():
                world.manager.claim_released(claim.uid)
                del world.claims[claim.uid]
                self.promises.may_move.add(claim.uid)
                for pod in world.pods.values():
                    if claim.token in pod.tokens:
                        self._free_to_move(pod)

    @step(4)
    def push_updates(self):
        if self.world.connected:
            self.world.send_unsolicited()

    @step(4)
    def land_updates(self):
        self.world.land_unsolicited(applied=self.random.random() < 0.8)

    # The operator, the monitor and the machine

    @step(1.5)
    def reconfigure(self):
        """Some changes of one key take a shorter way, and leave containers to `catch_up`."""
        keys = self.configuration()
        if key := self.random.choice([None, None, None, None, "reservedCPUs", "rules"]):
            keys = {other: value for other, value in self.keys.items() if other != key}
            keys |= self.some({key: CONFIG_KEYS[key]}, 0.7)
        with self.promises.request():
            self.world.manager.reconfigure(read_config(keys))
            self.keys = keys

    @step(3)
    def move(self):
        manager = self.world.manager
        each = self._any(self.world.containers())
        if each and (node := self._any(members(manager.move_targets(each.container.id)))) is not None:
            with self.promises.request():
                manager.move([each.container.id], node)
                self.promises.outcomes["moved"] += 1
                if each.pod.sandbox.annotations.get("numapin.dev/movable"):
                    self.promises.may_move.add(Owner(each.pod.sandbox.uid, each.container.name))

    @step(3)
    def monitor(self):
        manager, nodes = self.world.manager, self.world.machine.nodes
        manager.load_observed({node.id: (self.random.random() * 4, self.random.randrange(2 * GIB)) for node in nodes})
        manager.memory_pressed(self.random.getrandbits(len(nodes)) if self.random.random() < 0.2 else 0)
        manager.tick()
        if manager.catch_up():
            self.promises.outcomes["caught up"] += 1
        if self.world.table:
            self.world.table.check(manager.snapshot())

    @step(5)
    def open_or_withdraw_a_loan(self):
        """The monitor may be behind, so any container's is asked for."""
        world, is_open = self.world, self.random.random() < 0.8
        if self.has_loans and (each := self._any(world.containers())):
            world.manager.set_loan(each.container.id, is_open)
            (world.loans.add if is_open else world.loans.discard)(each.container.id)

    @step(3)
    def pass_some_seconds(self):
        if self.has_averages:
            self.world.land_unsolicited()
            busy = [each for each in self.world.containers() if self.random.random() < 0.2]
            self.world.quotas.run(self.random.choice([1, 3, 7]), busy)

    @step(0.4)
    def hotplug(self):
        world = self.world
        if world.disk_is_full:  # a second fault: the stored claim would be mended anew, and perhaps otherwise
            return
        world.take_core_offline(self.random.choice([None, *members(world.whole_topology.online)]))
        world.manager.machine_changed(world.machine)
        self.promises.hotplugged = True
        usable = world.manager.plan.ordinary | world.manager.plan.isolated
        self.promises.may_move |= {key for key, (cpus, _) in self.promises.pinned.items() if cpus & ~usable}
        for claim in world.claims.values():
            for pod in world.pods.values():
                if claim.token in pod.tokens and claim.uid in self.promises.may_move:
                    self._free_to_move(pod)
        world.claims = dict(world.manager.ledger.claims)

    # Faults

    @step(1.5)
    def lose_runtime(self):
        self.world.land_unsolicited()
        self._finish_starting()
        self.world.connected = False

    @step(4)
    def reconnect(self):
        if not self.world.connected:
            self.promises.note_listed()
            self.world.connect()
            self._find_drift()

    @step(1.5)
    def restart_agent(self):
        world = self.world
        self._finish_starting()
        world.land_unsolicited()
        lose_store = self.random.random() < 0.4
        if lose_store or list(world.store.ledger) != list(world.manager.ledger):
            self.promises.excuse_what_only_the_store_knew()
        self.promises.note_listed()
        world.start_agent(lose_store)
        self._find_drift()
        self.promises.outcomes["lost the store" if lose_store else "restarted"] += 1

    @step(2)
    def toggle_faults(self):
        world = self.world
        world.store.failing = self.random.random() < 0.2
        world.fill_table_disk(self.random.random() < 0.1)
        world.queue_failing = self.random.random() < 0.1
        world.reporting.api.down = self.random.random() < 0.2

    # The API server

    @step(3)
    def show_pods(self):
        pods = [object_of(pod) for pod in self.world.pods.values() if pod.own_request or self.random.random() < 0.8]
        self.world.manager.pods_listed(pods)

    @step(8)
    def write(self):
        reporting = self.world.reporting
        reporting.api.faults = [self.random.choice([None, None, *Fault])]
        reporting.step(self.random.choice(KINDS))

    @step(3)
    def disturb_api(self):
        reporting, kind = self.world.reporting, self.random.choice(KINDS)
        if reporting.api.delayed:
            reporting.api.land(self.random.randrange(len(reporting.api.delayed)))
        elif self.random.random() < 0.3:
            reporting.api.disturb(kind)
        else:
            reporting.watch(kind)

    @step(1)
    def settle(self):
        """Once the faults end, the cgroups, the store and the published objects all reach the newest state."""
        world = self.world
        world.store.failing = world.queue_failing = False
        world.fill_table_disk(False)
        self.reconnect()
        self._deliver_late_events()
        self._finish_starting()
        world.land_unsolicited()
        world.manager.tick()
        world.reply()
        assert {entry.container.id for entry in world.manager.containers()} == {
            c.container.id for c in world.containers()
        }
        for each in world.containers():
            assert overlaid(each.cgroup, world.manager.container(each.container.id).desired) == each.cgroup
        assert {owner.pod_uid for owner in world.manager.ledger.containers} <= world.pods.keys()
        assert list(world.store.ledger) == list(world.manager.ledger)
        world.reporting.settle()
        assert world.reporting.queue.newest.ledger is world.manager.ledger
        world.reporting.check_current()

    # Small steps

    def _advance(self, each):
        if each.cgroup is None:
            each.cgroup = each.spec
        else:
            each.started = True
        self.world.manager.container_progressed(each.container.id, each.started)

    def _finish_starting(self):
        for each in self.world.containers():
            while not each.started and self.world.connected:
                self._advance(each)
        if self.world.connected:
            self.world.reply()

    def _find_drift(self):
        """A listing shows specs. If a cgroup missed an update just before it, only the drift check can tell."""
        for each in self.world.containers():
            if each.started and each.cgroup != each.spec:
                self.world.manager.drift_seen(each.container.id, each.cgroup)

    def _stop(self, each):
        world, name = self.world, each.container.name
        del each.pod.live[name]
        if not world.connected:
            return
        event = (each.pod.sandbox.uid, name), world.manager.container_stopped, each.container.id
        world.late_events += [event, event]
        if self.random.random() < 0.8:  # otherwise it exited by itself, which the runtime tells of later
            world.manager.container_stopped(each.container.id)
            world.reply()

    def _deliver_late_events(self, only_of=None):
        if self.world.connected:
            for owner, tell, subject in self.world.late_events:
                if only_of in (None, owner):
                    tell(subject)
            self.world.late_events = [] if only_of is None else self.world.late_events

    def _free_grant_to_move(self, grant):
        self.promises.may_move.add(key_of(grant))
        for pod in self.world.pods.values():
            if getattr(grant, "token", None) in pod.tokens:
                self._free_to_move(pod)

    def _free_to_move(self, pod):
        self.promises.may_move |= {Owner(pod.sandbox.uid, name) for name in pod.demands}

    def configuration(self):
        """Half of the episodes have named pools, which half of the new configurations leave as they are."""
        if self.has_pools and (not self.pools or self.random.random() < 0.5):
            self.pools = [self.pool(name) for name in POOL_NAMESPACES if self.random.random() < 0.7]
        pools = [BORROWERS, *self.pools] if self.has_loans else self.pools
        return self.some(CONFIG_KEYS, 0.15) | self.some(CONFINING_KEYS, 0.7) | {"pools": pools}

    def pool(self, name):
        choice = self.random.choice
        match = choice([{}, [], {"containers": ["x"]}, {"labels": {"app": "u"}}, {"qos": ["Burstable", "BestEffort"]}])
        keys = {"name": name, "namespaces": POOL_NAMESPACES[name], "match": match}
        keys["defaults"] = self.some(POOL_DEFAULTS, 0.1)
        if per := choice([None, "container", "container", "pod", "namespace", "node", "label:app"]):
            return keys | {"per": per, "firm": self.is_firm} | self.some(POOL_KEYS, 0.25)
        return keys | {"background": True}

    def resources(self, qos):
        choice = self.random.choice
        if qos is Qos.BEST_EFFORT:
            return demand(memory=0)
        if qos is Qos.BURSTABLE:
            return demand(choice([0.1, 0.5, 1]), choice([0, 1, 3, 6]), choice([0, GIB]))
        hugepages = choice([{}, {}, {}, {GIB: GIB}])
        return demand(choice([0.5, 1, 1, 1.5, 2, 2, 2, 3, 4, 8]), None, choice([1, 1, 3, 20]) * GIB, hugepages)

    def some(self, choices, chance):
        return {key: self.random.choice(values) for key, values in choices.items() if self.random.random() < chance}

    def _any(self, items):
        items = list(items)
        return self.random.choice(items) if items else None
