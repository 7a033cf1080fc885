"""Freed CPUs go to the bound pod of highest priority."""

from dataclasses import replace

import pytest

from numapin.errors import Refusal
from numapin.manager.reconcile import REPLACEMENT_SECONDS
from numapin.placement import Why
from tests.support.builders import Node, demand, pod_object, sandbox, spec

HIGH = 1_000_000


def bind(node, name, cpu, priority=0, **fields):
    """The Pod object alone, as before the kubelet has started the sandbox."""
    pod = sandbox(name, cpu=cpu, **fields)
    node.manager.pod_changed(replace(pod_object(pod, main=spec(cpu)), priority=priority))
    return pod


def start(node, pod):
    node.sandboxes[pod.id] = pod
    return node.create(pod, "main", demand(pod.cpu_request / 1000))


def refusal_of(node, pod):
    with pytest.raises(Refusal) as refusal:
        start(node, pod)
    return refusal.value.reason.kind


def end(node, running):
    node.delete(running)
    node.manager.pod_deleted(running.sandbox.uid)


@pytest.fixture
def node():
    """With 4 CPUs left."""
    node = Node()
    node.claim("most", {0: 6, 1: 4})
    return node


def test_a_replacement_gets_the_cpus_before_a_refused_pod_of_lower_priority(node):
    old, waiting = start(node, bind(node, "old", 4, HIGH)), bind(node, "waiting", 4)
    assert refusal_of(node, waiting) is Why.TOO_FEW_CPUS
    end(node, old)
    assert refusal_of(node, waiting) is Why.KEPT_FOR_PRIORITY
    new = bind(node, "new", 4, HIGH)
    node.now += 10 * REPLACEMENT_SECONDS  # its image is being pulled
    assert refusal_of(node, waiting) is Why.KEPT_FOR_PRIORITY
    assert start(node, new).cpus == old.cpus


def test_the_cpus_are_kept_only_for_a_while_if_no_replacement_comes(node):
    old, waiting = start(node, bind(node, "old", 4, HIGH)), bind(node, "waiting", 4)
    refusal_of(node, waiting)
    end(node, old)
    node.now += REPLACEMENT_SECONDS + 1
    assert start(node, waiting).cpus == old.cpus


def test_a_pod_that_has_not_waited_is_not_held_up_by_one_that_has_ended(node):
    end(node, old := start(node, bind(node, "old", 4, HIGH)))
    assert start(node, bind(node, "fresh", 4)).cpus == old.cpus


def test_only_the_cpus_that_the_other_pod_needs_are_kept(node):
    bind(node, "high", 2, HIGH)
    assert start(node, bind(node, "low", 2)).cpus == "6,14"


def test_a_pod_that_cannot_fit_anyway_holds_up_nobody(node):
    bind(node, "high", 6, HIGH)
    assert start(node, bind(node, "low", 4)).cpus == "6-7,14-15"


def test_a_lower_pod_goes_elsewhere_rather_than_take_the_only_room_of_a_higher_one():
    node = Node()
    high = bind(node, "high", 6, HIGH, annotations={"zones": "0:strict"})
    node.manager.sandbox_started(high)
    assert start(node, bind(node, "low", 2)).cpus == "4,12"
    assert start(node, high).cpus == "1-3,9-11"


def test_running_containers_that_wait_get_freed_cpus_by_priority(node):
    holder = node.guaranteed(4)
    low, high = node.unseen(2), node.unseen(2)
    node.restart()
    for running, priority in ((low, 0), (high, HIGH)):
        node.manager.pod_changed(replace(pod_object(running.sandbox, main=spec(2)), priority=priority))
    node.stop(holder)
    node.manager.sandbox_stopped(holder.sandbox.id)
    node.deliver()
    assert (high.cpus, low.cpus) == ("6,14", "7,15")
