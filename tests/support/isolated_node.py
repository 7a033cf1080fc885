"""The agent's NRI handlers, manager and isolation in this process, on a made-up kernel. Nothing runs by itself."""

from contextlib import ExitStack

from numapin.config.file import read_config
from numapin.config.plan import make_plan
from numapin.errors import StoreError
from numapin.host.devices import DeviceLocator
from numapin.manager import ResourceManager
from numapin.manager.updates import Pushing
from numapin.model.workloads import CLAIM_VARIABLE, Claim, ClaimPart, Constraints
from numapin.nri.connection import CallFailed
from numapin.nri.events import Events
from numapin.nri.wire import nri_pb2 as wire
from numapin.nri.wire.ttrpc_pb2 import Status
from numapin.topology.example import two_socket
from numapin.tuning.average_quotas import AverageQuotas
from numapin.tuning.reconciler import Tuner
from numapin.tuning.settings import HostSettings
from tests.support.builders import MemoryStore, Snapshots
from tests.support.cpuset_kernel import CpusetKernel, KernelRuntime
from tests.support.plugin_socket import PluginGone, Refused


class Killed(BaseException):
    pass


class IsolatedNode(MemoryStore):
    """It is also the agent's store, and the runtime's connection to the agent."""

    checks_host = False

    def __init__(self, root, monkeypatch, topology=None, linux=(6, 12), runtime=KernelRuntime, **config):
        super().__init__()
        self.machine = (topology or two_socket()).layout()
        self.kernel = CpusetKernel(root, self.machine.online, self.machine.isolated, linux)
        self.kernel.answers_at_once = True
        self.kernel.refresh = self.kernel._show  # every write comes through `write_file`
        self.runtime = runtime(root, self.kernel)
        self.config = self.read_config(**config)
        self.originals, self.notices, self.now, self.pushes = {}, [], 0.0, True
        monkeypatch.setattr("numapin.host.cpusets.write_value", self.write_file)
        self.restart()

    def read_config(self, partitions="auto", namespaces=(), **more):
        isolation = {"partitions": partitions, "namespaces": list(namespaces)}
        return read_config({"reservedCPUs": "0,8", "isolation": isolation} | more)

    def write_file(self, file, line):
        self.kernel.write_file(file, line)

    def load_originals(self):
        return self.originals

    def save_originals(self, originals):
        if self.failing:
            raise StoreError("the disk is full")
        self.originals = originals

    def restart(self):
        self.config = self.config or self.read_config()
        plan, notify = make_plan(self.machine, self.config, self.ledger.exclusive), self.notices.append
        settings = HostSettings(self.runtime.paths)
        ports = {"cpusets": settings.cpusets(Tuner([], self, notify))}
        if self.checks_host:
            ports["obstacles"] = settings.obstacles
        self.manager = ResourceManager(plan, self.load(), self, Snapshots(), notify, clock=lambda: self.now, **ports)
        self.isolation = self.manager.isolation
        self.averages = AverageQuotas(self.manager, self.kernel.root, notify, lambda: self.now)
        devices = DeviceLocator(self.runtime.paths.sys)
        self.events = Events(self.manager, devices, self.kernel.root, self.averages.before_update)
        self.reconnect()

    def reconnect(self):
        self.in_flight = None
        self.runtime.plugin = None
        try:
            with self.runtime.lock:
                self.runtime._activate(self)
        except PluginGone:
            return
        self.manager.set_pushing(Pushing.IN_BATCHES if self.pushes else Pushing.NEVER)

    def call(self, method, payload, *_timeouts):
        try:
            if method == "Configure":
                self.events.runtime_connected(wire.ConfigureRequest.FromString(payload))
                return wire.ConfigureResponse(events=0x7FF).SerializeToString()
            if method == "Synchronize":
                request = wire.SynchronizeRequest.FromString(payload)
                return self.events.synchronize(request.pods, request.containers)
            is_handled = method in self.events.handlers
            reply = self.events.handle(method, wire.EventRequest.FromString(payload)) if is_handled else b""
            self.events.replied()
            return reply
        except CallFailed as error:
            raise Refused(Status(code=2, message=str(error))) from None
        except Killed:
            raise PluginGone from None

    def close(self):
        pass

    def send(self):
        """An unsolicited update, which the runtime has yet to apply."""
        if not self.in_flight and self.manager.has_pending:
            self.in_flight = call = ExitStack()
            payload = call.enter_context(self.events.unsolicited())
            self.sent = wire.ContainerUpdates.FromString(payload).update
            call.callback(self.runtime._apply, self.sent)

    def land(self):
        if call := self.in_flight:
            self.in_flight = None
            call.close()

    def push(self):
        self.land()
        while self.manager.has_pending:
            self.send()
            self.land()

    def settle(self, seconds=0):
        """Lets the pusher and the isolation's checks run until they have nothing left to do."""
        self.now += seconds
        for _ in range(3):
            self.push()
            self.manager.check_isolation()

    def claim(self, name, count, **constraints):
        """Gives the environment that lets a container use it."""
        part = ClaimPart("cpus", "numa-1", count, self.machine.node[1].cpus, False, Constraints(**constraints))
        grant = self.manager.claim_allocated(Claim(name, "default", name, (part,)))
        return [f"{CLAIM_VARIABLE}{name}={grant.token}"]

    def causes(self):
        return [each.message for each in self.notices if "no cpuset partition" in each.message]
