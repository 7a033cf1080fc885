"""The manager's pinnings as NRI messages.

One exclusive grant updates hundreds of containers, nearly all to the same few pinnings. Protobuf messages can be
joined as bytes, so each pinning is encoded once and a run of updates is one join of their ids.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from itertools import groupby
from operator import itemgetter

from numapin.host.cpusets import PARTITION
from numapin.nri import marks
from numapin.nri.quotas import Quota
from numapin.nri.reading import CPUS_VARIABLE, MEMS_VARIABLE
from numapin.nri.wire import nri_pb2 as wire
from numapin.policy.workloads import NO_QUOTA, Pinning
from numapin.topology.cpuset import format_cpulist

# The field that holds the updates:
IN_CREATE_REPLY = wire.CreateContainerResponse.UPDATE_FIELD_NUMBER
IN_OTHERS = wire.ContainerUpdates.UPDATE_FIELD_NUMBER

_ID, _PINNING = itemgetter(0), itemgetter(1)


@lru_cache(maxsize=256)
def adjustment(pinning: Pinning, announced_cpus: int = 0, announced_mems: int = 0, partition: str = "") -> bytes:
    """The start of a CreateContainer reply. Updates may be appended to it."""
    reply = wire.CreateContainerResponse()
    if any(pinning):
        _fill(reply.adjust.linux.resources.cpu, pinning)
    if pinning.quota == NO_QUOTA:
        marks.lift_quota(reply.adjust)
    elif pinning.quota:
        reply.adjust.linux.resources.cpu.quota.value = pinning.quota
    if partition:
        reply.adjust.linux.resources.unified[PARTITION] = partition
    if announced_cpus:
        reply.adjust.env.add(key=CPUS_VARIABLE, value=format_cpulist(announced_cpus))
    if announced_mems:
        reply.adjust.env.add(key=MEMS_VARIABLE, value=format_cpulist(announced_mems))
    return reply.SerializeToString()


def updates(
    field: int,
    batch: Iterable[tuple[str, Pinning]],
    partitions: Mapping[str, str] | None = None,
    quota_of: Callable[[str, Pinning], Quota] = lambda _id, pinning: Quota(pinning.quota),
) -> bytes:
    """`partitions` has their types by container id. Those go last, when the pod's other containers are off the CPUs."""

    def single(container_id: str, pinning: Pinning, partition: str = "") -> bytes:
        quota = quota_of(container_id, pinning) if pinning.quota else None
        before, after = _around_id(field, len(encoded := container_id.encode()), pinning, quota, partition)
        return before + encoded + after

    parts: list[bytes] = []
    last: list[bytes] = []
    if partitions:
        batch = list(batch)
        last = [single(*each, partitions[each[0]]) for each in batch if each[0] in partitions]
        batch = [each for each in batch if each[0] not in partitions]
    for pinning, run in groupby(batch, _PINNING):
        if pinning.quota:
            parts += (single(*each) for each in run)
            continue
        for id_length, ids in groupby(map(str.encode, map(_ID, run)), len):
            before, after = _around_id(field, id_length, pinning)
            parts += (before, (after + before).join(ids), after)
    return b"".join(parts + last)


@lru_cache(maxsize=256)
def _around_id(
    field: int, id_length: int, pinning: Pinning, quota: Quota | None = None, partition: str = ""
) -> tuple[bytes, bytes]:
    """The bytes of one update before its container's id, and those after it."""
    # Without ignore_failure, CRI-O fails the whole operation when one of the containers has just gone.
    update = wire.ContainerUpdate(ignore_failure=True)
    _fill(cpu := update.linux.resources.cpu, pinning)
    if quota is not None:
        cpu.quota.value = quota.value
        if quota.period:
            cpu.period.value = quota.period
    if partition:
        update.linux.resources.unified[PARTITION] = partition
    after = update.SerializeToString()
    update.container_id = "x" * id_length
    carrier = wire.CreateContainerResponse if field == IN_CREATE_REPLY else wire.ContainerUpdates
    whole = carrier(update=[update]).SerializeToString()
    return whole[: -id_length - len(after)], after


def _fill(cpu: wire.LinuxCPU, pinning: Pinning) -> None:
    cpu.cpus = format_cpulist(pinning.cpus)
    cpu.mems = format_cpulist(pinning.mems)
