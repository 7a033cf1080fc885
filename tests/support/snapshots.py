"""Snapshots and Pod objects put together directly, for tests of what is published."""

import itertools

from numapin.config.file import read_config
from numapin.config.plan import make_plan
from numapin.kube.pods import read_pod
from numapin.manager.ports import Snapshot
from numapin.model.ledger import ClaimGrant, ContainerGrant, Decision, Ledger, Owner
from numapin.placement import NodeState, Why
from numapin.placement.node import Mode
from numapin.placement.pools import PoolMember
from numapin.topology.cpuset import parse_cpulist
from numapin.topology.example import two_socket

_versions = itertools.count(1)


def plan_of(topology=None, **config):
    return make_plan((topology or two_socket()).layout(), read_config({"reservedCPUs": "0,8"} | config))


PLAN = plan_of()


def snapshot(*grants, plan=PLAN, pods=(), shared_requests=0, offering=True):
    by_uid = None if pods is None else {pod.uid: pod for pod in pods}
    node = NodeState.of(plan, Ledger().changed(add=grants)).after(Mode(synchronized=True, released=not offering))
    pools = node.pools.with_member(PoolMember("shared", shared_requests, 0, 0, node.pools.layout.machine))
    return Snapshot(next(_versions), node._replace(pools=pools), by_uid)


def plain(pod, cpus, bookings=()):
    mask = parse_cpulist(cpus)
    return ContainerGrant(
        owner=Owner(f"default/{pod}", "app"),
        namespace="default",
        pod=pod,
        sandbox_id=pod,
        request=1000 * mask.bit_count(),
        portions=(mask,),
        mems=1,
        bookings=tuple(bookings),
        decision=Decision(Why.NOT_PLACED()),
    )


def claimed(name, cpus, *devices):
    """The CPUs are booked evenly on the devices."""
    mask = parse_cpulist(cpus)
    booked = {device: mask.bit_count() // len(devices) for device in devices}
    return ClaimGrant(
        f"uid-{name}",
        "default",
        name,
        mask,
        mask,
        f"token-{name}",
        ("cpus",),
        Decision(Why.NOT_PLACED()),
        devices=booked,
    )


def pod_manifest(name, limits=None, phase="Running", claim=None, **spec):
    """One container, whose requests default to its limits."""
    container = {"name": "app", "image": "none", "resources": {"limits": limits or {}}}
    if claim:
        container["resources"]["claims"] = [{"name": "cpus"}]
        spec["resourceClaims"] = [{"name": "cpus", "resourceClaimName": claim}]
    return {"metadata": {"name": name}, "spec": {"containers": [container]} | spec, "status": {"phase": phase}}


def pod_object(*arguments, **details):
    return read_pod(pod_manifest(*arguments, **details))


def zone_of(topology, node):
    """A zone of a NodeResourceTopology, with its attributes and resources by name."""
    (zone,) = (zone for zone in topology["zones"] if zone["name"] == f"node-{node}")
    return attributes_of(zone) | {resource["name"]: resource for resource in zone["resources"]}


def attributes_of(holder):
    return {attribute["name"]: attribute["value"] for attribute in holder["attributes"]}
