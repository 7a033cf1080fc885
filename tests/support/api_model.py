"""An API server in memory whose writes fail, time out or land late, and the real writers in front of it.

reporting = ModelReporting()  # the manager's publisher
reporting.api.faults.append(Fault.DELAY)  # for the next write
reporting.step(NODE)  # one attempt of one writer
reporting.api.land(0)  # the delayed write arrives
reporting.check_order()
reporting.settle()
reporting.check_current()
"""

import base64
import contextlib
import copy
import itertools
import json
import zlib
from enum import Enum
from typing import NamedTuple

from numapin.kube.client import NODES, ApiError, KubeClient, Outage
from numapin.placement import published
from numapin.placement.capacity import EXTENDED_RESOURCES
from numapin.reporting.reporter import make_writers
from numapin.reporting.slices import SLICES
from numapin.reporting.topology import TOPOLOGIES
from numapin.reporting.writer import SnapshotQueue, versions_of

KINDS = TOPOLOGY, NODE, SLICE = TOPOLOGIES, NODES, SLICES


class Fault(Enum):
    REFUSE = "answered 429, and not applied"
    FAIL = "answered 500, and not applied"
    LOSE_REPLY = "applied, and not answered"
    DELAY = "not answered, and applied when it lands"


class Write(NamedTuple):
    method: str
    kind: str
    name: str
    body: dict
    moment: int


class ModelApi(KubeClient):
    """Checks preconditions as the real server does. A write that changes nothing keeps its resourceVersion."""

    def __init__(self, node_name="node1", consumable_capacity=True):
        self.outage = Outage()
        self.objects = {kind: {} for kind in KINDS}
        self.consumable_capacity = consumable_capacity
        self.version = "v1.36.0"
        self.down = False
        self.faults = []  # one for each of the next writes; None lets it through
        self.delayed = []
        self.applied = []
        self.moment = 0  # stamped on each write as it is sent
        self._numbers = itertools.count(1)
        self._store(NODE, node_name, {"metadata": {"name": node_name}, "status": {"capacity": {}, "allocatable": {}}})

    def land(self, index=0):
        """Let a delayed write arrive. Returns whether the server took it."""
        try:
            self._apply(self.delayed.pop(index))
        except ApiError:
            return False
        return True

    def disturb(self, kind):
        """What a restarting kubelet does: it zeroes extended resources, and deletes slices."""
        for name, stored in list(self.objects[kind].items()):
            if kind == NODE:
                zeroed = {field: dict.fromkeys(amounts, "0") for field, amounts in stored["status"].items()}
                self._store(kind, name, stored | {"status": zeroed})
            else:
                del self.objects[kind][name]

    def _request(self, method, path, query, body=None):
        if self.down:
            raise ApiError("the API server is down")
        if path == "/version":
            return {"gitVersion": self.version}
        kind = next(kind for kind in KINDS if path.startswith(kind))
        name = path.removeprefix(kind).removesuffix("/status").strip("/")
        if method == "GET":
            return copy.deepcopy(self._stored(kind, name) if name else {"items": list(self.objects[kind].values())})
        if query.get("dryRun"):
            return self._without_disabled_fields(copy.deepcopy(body))
        write = Write(method, kind, name or body["metadata"]["name"], copy.deepcopy(body), self.moment)
        fault = self.faults.pop(0) if self.faults else None
        if fault is None:
            return copy.deepcopy(self._apply(write))
        if fault is Fault.DELAY:
            self.delayed.append(write)
        elif fault is Fault.LOSE_REPLY:
            with contextlib.suppress(ApiError):
                self._apply(write)
        raise ApiError(fault.value, {Fault.REFUSE: 429, Fault.FAIL: 500}.get(fault, 0))

    def _apply(self, write):
        method, kind, name, body, _ = write
        if method != "POST":
            metadata, expected = self._stored(kind, name)["metadata"], body.get("preconditions", body.get("metadata"))
            if any(expected.get(key, metadata[key]) != metadata[key] for key in ("uid", "resourceVersion")):
                raise ApiError("the object has been modified", 409)
        elif name in self.objects[kind]:
            raise ApiError("already exists", 409)
        self.applied.append(write)
        if method == "DELETE":
            return self.objects[kind].pop(name)
        changed = _merged(self.objects[kind][name], body) if method == "PATCH" else body
        return self._store(kind, name, self._without_disabled_fields(changed))

    def _stored(self, kind, name):
        if name not in self.objects[kind]:
            raise ApiError("not found", 404)
        return self.objects[kind][name]

    def _store(self, kind, name, changed):
        before = self.objects[kind].get(name)
        if changed != before:
            number = str(next(self._numbers))
            identity = {"uid": before["metadata"]["uid"] if before else f"uid-{number}", "resourceVersion": number}
            self.objects[kind][name] = changed | {"metadata": changed["metadata"] | identity}
        return self.objects[kind][name]

    def _without_disabled_fields(self, body):
        for device in () if self.consumable_capacity else body.get("spec", {}).get("devices", ()):
            device.pop("allowMultipleAllocations", None)
        return body


def _merged(target, patch):
    if not isinstance(patch, dict):
        return patch
    merged = (target or {}) | {key: _merged((target or {}).get(key), value) for key, value in patch.items()}
    return {key: value for key, value in merged.items() if value is not None}


class ModelReporting:
    def __init__(self, node_name="node1", consumable_capacity=True):
        self.api = ModelApi(node_name, consumable_capacity)
        self.node_name = node_name
        self._shown = dict.fromkeys(KINDS, 0)  # the newest moment that each kind has shown
        self._checked = 0
        self.restart()

    def restart(self):
        """A new process. The writes that the old one left on their way can still land."""
        self.queue = SnapshotQueue()
        self.writers = {writer.subject.path: writer for writer in make_writers(self.queue, self.api, self.node_name)}

    def publish(self, snapshot):
        self.api.moment += 1
        self.queue.put(snapshot)

    def step(self, kind):
        writer = self.writers[kind]
        if writer.is_current():
            return
        with contextlib.suppress(ApiError):
            writer.step()
        self.check_order()
        # A process that starts by offering nothing writes nothing, so it cannot fence the one before it.
        if writer.is_current() and writer.version == self.queue.newest.version and self.queue.newest.offering:
            self._shown[kind] = self.api.moment

    def watch(self, kind):
        """The watch catches up."""
        self.writers[kind].saw(versions_of(self.api.objects[kind]))

    def settle(self):
        """The faults end. Delayed writes stay on their way."""
        self.api.down, self.api.faults = False, []
        for kind in KINDS * 3:
            self.watch(kind)
            self.step(kind)

    def check_order(self):
        """No write has replaced a newer state. A late create replaces nothing, and no precondition can stop it."""
        for write in self.api.applied[self._checked :]:
            if write.method == "POST" and write.moment < self._shown[write.kind]:
                continue
            assert write.moment >= self._shown[write.kind], f"{write.kind} went back to moment {write.moment}"
            self._shown[write.kind] = write.moment
        self._checked = len(self.api.applied)

    def check_current(self):
        """The objects say what a first start would make of the newest snapshot."""
        snapshot = self.queue.newest
        fresh = ModelReporting(self.node_name, self.api.consumable_capacity)
        fresh.publish(snapshot)
        fresh.settle()
        assert (self.topology(), self.devices()) == (fresh.topology(), fresh.devices())
        assert (snapshot.offering and snapshot.pods is None) or self.extended() == fresh.extended()

    def topology(self):
        stored = self.api.objects[TOPOLOGY].get(self.node_name)
        return stored and {
            "attributes": list(map(_without_measurements, stored["attributes"])),
            "zones": stored["zones"],
        }

    def extended(self):
        allocatable = self.api.objects[NODE][self.node_name]["status"]["allocatable"]
        return {name: int(allocatable[name]) for name in EXTENDED_RESOURCES if name in allocatable}

    def devices(self):
        slices = self.api.objects[SLICE].values()
        return {device["name"]: device for stored in slices for device in stored["spec"]["devices"]}


def _without_measurements(attribute):
    """Those are as of the last write."""
    if attribute["name"] != published.ATTRIBUTE:
        return attribute
    document = json.loads(zlib.decompress(base64.b64decode(attribute["value"].partition(":")[2])))
    return attribute | {"value": document | {"measured": None}}
