"""Two pods that run from before the install until after the uninstall, and a record of the cluster without numapin.

`web` is Burstable with no limit, so it runs on all shared CPUs. `db` is Guaranteed with 2 CPUs, and is given 2-3.
"""

import json

from e2e.harness import kernel, node
from e2e.harness.manifests import burstable, guaranteed
from e2e.harness.workloads import Workloads

SHARED = node.ZONES[1] | node.ZONES[2]
DB_CPUS = {2, 3}

KINDS = (
    "clusterrolebindings",
    "clusterroles",
    "configmaps",
    "customresourcedefinitions",
    "daemonsets",
    "deviceclasses",
    "jobs",
    "namespaces",
    "resourceslices",
    "rolebindings",
    "roles",
    "secrets",
    "serviceaccounts",
    "validatingadmissionpolicies",
    "validatingadmissionpolicybindings",
)
RUNTIME_FILES = "find /var/lib/kubelet/plugins* /var/lib/numapin /run/cdi /run/numapin /opt ! -type d || true"


def move_in(cluster):
    """Start them and take the record, once for each cluster."""
    if not _record_file(cluster).exists():
        Workloads(cluster).start(burstable("web"), guaranteed("db", 2))
        _record_file(cluster).write_text(json.dumps(survey(cluster)))


def recorded(cluster):
    return json.loads(_record_file(cluster).read_text())


def survey(cluster):
    objects = cluster.get(",".join(KINDS), "--all-namespaces")["items"]
    the_node = cluster.get("node", node.NAME)
    return {
        "cgroups": {pod: _describe(Workloads(cluster).cgroup(pod)) for pod in ("web", "db")},
        "kernel settings": kernel.settings(cluster.node),
        "files": sorted(cluster.node.sh(RUNTIME_FILES).split()),
        "objects": sorted(f"{o['kind']} {o['metadata'].get('namespace', '')}/{o['metadata']['name']}" for o in objects),
        "node labels": the_node["metadata"]["labels"],
        "node annotations": the_node["metadata"]["annotations"],
        "node capacity": sorted(the_node["status"]["capacity"]),
        "node allocatable": sorted(the_node["status"]["allocatable"]),
    }


def _describe(cgroup):
    return {"cpus": sorted(cgroup.cpus), "mems": sorted(cgroup.mems), "quotas": cgroup.quotas}


def _record_file(cluster):
    return cluster.directory / "before-install.json"
