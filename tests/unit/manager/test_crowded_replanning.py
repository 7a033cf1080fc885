"""On a crowded node, ordinary containers follow a new plan a few at a time. The outcome is the same."""

from dataclasses import replace
from unittest.mock import patch

import pytest

from numapin.config.file import read_config
from numapin.errors import InputError
from numapin.manager import reconcile
from numapin.model.reasons import Why
from numapin.topology.cpuset import parse_cpulist
from numapin.topology.example import two_socket
from tests.support.builders import Node


def reserve(cpus):
    return lambda manager: manager.reconfigure(read_config({"reservedCPUs": cpus}))


def unplug(cpus):
    whole = two_socket()
    return lambda manager: manager.machine_changed(replace(whole, online=whole.online & ~parse_cpulist(cpus)).layout())


def crowded():
    node = Node(reservedCPUs="0,8")
    running = [node.guaranteed(2), node.burstable(annotations={"zones": "1"}), node.burstable(namespace="kube-system")]
    return node, running + [node.burstable(0.03, limit=number % 2) for number in range(300)]


def outcome(node, running):
    desired = [node.manager.container(each.id).desired for each in running]
    return desired, node.manager.node.pools.requests, node.manager.ledger.exclusive


@pytest.mark.parametrize(
    ("change", "owner_is_touched"),
    [
        (reserve("0,8,7,15"), False),
        (reserve("0"), False),
        (unplug("7"), False),
        (unplug("1,9"), True),
        (unplug("9"), True),
    ],
)
def test_every_container_has_its_new_cpus_at_once_though_few_were_placed_again(change, owner_is_touched):
    (node, running), (slow, its_running) = crowded(), crowded()
    with patch("numapin.manager.manager.to_carry", return_value=None):
        change(slow.manager)
    with patch.object(reconcile, "reallocate", wraps=reconcile.reallocate) as reallocate:
        change(node.manager)
    assert len(reallocate.call_args.args[1]) == 6 + owner_is_touched
    assert outcome(node, running) == outcome(slow, its_running)
    assert [node.manager.catch_up() for _ in range(20)] == [*[True] * 19, False]
    assert outcome(node, running) == outcome(slow, its_running)
    for each in running:
        node.manager.sandbox_stopped(each.sandbox.id)
    assert node.manager.node.pools.requests == 0


def test_an_owner_hears_that_its_core_has_gained_a_thread():
    node = Node(reservedCPUs="0,8")
    unplug("9-15")(node.manager)
    owner = node.guaranteed(2)
    for _ in range(150):
        node.burstable(0.01)
    unplug("")(node.manager)
    [note] = node.manager.container(owner.id).allocation.decision.unmet
    assert note.kind is Why.SPLIT_CORE


def test_a_reservation_must_leave_room_for_the_carried_containers_too():
    with pytest.raises(InputError, match="but shared containers request 9"):
        reserve("0,8,5-7,13-15")(crowded()[0].manager)
