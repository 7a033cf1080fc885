"""Pods and containers as NRI shows them, as dicts with upstream's field names. CPU amounts are in CPUs."""

import uuid

GUARANTEED, BURSTABLE, BEST_EFFORT = "Guaranteed", "Burstable", "BestEffort"
PERIOD = 100_000


def new_id():
    return uuid.uuid4().hex * 2


def resources(cpu=0, limit=0, memory=0, hugepages=None, cpus=""):
    """The kubelet's arithmetic. `hugepages` maps a size such as "2MB" to bytes."""
    shares = min(max(round(cpu * 1000) * 1024 // 1000, 2), 262144)
    quota = round(limit * PERIOD)
    return {
        "cpu": {"shares": {"value": shares}, "quota": {"value": quota}, "period": {"value": PERIOD}, "cpus": cpus},
        "memory": {"limit": {"value": memory}},
        "hugepage_limits": [{"page_size": size, "limit": amount} for size, amount in (hugepages or {}).items()],
    }


def sandbox(name, qos=BURSTABLE, cpu=0, namespace="default", uid=None, labels=None, annotations=None):
    """`cpu` is the request of the whole pod."""
    uid = uid or str(uuid.uuid4())
    level = "" if qos == GUARANTEED else f"/{qos.lower()}"
    return {
        "id": new_id(),
        "name": name,
        "uid": uid,
        "namespace": namespace,
        "labels": labels or {},
        "annotations": annotations or {},
        "linux": {
            "cgroup_parent": f"/kubepods{level}/pod{uid}",
            "pod_resources": resources(cpu, cpu if qos == GUARANTEED else 0),
        },
    }


def container(pod, name="app", cpu=0, limit=None, env=(), devices=(), **more):
    """In a Guaranteed pod the limit is the request, unless given. `more` goes to `resources`."""
    parent = pod["linux"]["cgroup_parent"]
    if limit is None:
        limit = cpu if parent.startswith("/kubepods/pod") else 0
    container_id = new_id()
    return {
        "id": container_id,
        "pod_sandbox_id": pod["id"],
        "name": name,
        "env": list(env),
        "linux": {
            "resources": resources(cpu, limit, **more),
            "devices": list(devices),
            "cgroups_path": f"{parent}/{container_id}",
        },
    }
