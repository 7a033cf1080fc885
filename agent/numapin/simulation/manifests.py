"""Manifests as the pods that their controllers would make, and the claims and classes that those refer to."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from numapin.errors import InputError, Refusal
from numapin.host.go_yaml import parse_go_yaml
from numapin.kube.client import Json
from numapin.simulation import schema
from numapin.simulation.schema import WithSpec
from numapin.text import printable, quoted
from numapin.validation import validated

MOST_CONTAINERS = 5000

_CONTROLLERS = ("Deployment", "ReplicaSet", "StatefulSet", "DaemonSet", "ReplicationController", "Job")
_KINDS = ("Pod", *_CONTROLLERS, "CronJob", "ResourceClaim", "ResourceClaimTemplate", "DeviceClass")
_GROUPS = ("", "apps", "batch", "resource.k8s.io")
_ROLES_KEYS = {
    "PyTorchJob": "pytorchReplicaSpecs",
    "MPIJob": "mpiReplicaSpecs",
    "TFJob": "tfReplicaSpecs",
    "XGBoostJob": "xgbReplicaSpecs",
    "PaddleJob": "paddleReplicaSpecs",
    "JAXJob": "jaxReplicaSpecs",
}
_CUSTOM_KINDS = {"leaderworkerset.x-k8s.io": ("LeaderWorkerSet",), "kubeflow.org": tuple(_ROLES_KEYS)}


@dataclass(frozen=True, slots=True)
class PodManifest:
    namespace: str
    name: str
    template: schema.PodTemplate

    @property
    def claims(self) -> dict[str, str]:
        """The name of each of its claims, with the template that the claim is made from, or ""."""
        return {self._name_of(each): each.resource_claim_template_name for each in self.template.spec.resource_claims}

    def _name_of(self, claim: schema.PodClaim) -> str:
        return claim.resource_claim_name or f"{self.name}-{claim.name}"

    def to_json(self, uid: str) -> Json:
        """Returns the Pod object, once its claims have been made."""
        made = [
            {"name": each.name, "resourceClaimName": self._name_of(each)} for each in self.template.spec.resource_claims
        ]
        return {
            "metadata": {"uid": uid, "namespace": self.namespace, "name": self.name},
            "spec": self.template.spec.to_json(),
            "status": {"phase": "Running", "resourceClaimStatuses": made},
        }


class Manifests:
    def __init__(self, default_namespace: str) -> None:
        self._default_namespace = default_namespace
        self._sources: dict[tuple[str, str, str], str] = {}
        self._containers = 0
        self.pods: list[PodManifest] = []
        self.claims: dict[tuple[str, str], schema.ClaimSpec] = {}
        """By namespace and name, as are the templates."""
        self.claim_templates: dict[tuple[str, str], schema.ClaimSpec] = {}
        self.classes: dict[str, schema.DeviceClassSpec] = {}
        self.skipped: Counter[str] = Counter()
        """Objects that have no bearing on placement, by kind."""
        self.warnings: list[str] = []

    @property
    def has_objects(self) -> bool:
        return bool(self._sources)

    def claim_spec(self, namespace: str, name: str, template: str) -> schema.ClaimSpec:
        spec = self.claim_templates.get((namespace, template)) if template else self.claims.get((namespace, name))
        if spec is None:
            missing = f"ResourceClaimTemplate {quoted(template)}" if template else f"ResourceClaim {quoted(name)}"
            raise Refusal(f"the pod stays Pending: the manifests have no {missing} in the namespace {namespace}")
        return spec

    def parse(self, data: bytes, source: str) -> list[Any]:
        return parse_go_yaml(data, source, "kubectl", self.warnings.append)

    def add(self, documents: Iterable[Any], source: str) -> None:
        for number, document in enumerate(documents, start=1):
            self._add(document, source, f"{source}, document {number}")

    def _add(self, document: Any, source: str, position: str) -> None:
        if isinstance(document, dict) and str(document.get("kind")).endswith("List") and "items" in document:
            document = _items_of(document, position)
        if isinstance(document, list):
            for index, item in enumerate(document):
                self._add(item, source, f"{position}, items[{index}]")
            return
        header = validated(schema.Header, document, position)
        if self._has_bearing(header, position):
            self._add_object(header, document, source, position)
            return
        self.skipped[printable(header.kind[:80])] += 1
        if header.kind in _KINDS or _may_make_pods(document):
            what = f"the kind {quoted(header.kind)} of {quoted(header.api_version)}"
            self.warnings.append(f"{position} is skipped: {what} is not one that numapin knows")

    @staticmethod
    def _has_bearing(header: schema.Header, position: str) -> bool:
        group = header.api_version.strip().rpartition("/")[0]
        kinds = _KINDS if group in _GROUPS else _CUSTOM_KINDS.get(group, ())
        if header.kind not in kinds and group in _GROUPS and (meant := schema.slip_for(header.kind, kinds)):
            raise InputError(f'{position}: kind: {quoted(header.kind)} is unknown; did you mean "{meant}"?')
        return header.kind in kinds

    def _add_object(self, header: schema.Header, document: Any, source: str, position: str) -> None:
        kind, metadata = header.kind, header.metadata
        name = metadata.name or (metadata.generate_name and f"{metadata.generate_name}{len(self._sources)}")
        if not name:
            raise InputError(f"{position}: metadata.name: this key is required")
        namespace = metadata.namespace or self._default_namespace
        validated(schema.Identity, {"namespace": namespace, "name": name}, position, "metadata")
        where = f"{source}: {kind} {name}"
        if (kind, namespace, name) in self._sources:
            raise InputError(f"{where} is already defined in {self._sources[kind, namespace, name]}; rename one")
        self._sources[kind, namespace, name] = position
        if key := next(_unquoted_metadata(document), None):
            self.warnings.append(f"{where}: kubectl refuses this until the value of {quoted(key)} is put in quotes")

        if kind == "ResourceClaim":
            self.claims[namespace, name] = validated(WithSpec[schema.ClaimSpec], document, where).spec
        elif kind == "ResourceClaimTemplate":
            claim = validated(WithSpec[WithSpec[schema.ClaimSpec]], document, where).spec
            self.claim_templates[namespace, name] = claim.spec
        elif kind == "DeviceClass":
            self.classes[name] = validated(schema.DeviceClass, document, where).spec
        elif kind == "Pod":
            template = validated(schema.PodTemplate, document, where)
            self._count(template, 1, where)
            self.pods.append(PodManifest(namespace, name, template))
        elif kind == "LeaderWorkerSet":
            self._add_groups(
                namespace, name, validated(WithSpec[schema.LeaderWorkerSetSpec], document, where).spec, where
            )
        elif kind in _ROLES_KEYS:
            for role, spec in _roles(_ROLES_KEYS[kind], document, where).items():
                self._add_replicas(namespace, f"{name}-{role}", spec, where)
        else:
            self._add_replicas(namespace, name, _controller_spec(kind, document, where), where)

    def _add_replicas(self, namespace: str, name: str, spec: schema.ControllerSpec, where: str) -> None:
        self._count(spec.template, spec.pods_at_once, where)
        self.pods += (PodManifest(namespace, f"{name}-{n}", spec.template) for n in range(spec.pods_at_once))

    def _add_groups(self, namespace: str, name: str, spec: schema.LeaderWorkerSetSpec, where: str) -> None:
        """A group's size counts its leader, which is like a worker unless it has a template of its own."""
        group = spec.leader_worker_template
        leader, worker = group.leader_template or group.worker_template, group.worker_template
        self._count(leader, spec.replicas, where)
        self._count(worker, spec.replicas * (group.size - 1), where)
        for replica in range(spec.replicas):
            self.pods.append(PodManifest(namespace, f"{name}-{replica}", leader))
            self.pods += (PodManifest(namespace, f"{name}-{replica}-{n}", worker) for n in range(1, group.size))

    def _count(self, template: schema.PodTemplate, replicas: int, where: str) -> None:
        self._containers += replicas * (len(template.spec.containers) + len(template.spec.init_containers))
        if self._containers > MOST_CONTAINERS:
            raise InputError(
                f"{where} brings the containers to {self._containers}, but one node is simulated with at most "
                f"{MOST_CONTAINERS}; lower its replicas"
            )


def _mappings(value: Any) -> Iterator[Json]:
    pending = [value]
    while pending:
        if isinstance(value := pending.pop(), dict):
            yield value
            pending += value.values()
        elif isinstance(value, list):
            pending += value


def _may_make_pods(document: Json) -> bool:
    """Operators keep templates at any depth, or take just the resources of the pods that they make."""
    spec = document.get("spec")
    if isinstance(spec, dict) and not spec.keys().isdisjoint({"template", "jobTemplate", "replicas"}):
        return True
    return any(
        isinstance(part.get("containers"), list) or isinstance(part.get("resources"), dict) for part in _mappings(spec)
    ) and document["kind"] not in ("CustomResourceDefinition", "PersistentVolumeClaim")


def _unquoted_metadata(document: Json) -> Iterator[str]:
    """The keys of labels and annotations whose values are numbers or booleans."""
    for part in _mappings(document):
        for values in (part.get("labels"), part.get("annotations")):
            if isinstance(values, dict):
                yield from (key for key, value in values.items() if isinstance(value, int | float))


def _roles(key: str, document: Any, where: str) -> dict[str, schema.ControllerSpec]:
    written = validated(WithSpec[Json], document, where).spec.get(key)
    if not written:
        raise InputError(f"{where}: spec.{key}: this key is required")
    return validated(dict[schema.Role, schema.ControllerSpec], written, where, f"spec.{key}")


def _controller_spec(kind: str, document: Any, where: str) -> schema.ControllerSpec:
    if kind == "CronJob":
        return validated(WithSpec[schema.CronJobSpec], document, where).spec.job_template.spec
    return validated(WithSpec[schema.ControllerSpec], document, where).spec


def _items_of(listing: dict[str, Any], position: str) -> list[Any]:
    """The API server leaves the kind out of the items of a PodList and its like."""
    items = listing["items"] or []
    if not isinstance(items, list):
        raise InputError(f"{position}: items: it should be a list, not {quoted(items)}")
    kind = listing["kind"].removesuffix("List")
    implied = {"kind": kind, "apiVersion": listing.get("apiVersion")} if kind else {}
    return [implied | item if isinstance(item, dict) else item for item in items]
