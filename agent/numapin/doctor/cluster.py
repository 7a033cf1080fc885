"""Checks of the API server: what it serves, who may do what, and whether it admits the agent's pods.

Helm reports success even if it does not admit them. Only dry runs are sent, so nothing is stored in the cluster.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus

from numapin.doctor.findings import Check, Finding
from numapin.kube.client import ApiError, Json, KubeClient

DRA = Check("dra")
FEATURE_GATE = Check("feature-gate")
CRD = Check("crd")
RBAC = Check("rbac")
GUARD = Check("guard")

_DRA_API = "/apis/resource.k8s.io/v1"
_TOPOLOGY_GROUP = "topology.node.k8s.io"
_REVIEWS = "/apis/authorization.k8s.io/v1"

Rights = tuple[tuple[str, str, str], ...]
"""API group, resource, and verbs separated by blanks."""

AGENT_RIGHTS: Rights = (
    ("", "nodes", "get list watch"),
    ("", "nodes/status", "patch"),
    ("", "pods", "list watch"),
    ("", "events", "create"),
    (_TOPOLOGY_GROUP, "noderesourcetopologies", "get list watch create update delete"),
    ("resource.k8s.io", "resourceslices", "list watch create update delete"),
    ("resource.k8s.io", "resourceclaims", "get"),
    ("resource.k8s.io", "resourceclaims/status", "patch update"),
)
_INSTALLER_RIGHTS: Rights = (
    ("admissionregistration.k8s.io", "validatingadmissionpolicies", "create"),
    ("apiextensions.k8s.io", "customresourcedefinitions", "create"),
    ("rbac.authorization.k8s.io", "clusterroles", "create"),
    ("rbac.authorization.k8s.io", "clusterrolebindings", "create"),
    ("resource.k8s.io", "deviceclasses", "create"),
)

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


@dataclass(frozen=True, slots=True)
class Installation:
    namespace: str
    service_account: str
    config_map: str | None
    template: Json = field(default_factory=dict)
    """Of the agent's pods."""

    @property
    def host_paths(self) -> set[str]:
        volumes = self.template["spec"].get("volumes", ())
        return {volume["hostPath"]["path"].rstrip("/") for volume in volumes if "hostPath" in volume}

    @property
    def state_dir(self) -> str | None:
        volumes = self.template["spec"].get("volumes", ())
        return next((each.get("hostPath", {}).get("path") for each in volumes if each["name"] == "state"), None)

    @property
    def has_selinux_type(self) -> bool:
        contexts = (each.get("securityContext", {}) for each in self.template["spec"]["containers"])
        return any(context.get("privileged") or context.get("seLinuxOptions") for context in contexts)


def find_installations(client: KubeClient, namespace: str | None) -> list[Installation]:
    scope = f"namespaces/{namespace}/" if namespace else ""
    installations = []
    for daemon_set in client.list(f"/apis/apps/v1/{scope}daemonsets", labelSelector="app.kubernetes.io/name=numapin"):
        if _is_guard(daemon_set["spec"]["template"]):
            continue
        spec = daemon_set["spec"]["template"]["spec"]
        config_maps = (volume["configMap"].get("name") for volume in spec.get("volumes", ()) if "configMap" in volume)
        account = spec.get("serviceAccountName", "default")
        found_in, template = daemon_set["metadata"]["namespace"], daemon_set["spec"]["template"]
        installations.append(Installation(found_in, account, next(config_maps, None), template))
    return installations


def _is_guard(pod: Json) -> bool:
    labels = pod["metadata"].get("labels", {})
    return (labels.get("app.kubernetes.io/name"), labels.get("app.kubernetes.io/component")) == ("numapin", "guard")


def check_guard(installation: Installation, pods: Iterable[Json]) -> Iterator[Finding]:
    """A node without a guard's pod gets no finding, since the chart can leave the guard out."""
    guards = [pod for pod in pods if _is_guard(pod) and pod["metadata"]["namespace"] == installation.namespace]
    conditions = [each for pod in guards for each in pod.get("status", {}).get("conditions", ())]
    if any((each["type"], each["status"]) == ("Ready", "True") for each in conditions):
        yield GUARD.ok("its pod is ready")
    elif guards:
        yield GUARD.warning(
            "its pod is not ready, so a container that starts while the agent is away may run on all CPUs",
            f"see `kubectl describe pod -n {installation.namespace} {guards[0]['metadata']['name']}`",
        )


def unanswered(check: Check, error: ApiError, right: str) -> Finding:
    if error.status == HTTPStatus.FORBIDDEN:
        return check.unknown(f"you may not {right}", "ask for that right, or have an administrator run this check")
    return check.unknown(str(error), "try again once the API server is well")


def check_dra(client: KubeClient, node_name: str) -> Iterator[Finding]:
    if client.find(_DRA_API) is None:
        yield DRA.failed(
            "the API server does not serve resource.k8s.io/v1",
            "upgrade to Kubernetes 1.34 or later, and leave that API and the gate DynamicResourceAllocation on",
        )
        return
    yield DRA.ok("the API server serves resource.k8s.io/v1")
    try:
        divisible = _keeps_consumable_capacity(client, node_name)
    except ApiError as error:
        yield unanswered(FEATURE_GATE, error, "create resourceslices, a dry run of which shows DRAConsumableCapacity")
        return
    if divisible:
        yield FEATURE_GATE.ok("DRAConsumableCapacity is on")
    else:
        yield FEATURE_GATE.warning(
            "DRAConsumableCapacity is off, so claims must ask for a count of cores; one for a capacity stays Pending",
            "pass --feature-gates=DRAConsumableCapacity=true to the API server, the scheduler and the kubelets, "
            "or upgrade to Kubernetes 1.36; then change the claims, and set dra.deviceShape: numa",
        )


def _keeps_consumable_capacity(client: KubeClient, node_name: str) -> bool:
    """The server drops the fields of a gate that is off."""
    spec = {
        "driver": "cpu.numapin.dev",
        "nodeName": node_name,
        "pool": {"name": node_name, "resourceSliceCount": 1},
        "devices": [{"name": "probe", "allowMultipleAllocations": True}],
    }
    probe = {"metadata": {"generateName": "numapin-doctor-"}, "spec": spec}
    kept = client.create(f"{_DRA_API}/resourceslices", probe, dryRun="All")
    return bool(kept["spec"]["devices"][0].get("allowMultipleAllocations"))


def check_crd(client: KubeClient, installed: bool) -> Finding:
    fix = "run `kubectl apply -f` on the chart's crds/ directory; Helm never updates a CRD"
    served = client.find(f"/apis/{_TOPOLOGY_GROUP}/v1alpha2")
    if served and any(resource["name"] == "noderesourcetopologies" for resource in served["resources"]):
        return CRD.ok("NodeResourceTopology v1alpha2 is served")
    if client.find(f"/apis/{_TOPOLOGY_GROUP}"):
        return CRD.failed("the cluster's NodeResourceTopology CRD lacks v1alpha2", fix)
    if installed:
        return CRD.failed("the NodeResourceTopology CRD is missing", fix)
    return CRD.ok("the chart will install the NodeResourceTopology CRD")


def check_agent_rights(client: KubeClient, installation: Installation) -> Finding:
    namespace, account = installation.namespace, installation.service_account
    subject = {
        "user": f"system:serviceaccount:{namespace}:{account}",
        "groups": ["system:authenticated", "system:serviceaccounts", f"system:serviceaccounts:{namespace}"],
    }
    try:
        missing = missing_rights(client, "subjectaccessreviews", subject, AGENT_RIGHTS)
    except ApiError as error:
        return unanswered(RBAC, error, "create subjectaccessreviews, which show the agent's rights")
    if missing:
        return RBAC.failed(
            f"the service account {namespace}/{account} may not {missing}",
            "run `helm upgrade`, which restores the chart's ClusterRole and its binding",
        )
    return RBAC.ok(f"the service account {namespace}/{account} has the rights that the agent needs")


def check_installer_rights(client: KubeClient) -> Finding:
    if missing := missing_rights(client, "selfsubjectaccessreviews", {}, _INSTALLER_RIGHTS):
        return RBAC.warning(f"you may not {missing}", "have a cluster administrator install the chart")
    return RBAC.ok("you may create the chart's cluster-wide objects")


def missing_rights(client: KubeClient, review: str, subject: Json, rights: Rights) -> str:
    """In words; empty if nothing is."""

    def allowed(group: str, resource: str, verb: str) -> bool:
        resource, _, subresource = resource.partition("/")
        attributes = {"group": group, "resource": resource, "subresource": subresource, "verb": verb}
        answer = client.create(f"{_REVIEWS}/{review}", {"spec": subject | {"resourceAttributes": attributes}})
        return bool(answer["status"]["allowed"])

    return "; ".join(
        f"{', '.join(denied)} {resource}"
        for group, resource, verbs in rights
        if (denied := [verb for verb in verbs.split() if not allowed(group, resource, verb)])
    )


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
