"""The objects that scenarios create."""

import yaml

from e2e.harness.cache import CHECKOUT
from e2e.harness.images import BUSYBOX

DPDK_EXAMPLE = CHECKOUT / "examples" / "dpdk.yaml"
FIRST_CPUS = "grep Cpus_allowed_list /proc/self/status; trap 'exit 0' TERM; sleep 1d & wait"
TAKE_HUGEPAGES = "fallocate -l 67108864 /dev/hugepages/pool; trap 'exit 0' TERM; sleep 1d & wait"


def pod(name, resources=None, *, script=None, annotations=None, **container):
    main = {"name": "main", "image": BUSYBOX, "resources": resources or {}, **container}
    if script:
        main["command"] = ["sh", "-c", script]
    spec = {
        "containers": [main],
        "terminationGracePeriodSeconds": 1,
        # No scenario needs these, and they are slow to set up under emulation.
        "automountServiceAccountToken": False,
        "hostNetwork": True,
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "annotations": annotations or {}},
        "spec": spec,
    }


def guaranteed(name, cpus, **options):
    return pod(name, {"limits": {"cpu": cpus, "memory": "96Mi"}}, **options)


def burstable(name, limit=None, **options):
    return pod(name, {"requests": {"cpu": "10m"}, "limits": {"cpu": limit} if limit else {}}, **options)


def with_containers(manifest, **resources):
    """The pod with one container for each of these names, which differ only in their resources."""
    (main,) = manifest["spec"]["containers"]
    containers = [main | {"name": name, "resources": each} for name, each in resources.items()]
    return manifest | {"spec": manifest["spec"] | {"containers": containers}}


def deployment(pod):
    name = pod["metadata"]["name"]
    metadata = {"labels": {"app": name}, "annotations": pod["metadata"]["annotations"]}
    template = {"metadata": metadata, "spec": pod["spec"]}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": name},
        "spec": {"selector": {"matchLabels": {"app": name}}, "template": template},
    }


def dpdk_example():
    """As shipped, but for the image and the NIC: the node has no SR-IOV device."""
    example = yaml.safe_load(DPDK_EXAMPLE.read_text())
    (container,) = example["spec"]["containers"]
    container |= {"image": BUSYBOX, "command": ["sh", "-c", TAKE_HUGEPAGES]}
    container["resources"]["limits"].pop("intel.com/sriov_dpdk", None)
    example["metadata"]["annotations"].pop("numapin.dev/near-device", None)
    return example


def claim(name, zone, **amount):
    """A ResourceClaim on one NUMA node, for `capacity=...` or `count=...`."""
    on_zone = {"cel": {"expression": f'device.attributes["resource.kubernetes.io"].numaNode == {zone}'}}
    request = {"name": "cpus", "exactly": {"deviceClassName": "cpu.numapin.dev", "selectors": [on_zone], **amount}}
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaim",
        "metadata": {"name": name},
        "spec": {"devices": {"requests": [request]}},
    }


def cpu_claim(name, zone, cpus):
    return claim(name, zone, capacity={"requests": {"cpu": cpus}})


def claimant(name, **options):
    """A pod that uses the claim of the same name."""
    manifest = pod(name, {"claims": [{"name": "cpus"}]}, **options)
    manifest["spec"]["resourceClaims"] = [{"name": "cpus", "resourceClaimName": name}]
    return manifest
