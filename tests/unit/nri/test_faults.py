"""An exception in one pod's handling costs only that pod, wherever it is raised."""

import sys
from contextlib import contextmanager, suppress
from dataclasses import replace
from inspect import CO_GENERATOR
from pathlib import Path

import pytest

import numapin
from numapin.config.file import read_config
from numapin.config.plan import make_plan
from numapin.host.devices import DeviceLocator
from numapin.manager import ResourceManager
from numapin.nri.connection import CallFailed
from numapin.nri.events import Events
from numapin.nri.wire import nri_pb2 as wire
from numapin.nri.wire.ttrpc_pb2 import Status
from numapin.placement import allocate
from numapin.topology.example import two_socket
from tests.support.builders import MemoryStore, Snapshots, pod_object, spec
from tests.support.plugin_socket import Refused
from tests.support.runtime import BURSTABLE, GUARANTEED, FakeRuntime

PRODUCT = str(Path(numapin.__file__).parent)
WISHES = {"numapin.dev/single-numa-node": "prefer", "irq-affinity.resource-policy.nri.io": "{}"}
KINDS = {
    "shared": {"qos": BURSTABLE, "cpu": 0.5},
    "exclusive": {"qos": GUARANTEED, "cpu": 2},
    "member": {"qos": BURSTABLE, "cpu": 1, "namespace": "team"},
}
CONFIG = {
    "reservedCPUs": "0,8",
    "pools": [{"name": "team", "namespaces": ["team"], "match": {"qos": "Burstable"}, "per": "pod"}],
}
READING_AND_DECIDING = {
    "read_sandbox",
    "read_container",
    "read_pod",
    "request",
    "with_named_pool",
    "adopt",
    "_turn",
    "allocate",
}
STRIDE = 16  # 1 tries all 5,000 places, which takes over a minute


class Bug(Exception):
    pass


class Node:
    """The NRI handlers and the manager, with a runtime that calls them directly. One pod is the victim."""

    def __init__(self, root):
        self.runtime, self.store, self.topology = FakeRuntime(root), MemoryStore(), two_socket()
        self.restart()
        self.db, self.web = self.runtime.run("db", cpu=2), self.runtime.run("web", BURSTABLE, cpu=0.1)
        self.db_cpus, self.pod, self.victim = self.db.cpus, None, None

    def restart(self):
        plan = make_plan(self.topology.layout(), read_config(CONFIG), self.store.ledger.exclusive)
        self.manager = ResourceManager(plan, self.store.load(), self.store, Snapshots(), lambda _event: None)
        self.events = Events(self.manager, DeviceLocator(self.runtime.paths.sys))
        with self.runtime.lock:
            self.runtime._activate(self)

    def call(self, method, payload, *_timeouts):
        if method == "Configure":
            return wire.ConfigureResponse(events=0x7FF).SerializeToString()
        if method == "Synchronize":
            request = wire.SynchronizeRequest.FromString(payload)
            return self.events.synchronize(request.pods, request.containers)
        try:
            is_handled = method in self.events.handlers
            return self.events.handle(method, wire.EventRequest.FromString(payload)) if is_handled else b""
        except CallFailed as error:
            raise Refused(Status(code=2, message=str(error))) from None
        finally:
            self.events.replied()

    def push(self):
        while self.manager.has_pending:
            with self.events.unsolicited() as payload:
                self.runtime._apply(wire.ContainerUpdates.FromString(payload).update)

    def create_victim(self, kind, annotations=WISHES):
        self.pod = self.pod or self.runtime.run_pod("victim", uid="victim", annotations=annotations, **KINDS[kind])
        with suppress(Refused):
            self.victim = self.runtime.run_container(self.pod, "victim", cpu=KINDS[kind]["cpu"], limit=2)

    def reconfigure(self):
        self.manager.reconfigure(read_config(CONFIG | {"availableCPUs": "0-14"}))

    def unplug(self):
        self.manager.machine_changed(replace(self.topology, isolated=1 << 15).layout())

    def check(self):
        """The others have what they should, also one that comes later, and nobody is on another's exclusive CPUs."""
        self.push()
        later = self.runtime.run("later", cpu=4)
        self.push()
        assert (self.db.cpus, later.cpus.bit_count()) == (self.db_cpus, 4)
        assert self.web.cpus == self.manager.plan.shared(self.manager.ledger.exclusive)
        for owner in (self.db, later):
            for other in self.runtime.running():
                assert other is owner or (other.cpus and not other.cpus & owner.cpus)

    def check_mended(self, kind):
        """Once the exception is gone, the victim gets what it asks for."""
        if self.victim is None:
            assert kind == "exclusive", "only a container that counts on its own CPUs may be refused"
            self.create_victim(kind)
        self.manager.tick()
        self.push()
        assert not self.manager.container(self.victim.id).allocation.degraded
        if kind != "shared":
            assert self.victim.cpus.bit_count() == KINDS[kind]["cpu"]
            assert not self.victim.cpus & self.web.cpus


def _is_victims(value):
    value = getattr(value, "request", value)
    return getattr(getattr(value, "sandbox", value), "uid", None) == "victim" or getattr(value, "name", "") == "victim"


@contextmanager
def bug_in(place, lasting):
    """Raises at `place` while the victim is being handled. Yields every place where it could have.

    A bug that is not `lasting` strikes once, in any function. A lasting one strikes each time that the victim is read
    or decided, which is where a pod's own input could cause it.
    """
    places, handling = {}, []

    def trace(frame, _event, _argument):
        nonlocal place
        code = frame.f_code
        if not code.co_filename.startswith(PRODUCT) or code.co_flags & CO_GENERATOR:
            return
        stack = list(_stack(frame))
        if not (handling and handling[0] in stack):
            handling[:] = [frame] if any(map(_is_victims, frame.f_locals.values())) else []
        names = {each.f_code.co_name for each in stack}
        if handling and (not lasting or (names & READING_AND_DECIDING and "fall_back" not in names)):
            here = code, None if lasting else frame.f_back.f_code
            places[here] = None
            if here == place:
                place = place if lasting else None
                sys.setprofile(rearm)
                raise Bug(code.co_qualname)

    def rearm(*_):  # Python drops a trace function that raises
        if sys.gettrace() is None:
            sys.settrace(trace)
            sys.setprofile(None)

    sys.settrace(trace)
    try:
        yield places
    finally:
        sys.setprofile(None)
        sys.settrace(None)


def _stack(frame):
    while frame and frame.f_code.co_name != "attempt":
        yield frame
        frame = frame.f_back


def attempt(root, kind, step, lasting, place=None):
    node = Node(root)
    if step != "create":
        node.create_victim(kind)
    if step == "lose_store":
        node.store = MemoryStore()
    with bug_in(place, lasting) as places:
        if step == "create":
            node.create_victim(kind)
        elif step in ("restart", "lose_store"):
            try:
                node.restart()
            except Bug:
                assert not lasting
                node.restart()  # as the plugin connects again
        else:
            getattr(node, step)()
        if lasting:
            node.check()
    if not lasting:
        node.check()
    node.check_mended(kind)
    return list(places)


@pytest.mark.parametrize("lasting", [False, True], ids=["once", "lasting"])
@pytest.mark.parametrize("step", ["create", "restart", "lose_store", "reconfigure", "unplug"])
@pytest.mark.parametrize("kind", KINDS)
def test_an_exception_anywhere_costs_only_its_pod(tmp_path, caplog, kind, step, lasting):
    caplog.set_level("CRITICAL")
    places = attempt(tmp_path, kind, step, lasting)
    assert len(places) > 20
    for place in places[len(step) % STRIDE :: STRIDE]:
        attempt(tmp_path, kind, step, lasting, place)


@pytest.mark.parametrize(
    "annotations",
    [{"irq-affinity.resource-policy.nri.io": "!!merge [a]: b"}, {"policy.memory-policy.nri.io": "!<%c0%80> a"}],
)
def test_yaml_that_the_library_fails_on_costs_only_a_complaint(tmp_path, caplog, annotations):
    node = Node(tmp_path)
    node.create_victim("exclusive", annotations)
    node.restart()

    node.check()
    node.check_mended("exclusive")
    assert "is ignored" in node.manager.container(node.victim.id).pod.complaints[0]
    assert not caplog.records


def test_a_pod_of_higher_priority_that_numapin_fails_on_holds_up_nobody(tmp_path):
    node = Node(tmp_path)
    victim = node.manager.sandbox(node.runtime.run_pod("victim", GUARANTEED, 2, uid="victim", annotations=WISHES)["id"])
    other = node.runtime.run_pod("other", GUARANTEED, 2)
    pods = [pod_object(each, app=spec(2)) for each in (victim, node.manager.sandbox(other["id"]))]
    node.manager.pods_listed([replace(pods[0], priority=100), pods[1]])

    with bug_in((allocate.__code__, None), lasting=True) as places:
        created = node.runtime.run_container(other, cpu=2)

    assert (allocate.__code__, None) in places
    assert created.cpus.bit_count() == 2
