import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from numapin.model.workloads import NO_QUOTA, Pinning
from numapin.nri import replies
from numapin.nri.wire import nri_pb2 as wire
from numapin.topology.cpuset import format_cpulist

PINNINGS = [Pinning(0b1110, 1), Pinning(cpus=int("10" * 512, 2)), Pinning(6, 2, NO_QUOTA), Pinning(quota=200_000)]
IDS = st.sampled_from(["a" * 64, "b" * 64, "c", "é" * 32, "d" * 200])


def plainly(container_id, pinning):
    cpu = {"cpus": format_cpulist(pinning.cpus), "mems": format_cpulist(pinning.mems)}
    if pinning.quota:
        cpu["quota"] = {"value": pinning.quota}
    return wire.ContainerUpdate(container_id=container_id, linux={"resources": {"cpu": cpu}}, ignore_failure=True)


@pytest.mark.parametrize(
    ("field", "message"),
    [
        (replies.IN_CREATE_REPLY, wire.CreateContainerResponse),
        (replies.IN_OTHERS, wire.ContainerUpdates),
        (replies.IN_OTHERS, wire.SynchronizeResponse),
    ],
)
@settings(derandomize=True, max_examples=40, deadline=None)
@given(batch=st.lists(st.tuples(IDS, st.sampled_from(PINNINGS)), max_size=8))
def test_joined_updates_are_what_protobuf_would_encode(field, message, batch):
    assert replies.updates(field, batch) == message(update=[plainly(*update) for update in batch]).SerializeToString()


def test_an_adjustment_announces_the_containers_own_cpus():
    adjust = wire.CreateContainerResponse.FromString(
        replies.adjustment(Pinning(0b1110, 0b10, NO_QUOTA), 0b110, 0b10)
    ).adjust
    cpu = adjust.linux.resources.cpu
    assert (cpu.cpus, cpu.mems, cpu.quota.value) == ("1-3", "1", 0)
    assert cpu.HasField("quota")
    assert {variable.key: variable.value for variable in adjust.env} == {"NUMAPIN_CPUS": "1-2", "NUMAPIN_MEMS": "1"}


def test_what_is_not_set_is_not_claimed_from_other_plugins():
    assert replies.adjustment(Pinning()) == b""
    adjust = wire.CreateContainerResponse.FromString(replies.adjustment(Pinning(cpus=1))).adjust
    assert not adjust.linux.resources.cpu.HasField("quota")
    assert not adjust.env
