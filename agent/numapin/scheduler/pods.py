"""What the scheduler keeps of a Pod. There is one for every pod of the cluster, so replicas share most of it."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from hashlib import blake2b
from typing import NamedTuple
from weakref import WeakValueDictionary

from numapin.cluster.needs import Needs, read_needs
from numapin.errors import InputError
from numapin.kube.client import Json
from numapin.kube.fields import section, sections, text
from numapin.policy.workloads import Qos
from numapin.text import quoted

UNREAD = ("env", "args", "command", "volumeMounts")
MOST_CONTAINERS = 64  # each is a dry run on every node, while other pods wait
ROOM_MADE = "numapin.dev/RoomMade"
_MOST_RECENT_SPECS = 2048
_CLAIM_STATUSES = ("resourceClaimStatuses", "extendedResourceClaimStatus")
_MIRROR = "kubernetes.io/config.mirror"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


class Preference(Enum):
    """What a pod's spec would like of its node. The tightest fit must not override that."""

    NONE = auto()
    SPREAD = auto()
    """A soft spread or anti-affinity, which most nodes satisfy."""
    SOME_NODES = auto()
    """A preferred node or pod affinity, which may point at any one node."""


@dataclass(frozen=True, eq=False)
class Demand:
    """What a node's policy is asked about. Replicas share one."""

    needs: Needs
    key: str
    """Equal for pods that every node answers alike."""
    unlabelled_key: str
    """Equal for pods that a node answers alike if its configuration selects no pods by label."""
    may_be_exclusive: bool
    """By its own requests or claims. A node's pools may give any pod CPUs, and so these two do not hold there."""
    takes_nothing: bool

    @property
    def may_be_refused(self) -> bool:
        """By a node with no rules and no pools, which refuses a container on shared CPUs only for an annotation."""
        return self.may_be_exclusive or bool(self.needs.template.annotations)


class ClusterPod(NamedTuple):
    """Equal values mean that nothing of interest has changed."""

    uid: str
    namespace: str
    name: str
    demand: Demand
    node: str = ""
    """Empty until it is bound."""
    uid_on_node: str = ""
    """The uid that the runtime shows, which differs for a static pod."""
    claims: tuple[str, ...] = ()
    """The names of its ResourceClaims."""
    preference: Preference = Preference.NONE
    binds_slowly: bool = False
    """Its bind may wait for volumes or devices."""
    phase: str = "Pending"
    priority: int = 0
    terminating: bool = False
    scheduler_name: str = ""
    controller: str = ""
    """The kind of the object that would replace it."""
    controller_uid: str = ""
    may_preempt: bool = True
    room: str = ""
    """The message of its condition ROOM_MADE."""
    created: str = ""
    bound_at: str = ""
    unschedulable: str = ""
    """The scheduler's message, while it finds no node."""
    container_errors: tuple[str, ...] = ()
    """The messages of its containers that cannot be created."""
    movable: bool = False
    unchecked: tuple[str, ...] = ()
    """What bears on where it can run, and numapin does not see."""

    @property
    def needs(self) -> Needs:
        return self.demand.needs


class _Spec(NamedTuple):
    """What stays the same while a pod is bound and starts."""

    demand: Demand
    claims: tuple[str, ...]
    preference: Preference
    binds_slowly: bool
    movable: bool
    unchecked: tuple[str, ...]


_demands: WeakValueDictionary[str, Demand] = WeakValueDictionary()
_recent_specs: dict[bytes, _Spec] = {}


def read_cluster_pod(document: Json) -> ClusterPod:
    """Raises InputError."""
    metadata, spec, status = (section(document, key) for key in ("metadata", "spec", "status"))
    read = _spec_of(metadata, spec, status)
    namespace, name = text(metadata, "namespace", "default"), text(metadata, "name")
    uid = text(metadata, "uid", f"{namespace}/{name}")
    conditions = {text(each, "type"): each for each in sections(status, "conditions")}
    scheduled = conditions.get("PodScheduled", {})
    is_scheduled = scheduled.get("status") == "True"
    controller = next((owner for owner in sections(metadata, "ownerReferences") if owner.get("controller")), {})
    return ClusterPod(
        uid,
        namespace,
        name,
        read.demand,
        node=text(spec, "nodeName"),
        uid_on_node=text(section(metadata, "annotations"), _MIRROR, uid),
        claims=read.claims,
        preference=read.preference,
        binds_slowly=read.binds_slowly,
        phase=text(status, "phase", "Pending"),
        priority=read.demand.needs.template.pod.priority,
        terminating="deletionTimestamp" in metadata,
        scheduler_name=text(spec, "schedulerName"),
        controller=text(controller, "kind"),
        controller_uid=text(controller, "uid"),
        may_preempt=spec.get("preemptionPolicy") != "Never",
        room=text(conditions.get(ROOM_MADE, {}), "message"),
        created=text(metadata, "creationTimestamp"),
        bound_at=text(scheduled, "lastTransitionTime") if is_scheduled else "",
        unschedulable="" if is_scheduled else text(scheduled, "message"),
        container_errors=_container_errors(status),
        movable=read.movable,
        unchecked=read.unchecked,
    )


def _spec_of(metadata: Json, spec: Json, status: Json) -> _Spec:
    """A pod comes five times or more within seconds: to filter, to prioritize, and in the watch as it starts."""
    steady = {
        "metadata": {key: metadata[key] for key in ("namespace", "labels", "annotations") if key in metadata}
        | {key: "" for key in ("resourceVersion", "deletionTimestamp") if key in metadata},
        "spec": {key: value for key, value in spec.items() if key != "nodeName"},
        # A pod-level request counts only once the status shows it.
        "status": status if spec.get("resources") else {key: status[key] for key in _CLAIM_STATUSES if key in status},
    }
    key = blake2b(repr(steady).encode()).digest()  # a spec may have megabytes
    if (read := _recent_specs.get(key)) is None:
        if len(_recent_specs) >= _MOST_RECENT_SPECS:
            _recent_specs.clear()
        _recent_specs[key] = read = _read_spec(steady)
    return read


def _read_spec(document: Json) -> _Spec:
    spec = document["spec"]
    _check(document["metadata"], spec)
    read, claims = read_needs(document), _claim_names(spec, document["status"])
    has_volumes = any(each.keys() & {"persistentVolumeClaim", "ephemeral"} for each in sections(spec, "volumes"))
    demand = _demand_of(read.needs, bool(claims))
    return _Spec(demand, claims, _preference(spec), has_volumes or bool(claims), read.movable, read.unchecked)


def _check(metadata: Json, spec: Json) -> None:
    count = len(sections(spec, "initContainers")) + len(sections(spec, "containers"))
    if not 0 < count <= MOST_CONTAINERS:
        raise InputError(f"it has {count} containers, and a pod with 1 to {MOST_CONTAINERS} can be steered")
    for parent, key in ((metadata, "labels"), (metadata, "annotations"), (spec, "nodeSelector")):
        for name, value in section(parent, key).items():
            if not isinstance(value, str):
                raise InputError(f"{key}: text belongs under {quoted(name)}, not {quoted(value)}")


def _demand_of(needs: Needs, has_claims: bool) -> Demand:
    identity = repr((needs, has_claims))
    if demand := _demands.get(identity):
        return demand
    template, pod = needs.template, needs.template.pod
    has_whole_cpus = any(each.resources.cpu_request >= 1000 for each in pod.containers.values())
    has_hugepages = any(each.resources.hugepages for each in pod.containers.values())
    _demands[identity] = demand = Demand(
        needs,
        key=repr(template),
        unlabelled_key=repr(replace(template, labels={})),
        may_be_exclusive=has_claims or (has_whole_cpus and pod.qos is Qos.GUARANTEED),
        takes_nothing=pod.qos is Qos.BEST_EFFORT and not (has_claims or has_hugepages),
    )
    return demand


def _claim_names(spec: Json, status: Json) -> tuple[str, ...]:
    entries = sections(spec, "resourceClaims") + sections(status, "resourceClaimStatuses")
    entries.append(section(status, "extendedResourceClaimStatus"))
    return tuple(dict.fromkeys(name for entry in entries if (name := text(entry, "resourceClaimName"))))


def _preference(spec: Json) -> Preference:
    stated = {kind for kind in section(spec, "affinity") if section(spec, "affinity", kind).get(_PREFERRED)}
    if stated - {"podAntiAffinity"}:
        return Preference.SOME_NODES
    spreads = (each.get("whenUnsatisfiable") for each in sections(spec, "topologySpreadConstraints"))
    return Preference.SPREAD if stated or "ScheduleAnyway" in spreads else Preference.NONE


def _container_errors(status: Json) -> tuple[str, ...]:
    reported = sections(status, "initContainerStatuses") + sections(status, "containerStatuses")
    waits = (section(each, "state", "waiting") for each in reported)
    return tuple(text(wait, "message") for wait in waits if wait.get("reason") == "CreateContainerError")
