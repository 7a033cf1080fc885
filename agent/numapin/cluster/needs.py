"""What a pod needs of a node and of its zones. Where a node publishes only zones, default settings are assumed."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from numapin.kube.client import Json
from numapin.kube.fields import section, sections, text
from numapin.kube.pods import read_pod
from numapin.placement.eligibility import Pool, eligibility
from numapin.placement.hints import EVERY_NODE
from numapin.policy.affinity import read_rules
from numapin.policy.annotations import is_read, read_annotations
from numapin.policy.capacity import EXTENDED_RESOURCES
from numapin.policy.config import Config
from numapin.policy.guarantees import Level
from numapin.policy.options import OFF, Options
from numapin.policy.workloads import Pod, PodContainer, Role, Sandbox
from numapin.quantity import format_bytes

CPU = "cpu"
MEMORY = "memory"
ISOLATED = "isolated cpu"
NEARNESS = "nearness to its devices"
DEFAULTS = Config()
_REPLICA_LABELS = ("statefulset.kubernetes.io/pod-name", "apps.kubernetes.io/pod-index")

Amounts = tuple[tuple[str, int], ...]
"""By resource: millicores for CPUs, whole units otherwise."""


class ContainerNeeds(NamedTuple):
    room: Amounts
    """What must be free in one zone."""
    takes: Amounts
    """What is then lost to the pod's later containers: nothing for an init container, and no shared CPU."""


class Toleration(NamedTuple):
    key: str
    operator: str
    value: str
    effect: str


@dataclass(frozen=True)
class Template:
    """What a node's policy is asked about. It has no name, so a workload's replicas have equal ones."""

    pod: Pod = field(hash=False)
    labels: Mapping[str, str] = field(hash=False)
    annotations: Mapping[str, str] = field(hash=False)


class Needs(NamedTuple):
    """Equal for the replicas of a workload."""

    requests: Amounts
    containers: tuple[ContainerNeeds, ...]
    """In the order in which they start."""
    one_zone: bool
    allowed_zones: int
    node_selector: tuple[tuple[str, str], ...]
    tolerations: tuple[Toleration, ...]
    template: Template


class PodNeeds(NamedTuple):
    name: str
    """With its namespace."""
    needs: Needs
    movable: bool
    """It has exclusive CPUs, and lets its agent move them to another zone."""
    unchecked: tuple[str, ...]
    """What else bears on where it can run."""
    partner_rules: tuple[str, ...]
    """Its strict rules about other pods, which zone counts cannot check."""
    complaints: tuple[str, ...]


def read_needs(document: Json) -> PodNeeds:
    pod, spec = read_pod(document), section(document, "spec")
    annotations = section(document, "metadata", "annotations")
    options = read_annotations(annotations)
    rules, complaints = read_rules(pod.namespace, {}, annotations, (), EVERY_NODE)
    needs = Needs(
        requests=_amounts(pod.requests()),
        containers=tuple(_container_needs(pod, each, options.of(name)) for name, each in pod.containers.items()),
        one_zone=options.default.same_node is Level.REQUIRE,
        allowed_zones=next((rule.nodes for rule in rules.annotated if rule.priorities and rule.strict), EVERY_NODE),
        node_selector=tuple(sorted(section(spec, "nodeSelector").items())),
        tolerations=tuple(
            Toleration(*(text(each, key) for key in Toleration._fields)) for each in sections(spec, "tolerations")
        ),
        template=Template(
            replace(pod, uid="", name="", phase="Pending", containers=_unstarted(pod)),
            {
                key: value
                for key, value in section(document, "metadata", "labels").items()
                if key not in _REPLICA_LABELS
            },
            {key: value for key, value in annotations.items() if is_read(key)},
        ),
    )
    partner_rules = tuple(rule.title for rule in rules.annotated if rule.strict and not rule.priorities)
    devices = [NEARNESS] if any(_asks_for_nearness(options.of(name)) for name in pod.containers) else []
    unchecked = (*_unchecked(spec), *devices)
    movable = options.default.movable and _has_only_cpus_and_memory(needs, spec) and not partner_rules
    name = f"{pod.namespace}/{pod.name}"
    return PodNeeds(name, needs, movable, unchecked, partner_rules, (*options.complaints, *complaints))


def is_device(resource: str) -> bool:
    return "/" in resource and resource not in EXTENDED_RESOURCES


def _asks_for_nearness(options: Options) -> bool:
    return bool(options.device) or options.near_device not in (None, OFF)


def _unstarted(pod: Pod) -> dict[str, PodContainer]:
    return {name: replace(each, finished=False) if each.finished else each for name, each in pod.containers.items()}


def _container_needs(pod: Pod, container: PodContainer, options: Options) -> ContainerNeeds:
    resources = container.resources
    sandbox = Sandbox("", pod.uid, pod.namespace, pod.name, pod.qos)
    pool = eligibility(sandbox, resources.cpu_request, options, DEFAULTS).pool
    takes = {f"hugepages-{format_bytes(size)}": amount for size, amount in resources.hugepages.items()}
    if pool is Pool.EXCLUSIVE:
        takes[ISOLATED if options.isolated is Level.REQUIRE else CPU] = resources.cpu_request // 1000 * 1000
        takes[MEMORY] = resources.memory_limit
    takes |= {name: amount for name, amount in container.requests.items() if is_device(name)}
    shares = {CPU: resources.cpu_limit or resources.cpu_request} if pool is Pool.SHARED else {}
    return ContainerNeeds(_amounts(takes | shares), () if container.role is Role.INIT else _amounts(takes))


def _has_only_cpus_and_memory(needs: Needs, spec: Json) -> bool:
    taken = {resource for container in needs.containers for resource, _ in container.takes}
    devices = [resource for resource, _ in needs.requests if is_device(resource)]
    return CPU in taken and taken <= {CPU, MEMORY} and not devices and not spec.get("resourceClaims")


def _amounts(by_resource: dict[str, int]) -> Amounts:
    return tuple(sorted((resource, amount) for resource, amount in by_resource.items() if amount))


def _unchecked(spec: Json) -> Iterator[str]:
    if spec.get("resourceClaims"):
        yield "its claims"
    affinities = (section(spec, "affinity", kind) for kind in section(spec, "affinity"))
    if any("requiredDuringSchedulingIgnoredDuringExecution" in kind for kind in affinities):
        yield "its required affinity"
    if any(each.get("whenUnsatisfiable") == "DoNotSchedule" for each in sections(spec, "topologySpreadConstraints")):
        yield "its topology spread constraints"
    if any(volume.keys() & {"persistentVolumeClaim", "hostPath"} for volume in sections(spec, "volumes")):
        yield "its volumes"
