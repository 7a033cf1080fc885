import pytest

from numapin.errors import InputError
from numapin.kube.pods import read_pod
from numapin.model.workloads import ClaimUse, Qos, Resources, Role


def container(name="app", requests=None, limits=None, **more):
    return {"name": name, "resources": {"requests": requests, "limits": limits}} | more


def pod(*containers, status=None, **spec):
    return read_pod({"metadata": {"name": "p"}, "spec": {"containers": list(containers)} | spec, "status": status})


BOTH = {"cpu": 2, "memory": "1Gi"}


@pytest.mark.parametrize(
    ("containers", "qos"),
    [
        ([container()], Qos.BEST_EFFORT),
        ([container(limits={"example.com/gpu": 1})], Qos.BEST_EFFORT),
        ([container(limits=BOTH)], Qos.GUARANTEED),
        ([container(requests={"cpu": "2000m"}, limits={"cpu": 2.0, "memory": 1 << 30})], Qos.GUARANTEED),
        ([container(limits={"cpu": 2})], Qos.BURSTABLE),
        ([container(requests={"cpu": 1}, limits=BOTH)], Qos.BURSTABLE),
        ([container(limits=BOTH), container("other")], Qos.BURSTABLE),
    ],
)
def test_qos_is_what_the_api_server_would_say(containers, qos):
    assert pod(*containers).qos is qos


def test_a_container_has_its_own_demand():
    limits = BOTH | {"hugepages-2Mi": "8Mi", "hugepages-1Gi": "0"}
    assert pod(container(limits=limits)).containers["app"].resources == Resources(
        2000, 2000, 1 << 30, {2 << 20: 8 << 20}
    )


def test_a_stored_pod_is_read_however_much_it_asks_for():
    spec = {
        "containers": [container(requests={"ephemeral-storage": "1Mi"}, limits=BOTH | {"ephemeral-storage": "10E"})]
    }
    assert read_pod({"metadata": {"resourceVersion": "7"}, "spec": spec}).qos is Qos.GUARANTEED


def test_pod_level_resources_decide_the_qos_and_stay_off_the_containers():
    read = pod(container(), resources={"limits": BOTH})
    assert (read.qos, read.own_resources.cpu_request, read.containers["app"].resources) == (
        Qos.GUARANTEED,
        2000,
        Resources(),
    )


def test_a_pod_level_request_defaults_to_that_of_the_containers():
    read = pod(container(requests={"cpu": 1}), resources={"limits": BOTH})
    assert (read.qos, read.own_resources.cpu_request) == (Qos.BURSTABLE, 1000)


def test_containers_come_in_starting_order_with_their_roles():
    read = pod(container(), initContainers=[container("mesh", restartPolicy="Always"), container("setup")])
    roles = [(name, each.role) for name, each in read.containers.items()]
    assert roles == [("mesh", Role.SIDECAR), ("setup", Role.INIT), ("app", Role.APP)]


@pytest.mark.parametrize(
    ("init", "own", "policy", "exit_code", "finished"),
    [
        (False, {}, "Always", 0, False),
        (False, {}, "OnFailure", 0, True),
        (False, {}, "OnFailure", 1, False),
        (False, {}, "Never", 1, True),
        (False, {"restartPolicy": "Always"}, "Never", 0, False),
        (False, {"restartPolicy": "Never", "restartPolicyRules": [{"action": "Restart"}]}, "Never", 42, False),
        (True, {}, "Always", 0, True),
        (True, {}, "Always", 1, False),
        (True, {"restartPolicy": "Always"}, "Never", 0, False),
    ],
)
def test_a_container_has_finished_only_if_it_cannot_run_again(init, own, policy, exit_code, finished):
    ended = [{"name": "c", "state": {"terminated": {"exitCode": exit_code}}}]
    if init:
        read = pod(
            initContainers=[container("c", **own)], restartPolicy=policy, status={"initContainerStatuses": ended}
        )
    else:
        read = pod(container("c", **own), restartPolicy=policy, status={"containerStatuses": ended})
    assert read.containers["c"].finished is finished


def test_claims_go_by_the_names_of_their_objects():
    uses = [{"name": "named"}, {"name": "made", "request": "cpus"}, {"name": "not-made-yet"}]
    declared = [{"name": "named", "resourceClaimName": "db"}, {"name": "made", "resourceClaimTemplateName": "t"}]
    status = {
        "resourceClaimStatuses": [{"name": "made", "resourceClaimName": "p-made-x1"}],
        "extendedResourceClaimStatus": {
            "resourceClaimName": "implied",
            "requestMappings": [{"containerName": "app", "requestName": "r0"}, {"containerName": "other"}],
        },
    }
    read = pod({"name": "app", "resources": {"claims": uses}}, resourceClaims=declared, status=status)
    assert read.containers["app"].claims == (ClaimUse("db"), ClaimUse("p-made-x1", "cpus"), ClaimUse("implied", "r0"))


@pytest.mark.parametrize(
    ("containers", "message"),
    [
        (["app"], "containers: a list of mappings belongs here"),
        ([{"image": "x"}], "needs a name"),
        ([container(), container()], "a name of its own"),
        ([{"name": "app", "resources": "2"}], 'container "app": resources: a mapping belongs here'),
        ([container(limits={"cpu": "two"})], 'container "app": resources.limits.cpu: "two" is not a quantity'),
        ([container(requests={"cpu": 3}, limits=BOTH)], "resources.requests.cpu is above its limit"),
    ],
)
def test_a_mistake_in_a_manifest_is_located(containers, message):
    with pytest.raises(InputError, match=message):
        pod(*containers)


def asking(name, cpu, memory="1Gi", **more):
    return container(name, requests={"cpu": cpu, "memory": memory}, **more)


SIDECAR = asking("mesh", 1, restartPolicy="Always")


@pytest.mark.parametrize(
    ("spec", "cpus", "gibibytes", "more"),
    [
        ({}, 2, 1, {}),
        ({"initContainers": [asking("setup", 1, "4Gi")]}, 2, 4, {}),
        ({"initContainers": [SIDECAR, asking("setup", 3)]}, 4, 2, {}),
        ({"initContainers": [asking("setup", 3), SIDECAR]}, 3, 2, {}),
        ({"overhead": {"cpu": "1", "memory": "2Gi"}}, 3, 3, {}),
        ({"resources": {"requests": {"memory": "64Gi"}}}, 2, 64, {}),
        ({"resources": {"limits": {"cpu": 8, "memory": "64Gi"}}}, 2, 1, {}),
        ({"resources": {"limits": {"hugepages-2Mi": "4Mi"}}}, 2, 1, {"hugepages-2Mi": 4 << 20}),
        ({"resources": {"requests": {"cpu": 4, "memory": "8Gi"}}, "overhead": {"cpu": "1"}}, 5, 8, {}),
    ],
)
def test_requests_are_what_the_scheduler_books(spec, cpus, gibibytes, more):
    assert pod(asking("app", 2), **spec).requests() == {"cpu": cpus * 1000, "memory": gibibytes << 30} | more


def test_the_overhead_is_not_the_containers_to_use():
    assert pod(asking("app", 2), overhead={"cpu": "1"}).request("cpu") == 2000
