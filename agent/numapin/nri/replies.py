"""The manager's pinnings as NRI messages.

One exclusive grant updates hundreds of containers, nearly all to the same few pinnings. Protobuf messages can be
joined as bytes, so each pinning is encoded once and a run of updates is one join of their ids.
"""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import groupby
from operator import itemgetter

from numapin.host.cpusets import PARTITION
from numapin.nri.reading import CPUS_VARIABLE, MEMS_VARIABLE
from numapin.nri.wire import nri_pb2 as wire
from numapin.policy.workloads import Pinning
from numapin.topology.cpuset import format_cpulist

# The field that holds the updates:
IN_CREATE_REPLY = wire.CreateContainerResponse.UPDATE_FIELD_NUMBER
IN_OTHERS = wire.ContainerUpdates.UPDATE_FIELD_NUMBER

_ID, _PINNING = itemgetter(0), itemgetter(1)


@lru_cache(maxsize=256)
def adjustment(pinning: Pinning, announced_cpus: int = 0, partition: str = "") -> bytes:
    """The start of a CreateContainer reply. Updates may be appended to it."""
    reply = wire.CreateContainerResponse()
    if any(pinning):
        _fill(reply.adjust.linux.resources.cpu, pinning)
    if partition:
        reply.adjust.linux.resources.unified[PARTITION] = partition
    if announced_cpus:
        reply.adjust.env.add(key=CPUS_VARIABLE, value=format_cpulist(announced_cpus))
        if pinning.mems:
            reply.adjust.env.add(key=MEMS_VARIABLE, value=format_cpulist(pinning.mems))
    return reply.SerializeToString()


def updates(field: int, batch: Iterable[tuple[str, Pinning]], partitions: Mapping[str, str] | None = None) -> bytes:
    """`partitions` has their types by container id. Those go last, when the pod's other containers are off the CPUs."""
    parts: list[bytes] = []
    last: list[bytes] = []
    if partitions:
        batch = list(batch)
        for container_id, pinning in batch:
            if kind := partitions.get(container_id):
                before, after = _around_id(field, len(encoded := container_id.encode()), pinning, kind)
                last += (before, encoded, after)
        batch = [each for each in batch if each[0] not in partitions]
    for pinning, run in groupby(batch, _PINNING):
        for id_length, ids in groupby(map(str.encode, map(_ID, run)), len):
            before, after = _around_id(field, id_length, pinning)
            parts += (before, (after + before).join(ids), after)
    return b"".join(parts + last)


@lru_cache(maxsize=256)
def _around_id(field: int, id_length: int, pinning: Pinning, partition: str = "") -> tuple[bytes, bytes]:
    """The bytes of one update before its container's id, and those after it."""
    # Without ignore_failure, CRI-O fails the whole operation when one of the containers has just gone.
    update = wire.ContainerUpdate(ignore_failure=True)
    _fill(update.linux.resources.cpu, pinning)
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
    if pinning.quota:
        cpu.quota.value = pinning.quota
