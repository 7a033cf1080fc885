"""The kubelet's side of DRA, on real sockets.

kubelet = FakeKubelet(root)
kubelet.register()
claim = allocated_claim("db", {"numa-1": 2})  # with an API server: store_claim(client, ...)
runtime.run("db", env=kubelet.prepare(claim))
kubelet.unprepare(claim)
"""

import json
import uuid

import grpc

from numapin.dra.claims import claim_path
from numapin.dra.wire import dra_pb2, registration_pb2
from numapin.host.paths import HostPaths
from numapin.policy.devices import DRIVER
from tests.support.agent import eventually


class ClaimFailed(Exception):
    pass


class FakeKubelet:
    def __init__(self, root, driver=DRIVER, version="v1"):
        self.paths = HostPaths.under(root)
        self.driver = driver
        self.version = version
        self.info = None

    def register(self, error=""):
        """Wait for the driver's socket, as a kubelet does when either of them starts."""
        socket, self.info = eventually(self._discover, 60)
        status = registration_pb2.RegistrationStatus(plugin_registered=not error, error=error)
        _call(socket, "/pluginregistration.Registration/NotifyRegistrationStatus", status)
        return self

    def prepare(self, claim):
        """Returns the variables that the runtime would take from the CDI files."""
        (answer,) = self.prepare_all([claim])
        if answer.error:
            raise ClaimFailed(answer.error)
        return self.environment({name for device in answer.devices for name in device.cdi_device_ids})

    def prepare_all(self, claims):
        return self._ask("NodePrepareResources", claims, dra_pb2.PrepareResponse)

    def unprepare(self, claim):
        (answer,) = self._ask("NodeUnprepareResources", [claim], dra_pb2.UnprepareResponse)
        if answer.error:
            raise ClaimFailed(answer.error)

    def environment(self, device_ids):
        devices = self.cdi_devices()
        return [variable for name in sorted(device_ids) for variable in devices[name]["containerEdits"]["env"]]

    def cdi_devices(self):
        specs = [json.loads(path.read_text()) for path in self.paths.cdi_dir.glob("*.json")]
        return {f"{spec['kind']}={device['name']}": device for spec in specs for device in spec["devices"]}

    def _discover(self):
        for socket in (self.paths.kubelet_dir / "plugins_registry").glob("*.sock"):
            try:
                reply = _call(socket, "/pluginregistration.Registration/GetInfo", registration_pb2.InfoRequest())
            except grpc.RpcError:
                continue
            info = registration_pb2.PluginInfo.FromString(reply)
            if info.name == self.driver:
                return socket, info
        return None

    def _ask(self, method, claims, response_type):
        assert f"{self.version}.DRAPlugin" in self.info.supported_versions
        references = [{key: claim["metadata"][key] for key in ("namespace", "uid", "name")} for claim in claims]
        socket = self.paths.root / self.info.endpoint.lstrip("/")
        path = f"/k8s.io.kubelet.pkg.apis.dra.{self.version}.DRAPlugin/{method}"
        answers = response_type.FromString(_call(socket, path, dra_pb2.ClaimsRequest(claims=references))).claims
        assert set(answers) == {reference["uid"] for reference in references}
        return [answers[reference["uid"]] for reference in references]


def _call(socket, method, request):
    with grpc.insecure_channel(f"unix:{socket}", [("grpc.use_local_subchannel_pool", 1)]) as channel:
        return channel.unary_unary(method)(request.SerializeToString(), timeout=45)


def allocated_claim(name, devices, parameters=None, namespace="default", node_name="node1", driver=DRIVER):
    """A claim as the scheduler leaves it. `devices` maps a name to CPUs, or to None for a device taken whole."""
    results = []
    for device, count in devices.items():
        results.append({"request": "cpus", "driver": driver, "pool": node_name, "device": device})
        if count is not None:
            capacity = "cpu" if driver == DRIVER else f"{driver}/cpu"
            results[-1] |= {"shareID": str(uuid.uuid4()), "consumedCapacity": {capacity: str(count)}}
    opaque = {"driver": driver, "parameters": parameters}
    config = [{"source": "FromClaim", "opaque": opaque}] if parameters is not None else []
    request = {"name": "cpus", "exactly": {"deviceClassName": driver, "count": len(devices)}}
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaim",
        "metadata": {"namespace": namespace, "name": name, "uid": str(uuid.uuid4())},
        "spec": {"devices": {"requests": [request]}},
        "status": {"allocation": {"devices": {"results": results, "config": config}}},
    }


def store_claim(client, name, devices, **details):
    """Takes what `allocated_claim` takes, and returns what the API server holds."""
    claim = allocated_claim(name, devices, **details)
    path = claim_path(claim["metadata"]["namespace"], name)
    client.create(path.rpartition("/")[0], claim)
    return client.patch(f"{path}/status", {"status": claim["status"]})
