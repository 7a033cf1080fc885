"""A container runtime on a real NRI socket, which keeps track of the cpusets that it would have applied.

    with FakeRuntime(root) as runtime:
        ...start the agent...
        runtime.wait_for_plugin()
        dpdk = runtime.run("dpdk", cpu=2)  # a Guaranteed pod with one running container
        web = runtime.run("web", BURSTABLE, cpu=0.1)
        assert not dpdk.cpus & web.cpus

It loses updates where containerd does: before PostCreateContainer, and between the start and PostStartContainer.
"""

import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
from google.protobuf.json_format import ParseDict

from numapin.host.paths import HostPaths
from numapin.nri.wire import nri_pb2 as wire
from numapin.nri.wire.cri_pb2 import UpdateContainerResourcesRequest
from numapin.topology.cpuset import parse_cpulist
from tests.support import cgroup_values
from tests.support.cgroup_values import BEST_EFFORT, BURSTABLE, GUARANTEED
from tests.support.plugin_socket import PluginGone, PluginSocket, Refused

__all__ = ["BEST_EFFORT", "BURSTABLE", "GUARANTEED", "NEW_NRI", "OLD_NRI", "FakeContainer", "FakeRuntime", "Refused"]

NEW_NRI = "v0.12.1"
OLD_NRI = ""  # such a runtime tells no version, and sends most events as StateChange
PATIENCE = 30  # seconds; real runtimes wait 2, but tests share their machine

_EVENTS = {name.title().replace("_", ""): number for name, number in wire.Event.items()}
_ANSWERED = ("CreateContainer", "UpdateContainer", "StopContainer")


class FakeContainer:
    """`cpus`, `mems` (masks; 0 if never set) and `quota` are what its cgroup holds.

    A quota that has been lifted is -1, in whichever way that was done. `spec` has the value that was sent.
    """

    def __init__(self, pod, described):
        self.pod = pod
        self.spec = ParseDict(described | {"env": []}, wire.Container())
        self.spec.env.extend(item if isinstance(item, bytes) else item.encode() for item in described["env"])
        self.id = self.spec.id
        self.starting = False
        self.updates = 0
        self.on_applied = None
        self.last_change = wire.LinuxResources()
        self.adjustment = wire.ContainerAdjustment()
        self._had_quota = self.spec.linux.resources.cpu.quota.value > 0
        self.apply_spec()

    @property
    def env(self):
        return dict(variable.decode(errors="replace").split("=", 1) for variable in self.spec.env)

    def apply_spec(self):
        cpu = self.spec.linux.resources.cpu
        self.cpus, self.mems, self.quota = parse_cpulist(cpu.cpus), parse_cpulist(cpu.mems), cpu.quota.value
        is_out_of_reach = self.quota % 100 == 1 and self.quota > self.cpus.bit_count() * cpu.period.value
        if is_out_of_reach or (self._had_quota and not self.quota):
            self.quota = -1
        if self.on_applied:
            self.on_applied(self)

    def change(self, resources):
        """An update, in which a 0 changes nothing."""
        self.last_change = resources
        self.spec.linux.resources.MergeFrom(resources)
        if not self.starting:
            self.apply_spec()


def _override(resources, change):
    """As NRI puts a plugin's answer into the request that it answers. There a 0 counts."""
    for name in filter(change.cpu.HasField, ("quota", "shares")):
        resources.cpu.ClearField(name)
    resources.MergeFrom(change)


class FakeRuntime:
    def __init__(self, root, nri_version=NEW_NRI, cri=False, sync_timeout=PATIENCE, name="fake", version="1"):
        self.name, self.version = name, version
        self.paths = HostPaths.under(root)
        self.nri_version = nri_version
        self.pods, self.containers = {}, {}  # by id
        self.plugin = None
        self.connections = self.synchronizations = self.unsolicited = self.prompts = 0
        self.batches = []  # how many updates each reply or unsolicited call has carried, if any
        self.sync_parts = 1
        self.before_synchronize = None
        self.stated_sync_timeouts = []  # seconds, for the next Synchronize requests, whose answers then count as late
        self.unsolicited_errors = []  # the answers to the next unsolicited updates
        self.lock = threading.Condition()  # held across each event, as the node-wide lock of a real runtime is
        self._with_cri = cri
        self._sync_timeout = sync_timeout  # as told to the plugin
        self._events = 0

    def __enter__(self):
        self.listen()
        if self._with_cri:
            self._cri = self._serve_cri()
        return self

    def __exit__(self, *_):
        self.go_down()
        if self._with_cri:
            self._cri.stop(None)

    def listen(self):
        path = self.paths.nri_socket
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        self._listener = socket.create_server(str(path), family=socket.AF_UNIX)
        threading.Thread(target=self._accept, args=(self._listener,), daemon=True).start()

    def go_down(self):
        """Hang up and stop listening. Containers can still be run, unpinned, until `listen` is called."""
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        with self.lock:
            self._drop_plugin()

    def wait_for_plugin(self):
        with self.lock:
            assert self.lock.wait_for(lambda: self.plugin and not self.plugin.closed.is_set(), 60), "no plugin came"

    # What the kubelet asks for. Refused is raised where the CRI call would fail.

    def run(self, name, qos=GUARANTEED, cpu=0, namespace="default", uid=None, annotations=None, **container):
        """A pod with one running container."""
        pod = self.run_pod(name, qos, cpu, namespace=namespace, uid=uid, annotations=annotations)
        return self.run_container(pod, cpu=cpu, **container)

    def delete(self, container):
        """The end of a pod with one container."""
        self.stop_container(container)
        self.stop_pod(container.pod)
        self.remove_container(container)
        self.remove_pod(container.pod)

    def run_pod(self, *arguments, **details):
        """Takes what `cgroup_values.sandbox` takes, and returns a dict."""
        pod = cgroup_values.sandbox(*arguments, **details)
        with self.lock:
            self.pods[pod["id"]] = pod
            self.send("RunPodSandbox", pod)
        return pod

    def stop_pod(self, pod):
        self.send("StopPodSandbox", pod)

    def remove_pod(self, pod):
        with self.lock:
            self.pods.pop(pod["id"], None)
            self.send("RemovePodSandbox", pod)

    def run_container(self, pod, name="app", **details):
        """Takes what `cgroup_values.container` takes."""
        container = self.create_container(pod, name, **details)
        self.start_container(container)
        return container

    def create_container(self, pod, name="app", **details):
        container = FakeContainer(pod, cgroup_values.container(pod, name, **details))
        with self.lock:
            try:
                self.begin_create(container)
            except Refused:
                self.stop_container(container)
                self.remove_container(container)
                raise
            self.finish_create(container)
        return container

    def begin_create(self, container):
        with self.lock:
            reply = wire.CreateContainerResponse.FromString(self.send("CreateContainer", container.pod, container))
            assert container.id not in {update.container_id for update in reply.update}, "it must use `adjust`"
            self._apply(reply.update)
            _override(container.spec.linux.resources, reply.adjust.linux.resources)
            container.spec.annotations.update(reply.adjust.annotations)
            container.adjustment = reply.adjust
            container.apply_spec()
            container.spec.env.extend(f"{variable.key}={variable.value}".encode() for variable in reply.adjust.env)

    def finish_create(self, container):
        with self.lock:
            self.containers[container.id] = container
            container.spec.state = wire.CONTAINER_CREATED
            self.send("PostCreateContainer", container.pod, container)

    def start_container(self, container):
        self.begin_start(container)
        self.finish_start(container)

    def begin_start(self, container):
        container.starting = True
        self.send("StartContainer", container.pod, container)

    def finish_start(self, container):
        with self.lock:
            container.starting = False
            container.spec.state = wire.CONTAINER_RUNNING
            self.send("PostStartContainer", container.pod, container)

    def update_container(self, container, requested):
        """`requested` is what `cgroup_values.resources` returns, or a part of it."""
        with self.lock:
            reply = wire.ContainerUpdates.FromString(self.send("UpdateContainer", container.pod, container, requested))
            merged = ParseDict(requested, wire.LinuxResources())  # its own update goes into the request, and comes last
            self._apply(reply.update, into={container.id: merged})
            if self.name == "cri-o":
                merged.ClearField("unified")  # it has no place for them in the update that it was asked for
            container.change(merged)
            self.send("PostUpdateContainer", container.pod, container)

    def resize(self, container, cpu):
        """Of a Guaranteed container."""
        self.update_container(container, cgroup_values.resources(cpu, limit=cpu))

    def stop_container(self, container):
        with self.lock:
            container.spec.state = wire.CONTAINER_STOPPED
            self._apply(wire.ContainerUpdates.FromString(self.send("StopContainer", container.pod, container)).update)

    def remove_container(self, container):
        with self.lock:
            self.containers.pop(container.id, None)
            self.send("RemoveContainer", container.pod, container)

    def running(self):
        return [container for container in self.containers.values() if container.spec.state != wire.CONTAINER_STOPPED]

    def send(self, event, pod, container=None, resources=None):
        """One bare event. Returns the plugin's reply, which is empty if it is away."""
        fields = {"pod": ParseDict(pod, wire.PodSandbox()), "container": container and container.spec}
        if self.nri_version or event in _ANSWERED:
            method, request = event, wire.EventRequest(linux_resources=resources, **fields)
        else:
            method, request = "StateChange", wire.StateChangeRequest(event=_EVENTS[event], **fields)
        with self.lock:
            if self.plugin and self._events >> _EVENTS[event] - 1 & 1:
                try:
                    return self.plugin.call(method, request.SerializeToString(), PATIENCE)
                except PluginGone:
                    self._drop_plugin()
        return b""

    def _apply(self, updates, into=()):
        self.batches += [len(updates)] if updates else []
        assert len({update.container_id for update in updates}) == len(updates), "a container is listed twice"
        for update in updates:
            assert update.ignore_failure
            if container := self.containers.get(update.container_id):
                take = partial(_override, into[container.id]) if container.id in into else container.change
                take(update.linux.resources)
                container.updates += 1

    def _drop_plugin(self):
        if self.plugin:
            self.plugin.close()
        self.plugin = None

    def _accept(self, listener):
        with contextlib.suppress(OSError):
            while True:
                plugin = PluginSocket(listener.accept()[0], self._serve)
                self.connections += 1
                with self.lock, contextlib.suppress(PluginGone, Refused):  # like NRI 0.6.1, it does not hang up
                    if listener.fileno() < 0:
                        plugin.close()
                    self._activate(plugin)

    def _activate(self, plugin):
        configure = wire.ConfigureRequest(
            runtime_name=self.name, runtime_version=self.version, nri_version=self.nri_version
        )
        reply = plugin.call("Configure", configure.SerializeToString(), PATIENCE)
        events = wire.ConfigureResponse.FromString(reply).events
        assert 0 < events <= 0x7FF, "only these bits are valid everywhere"
        if self.before_synchronize:
            self.before_synchronize()
        stated = self.stated_sync_timeouts.pop(0) if self.stated_sync_timeouts else None
        pods = [ParseDict(pod, wire.PodSandbox()) for pod in self.pods.values()]
        specs, parts = [container.spec for container in self.running()], self.sync_parts
        for part in range(parts):
            more = part < parts - 1
            request = wire.SynchronizeRequest(pods=pods[part::parts], containers=specs[part::parts], more=more)
            reply = plugin.call("Synchronize", request.SerializeToString(), PATIENCE, stated or self._sync_timeout)
            answer = wire.SynchronizeResponse.FromString(reply)
            assert answer.more == more
            assert not (more and answer.update)
        if not stated:
            self._apply(answer.update)
            self.plugin, self._events = plugin, events
            self.synchronizations += 1
            self.lock.notify_all()

    def _serve(self, method, payload):
        if method == "UpdateContainers":
            self.unsolicited += 1
            with self.lock:
                if self.unsolicited_errors:
                    return self.unsolicited_errors.pop(0)
                self._apply(wire.ContainerUpdates.FromString(payload).update)
        return None

    def _serve_cri(self):
        def update_resources(request, context):
            self.prompts += 1
            if request.container_id not in self.containers or not request.HasField("linux"):
                context.abort(grpc.StatusCode.NOT_FOUND, "no such container")
            self.update_container(self.containers[request.container_id], {})
            return b""

        method = grpc.unary_unary_rpc_method_handler(update_resources, UpdateContainerResourcesRequest.FromString)
        service = grpc.method_handlers_generic_handler(
            "runtime.v1.RuntimeService", {"UpdateContainerResources": method}
        )
        server = grpc.server(ThreadPoolExecutor(2), [service])
        self.paths.cri_socket.parent.mkdir(parents=True, exist_ok=True)
        server.add_insecure_port(f"unix:{self.paths.cri_socket}")
        server.start()
        return server
