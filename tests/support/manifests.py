"""Manifests for `numapin simulate`, and a way to run them."""

import json

from tests.support.cli import run_json

NUMA_NODE = 'device.attributes["resource.kubernetes.io"].numaNode'


def container(name="main", cpu=None, claims=(), **more):
    limits = {"cpu": cpu, "memory": "1Gi"} if cpu else {}
    return {"name": name, "resources": {"limits": limits, "claims": list(claims)}, **more}


def pod(name, *containers, annotations=None, **spec):
    metadata = {"name": name, "annotations": annotations}
    return {"kind": "Pod", "metadata": metadata, "spec": {"containers": list(containers or [container()]), **spec}}


def ask(cpu=None, where=None, device_class="cpu.numapin.dev", **more):
    capacity = {"capacity": {"requests": {"cpu": cpu}}} if cpu else {}
    selectors = [{"cel": {"expression": where}}] if where else []
    return {"deviceClassName": device_class, "selectors": selectors, **capacity, **more}


def claim(name, *asks, **devices):
    requests = [
        {"name": f"r{number}", "firstAvailable" if isinstance(asked, list) else "exactly": asked}
        for number, asked in enumerate(asks)
    ]
    return {"kind": "ResourceClaim", "metadata": {"name": name}, "spec": {"devices": {"requests": requests, **devices}}}


def user(name, *claims):
    sources = [{"name": each, "resourceClaimName": each} for each in claims]
    return pod(name, container(claims=[{"name": each} for each in claims]), resourceClaims=sources)


def simulate(*objects, options=("--example-machine",)):
    return run_json("simulate", *options, "-", stdin=json.dumps(objects))


def placed(*objects, **options):
    """By "pod/container", the CPUs or else the error. On the example machine, 0 and 8 are reserved."""
    rows = simulate(*objects, **options)["containers"]
    return {f"{row['pod']}/{row['container']}": row["error"] or row["cpus"] for row in rows}
