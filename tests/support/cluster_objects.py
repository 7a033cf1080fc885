"""NodeResourceTopology objects, Nodes and pods for `numapin rank` and `numapin rebalance`."""

from numapin.cluster.listing import list_cluster
from numapin.kube.client import ApiError


class Listings:
    """Stands in for the client. An error in place of a list is raised."""

    def __init__(self, topologies, pods=(), nodes=()):
        self._listed = {"noderesourcetopologies": topologies, "pods": pods, "nodes": nodes}

    def list(self, path, **_):
        items = self._listed.get(path.rpartition("/")[2], ())
        if isinstance(items, ApiError):
            raise items
        yield from items


def listed(*listings, **more):
    return list_cluster(Listings(*listings, **more))


def topology(name, *free_cpus, cpus=16, free_memory="64Gi", more=(), attributes=None):
    """One zone for each figure of free CPUs. `more` is further resources, as (name, amount)."""

    def resource(resource_name, total, available):
        return {"name": resource_name, "capacity": str(total), "allocatable": str(total), "available": str(available)}

    zones = [
        {
            "name": f"node-{index}",
            "type": "Node",
            "attributes": [{"name": key, "value": value} for key, value in (attributes or {}).items()],
            "resources": [
                resource("cpu", cpus, free),
                *([resource("memory", "64Gi", free_memory)] if free_memory else []),
                *(resource(other, amount, amount) for other, amount in more),
            ],
        }
        for index, free in enumerate(free_cpus)
    ]
    return _object("topology.node.k8s.io/v1alpha2", "NodeResourceTopology", name) | {"zones": zones}


def node(name, labels=None, **spec):
    return _object("v1", "Node", name, labels=labels or {}) | {"spec": spec}


def pod(name, *cpus, memory="1Gi", limits=None, owner="ReplicaSet", annotations=None, **spec):
    """Guaranteed, with one container for each figure of CPUs."""
    containers = [container(f"c{index}", cpu, memory, limits) for index, cpu in enumerate(cpus)]
    owners = [{"apiVersion": "apps/v1", "kind": owner, "name": name, "uid": name, "controller": True}] if owner else []
    annotations = {f"numapin.dev/{key}": value for key, value in (annotations or {}).items()}
    made = _object("v1", "Pod", name, namespace="default", annotations=annotations, ownerReferences=owners)
    return made | {"spec": {"containers": containers, **spec}}


def container(name, cpu, memory="1Gi", limits=None):
    return {
        "name": name,
        "image": "app",
        "resources": {"limits": {"cpu": str(cpu), "memory": memory, **(limits or {})}},
    }


def _object(api_version, kind, name, **metadata):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name, **metadata}}
