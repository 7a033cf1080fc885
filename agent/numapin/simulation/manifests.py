"""Manifests as the pods that their controllers would make, and the claims and classes that those refer to."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from numapin.errors import InputError, Refusal
from numapin.kube.client import Json
from numapin.simulation import schema
from numapin.text import printable, quoted
from numapin.validation import validated

MOST_CONTAINERS = 5000

_CONTROLLERS = ("Deployment", "ReplicaSet", "StatefulSet", "DaemonSet", "ReplicationController", "Job")
_KINDS = ("Pod", *_CONTROLLERS, "CronJob", "ResourceClaim", "ResourceClaimTemplate", "DeviceClass")
_GROUPS = ("", "apps", "batch", "resource.k8s.io")


@dataclass(frozen=True, slots=True)
class PodManifest:
    namespace: str
    name: str
    template: schema.PodTemplate

    @property
    def claims(self) -> tuple[schema.PodClaim, ...]:
        return self.template.spec.resource_claims

    def claim_name(self, claim: schema.PodClaim) -> str:
        return claim.resource_claim_name or f"{self.name}-{claim.name}"

    def to_json(self, uid: str) -> Json:
        """The Pod object, once its claims have been made."""
        made = [{"name": claim.name, "resourceClaimName": self.claim_name(claim)} for claim in self.claims]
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
        if header.api_version.strip().rpartition("/")[0] not in _GROUPS:
            return False
        if header.kind not in _KINDS and (meant := schema.slip_for(header.kind, _KINDS)):
            raise InputError(f'{position}: kind: {quoted(header.kind)} is unknown; did you mean "{meant}"?')
        return header.kind in _KINDS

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

        if kind == "ResourceClaim":
            self.claims[namespace, name] = validated(schema.ResourceClaim, document, where).spec
        elif kind == "ResourceClaimTemplate":
            self.claim_templates[namespace, name] = validated(schema.ResourceClaimTemplate, document, where).spec.spec
        elif kind == "DeviceClass":
            self.classes[name] = validated(schema.DeviceClass, document, where).spec
        elif kind == "Pod":
            template = validated(schema.PodTemplate, document, where)
            self._count(template, 1, where)
            self.pods.append(PodManifest(namespace, name, template))
        else:
            spec = _controller_spec(kind, document, where)
            self._count(spec.template, spec.pods_at_once, where)
            self.pods += (PodManifest(namespace, f"{name}-{n}", spec.template) for n in range(spec.pods_at_once))

    def _count(self, template: schema.PodTemplate, replicas: int, where: str) -> None:
        self._containers += replicas * (len(template.spec.containers) + len(template.spec.init_containers))
        if self._containers > MOST_CONTAINERS:
            raise InputError(
                f"{where} brings the containers to {self._containers}, but one node is simulated with at most "
                f"{MOST_CONTAINERS}; lower its replicas"
            )


def _may_make_pods(document: Json) -> bool:
    spec = document.get("spec")
    return isinstance(spec, dict) and not spec.keys().isdisjoint({"containers", "template", "jobTemplate"})


def _controller_spec(kind: str, document: Any, where: str) -> schema.ControllerSpec:
    if kind == "CronJob":
        return validated(schema.CronJob, document, where).spec.job_template.spec
    return validated(schema.Controller, document, where).spec


def _items_of(listing: dict[str, Any], position: str) -> list[Any]:
    """The API server leaves the kind out of the items of a PodList and its like."""
    items = listing["items"] or []
    if not isinstance(items, list):
        raise InputError(f"{position}: items: it should be a list, not {quoted(items)}")
    kind = listing["kind"].removesuffix("List")
    implied = {"kind": kind, "apiVersion": listing.get("apiVersion")} if kind else {}
    return [implied | item if isinstance(item, dict) else item for item in items]
