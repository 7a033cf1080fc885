"""The claim that the scheduler makes for a pod whose containers ask for a DeviceClass as an extended resource."""

from dataclasses import replace

from numapin.errors import InputError
from numapin.policy.devices import ANY_DRIVER, EXTENDED_RESOURCE
from numapin.quantity import parse_bytes
from numapin.simulation import schema
from numapin.simulation.manifests import Manifests, PodManifest
from numapin.text import quoted

_IMPLICIT_PREFIX = "deviceclass.resource.kubernetes.io/"
_CLAIM = "extended-resources"
_MOST_REQUESTS = 32


class ExtendedClaimSpec(schema.ClaimSpec):
    """Its counts mean CPUs."""


def add_extended_claims(manifests: Manifests) -> None:
    classes = {spec.extended_resource_name: name for name, spec in manifests.classes.items()}
    classes.setdefault(EXTENDED_RESOURCE, ANY_DRIVER)
    manifests.pods = [_with_claim(manifest, classes, manifests) for manifest in manifests.pods]


def _with_claim(manifest: PodManifest, classes: dict[str, str], manifests: Manifests) -> PodManifest:
    spec = manifest.template.spec
    requests: list[schema.DeviceRequest] = []
    changed = []
    # From the last container on, because a plain init container reuses a later one's request if that is large enough.
    for number, container in reversed(list(enumerate((*spec.init_containers, *spec.containers)))):
        may_reuse = number < len(spec.init_containers) and container.restart_policy != "Always"
        resources, named = container.resources, list[schema.ClaimReference]()
        for resource, amount in sorted((resources.limits | resources.requests).items()):
            name = resource.removeprefix(_IMPLICIT_PREFIX) if _IMPLICIT_PREFIX in resource else classes.get(resource)
            if not (name and (count := parse_bytes(amount))):
                continue
            request = _reusable(requests, name, count) if may_reuse else None
            if request is None:
                exactly = schema.Alternative.model_construct(device_class_name=name, count=count)
                request = schema.DeviceRequest(name=f"container-{number}-request-{len(named)}", exactly=exactly)
                requests.append(request)
            named.append(schema.ClaimReference(name=_CLAIM, request=request.name))
        if named:
            resources = resources.model_copy(update={"claims": (*resources.claims, *named)})
        changed.append(container.model_copy(update={"resources": resources}) if named else container)
    if not requests:
        return manifest
    if len(requests) > _MOST_REQUESTS:
        raise InputError(
            f"pod {quoted(manifest.name)} asks for DRA extended resources more than {_MOST_REQUESTS} times"
        )
    claim = schema.PodClaim.model_construct(name=_CLAIM, resource_claim_name=f"{manifest.name}-{_CLAIM}")
    devices = schema.Devices(requests=tuple(reversed(requests)))
    manifests.claims[manifest.namespace, claim.resource_claim_name] = ExtendedClaimSpec(devices=devices)
    changed.reverse()
    update = {
        "init_containers": tuple(changed[: len(spec.init_containers)]),
        "containers": tuple(changed[len(spec.init_containers) :]),
        "resource_claims": (*spec.resource_claims, claim),
    }
    return replace(manifest, template=manifest.template.model_copy(update={"spec": spec.model_copy(update=update)}))


def _reusable(requests: list[schema.DeviceRequest], device_class: str, count: int) -> schema.DeviceRequest | None:
    for request in reversed(requests):
        if request.exactly and request.exactly.device_class_name == device_class and request.exactly.count >= count:
            return request
    return None
