"""Whether the cluster admits the agent's pods. Helm reports success even if it does not. Only dry runs are sent."""

from collections.abc import Iterator
from contextlib import suppress
from http import HTTPStatus

from numapin.doctor.cluster import Installation
from numapin.doctor.findings import Check, Finding
from numapin.kube.client import ApiError, Json, KubeClient

ADMISSION = Check("admission")

_NAMESPACES = "/api/v1/namespaces"
_ENFORCE = "pod-security.kubernetes.io/enforce"
_POD_SECURITY = "violates PodSecurity"
# The user lacks the right to ask; the quota is too new to have been counted.
_NO_VERDICT = ("cannot create resource", "status unknown for quota")
_WITH_A_HOST_PATH = {
    "containers": [{"name": "agent", "image": "numapin"}],
    "volumes": [{"name": "sys", "hostPath": {"path": "/sys"}}],
}


def check_installed_pods(client: KubeClient, installation: Installation) -> Iterator[Finding]:
    namespace = installation.namespace
    refusal = _refusal(client, namespace, installation.template)
    if refusal is None:
        yield ADMISSION.ok("the agent's pods are admitted")
    elif _POD_SECURITY in str(refusal):
        yield ADMISSION.failed(f"Pod Security admits no agent into {namespace}", f"run `{_labelling(namespace)}`")
    elif "insufficient quota to match these scopes" in str(refusal):
        yield ADMISSION.failed(
            f"the cluster admits the agent's priority class only with a ResourceQuota for it in {namespace}",
            "run `helm upgrade` with priorityQuota.enabled=true",
        )
    elif _is_verdict(refusal):
        yield ADMISSION.warning(f"a pod like the agent's is refused: {refusal}", f"exempt {namespace} from that rule")


def check_namespace(client: KubeClient, namespace: str) -> Iterator[Finding]:
    """Before the install. A new namespace gets the cluster's default level, which one without a label shows."""
    with suppress(ApiError):
        exists = client.find(f"{_NAMESPACES}/{namespace}") is not None
        if not exists and _ENFORCE in client.get(f"{_NAMESPACES}/default")["metadata"].get("labels", {}):
            return
        if _POD_SECURITY in str(_refusal(client, namespace if exists else "default", {"spec": _WITH_A_HOST_PATH})):
            creation = "" if exists else f"`kubectl create namespace {namespace}` and "
            yield ADMISSION.warning(
                f"Pod Security would admit no agent into {namespace}",
                f"before the install, run {creation}`{_labelling(namespace)}`",
            )


def _refusal(client: KubeClient, namespace: str, template: Json) -> ApiError | None:
    pod = template | {"metadata": template.get("metadata", {}) | {"generateName": "numapin-doctor-"}}
    try:
        client.create(f"{_NAMESPACES}/{namespace}/pods", pod, dryRun="All")
    except ApiError as error:
        return error
    return None


def _is_verdict(refusal: ApiError) -> bool:
    denials = HTTPStatus.BAD_REQUEST, HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY
    return refusal.status in denials and not any(text in str(refusal) for text in _NO_VERDICT)


def _labelling(namespace: str) -> str:
    return f"kubectl label --overwrite namespace {namespace} {_ENFORCE}=privileged"
