"""The annotations by which the agent and the guard tell each other who answered for a container."""

from numapin.nri.wire import nri_pb2 as wire

ANSWERED = "numapin.dev/answered"
"""Its value is the container's id. CRI-O copies a pod's annotations to its containers, but no pod knows that id."""
GUARD_CPUS = "numapin.dev/guard-cpus"
"""The cpuset that the guard gave."""
CREATED_WITH = "numapin.dev/created-with"
"""The names of the policies that it was given, with commas."""
QUOTA_LIFTED = "numapin.dev/quota-lifted"
"""It was created with a quota of 0 in place of the kubelet's."""


def answered(container_id: str) -> bytes:
    """Part of a CreateContainer reply. Protobuf merges it with the adjustment that it is joined to."""
    reply = wire.CreateContainerResponse()
    reply.adjust.annotations[ANSWERED] = container_id
    return reply.SerializeToString()


def lift_quota(adjustment: wire.ContainerAdjustment) -> None:
    """For a container that is being created. `quotas` says why it is not done with -1."""
    adjustment.linux.resources.cpu.quota.SetInParent()
    adjustment.annotations[QUOTA_LIFTED] = "true"


def created_with(container: wire.Container) -> tuple[str, ...]:
    names = container.annotations.get(CREATED_WITH)
    return tuple(names[:128].split(",")) if names else ()


def is_answered(container: wire.Container) -> bool:
    return container.annotations.get(ANSWERED) == container.id


def has_guards_cpuset(container: wire.Container) -> bool:
    """False again once the agent has given the container other CPUs."""
    return container.annotations.get(GUARD_CPUS) == container.linux.resources.cpu.cpus
