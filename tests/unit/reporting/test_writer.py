import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from numapin.kube.client import ApiError
from numapin.placement.capacity import EXCLUSIVE_CPUS
from numapin.placement.node import Measured
from numapin.reporting import extended, writer
from tests.support.api_model import KINDS, NODE, SLICE, TOPOLOGY, Fault, ModelReporting
from tests.support.snapshots import plain, snapshot

HELD = plain("a", "4-5")


def published(*grants, **details):
    reporting = ModelReporting()
    reporting.publish(snapshot(*grants, **details))
    reporting.settle()
    return reporting


def lose_a_write(reporting, kind, state):
    reporting.publish(state)
    reporting.api.faults.append(Fault.DELAY)
    reporting.step(kind)
    assert reporting.api.delayed


def undo_a_change_whose_write_lands_late(kind):
    reporting = published()
    lose_a_write(reporting, kind, snapshot(HELD))
    reporting.publish(snapshot())
    reporting.settle()
    reporting.api.land()
    reporting.check_order()
    reporting.check_current()


@pytest.mark.parametrize("kind", KINDS)
def test_a_write_that_lands_late_is_refused(kind):
    undo_a_change_whose_write_lands_late(kind)


@pytest.mark.parametrize("kind", KINDS)
def test_it_would_land_if_a_timeout_were_taken_for_a_failure(kind, monkeypatch):
    monkeypatch.setattr(ApiError, "outcome_unknown", False)
    with pytest.raises(AssertionError, match="went back"):
        undo_a_change_whose_write_lands_late(kind)


def test_it_would_land_without_preconditions(monkeypatch):
    monkeypatch.setattr(extended, "preconditions", lambda stored: {})
    with pytest.raises(AssertionError, match="went back"):
        undo_a_change_whose_write_lands_late(NODE)


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_process_fences_the_old_one(kind):
    reporting = published()
    lose_a_write(reporting, kind, snapshot(HELD))
    reporting.restart()
    reporting.publish(snapshot())
    reporting.settle()
    assert not reporting.api.land()


def test_withdrawing_fences_a_first_write_that_is_still_on_its_way():
    reporting = ModelReporting()
    lose_a_write(reporting, NODE, snapshot())
    reporting.publish(snapshot(offering=False))
    reporting.settle()
    assert not reporting.api.land()
    assert not writer.is_stamped(reporting.api.objects[NODE]["node1"])


def test_an_older_snapshot_does_not_replace_a_newer_one():
    older, reporting = snapshot(HELD), published()
    reporting.publish(older)
    reporting.settle()
    assert reporting.extended() == {EXCLUSIVE_CPUS: 14}


def test_an_unchanged_object_is_not_written():
    reporting = published(HELD)
    before = len(reporting.api.applied)
    same = snapshot(HELD)
    reporting.publish(same._replace(node=same.node.after(Measured(cores={0: 1.5}))))
    reporting.settle()
    assert len(reporting.api.applied) == before
    assert {writer.version for writer in reporting.writers.values()} == {reporting.queue.newest.version}


def test_a_snapshot_with_the_same_parts_takes_no_step():
    reporting = published(HELD)
    newest, measured = reporting.queue.newest, Measured(memory={0: 1 << 30})
    reporting.publish(newest._replace(version=newest.version + 1, node=newest.node.after(measured)))
    assert [reporting.writers[kind].is_current() for kind in (TOPOLOGY, NODE, SLICE)] == [False, True, True]
    assert reporting.writers[NODE].version == newest.version + 1


def test_extended_resources_wait_for_the_pods():
    reporting = published(HELD, pods=None)
    assert (reporting.extended(), reporting.writers[NODE].version) == ({}, 0)
    assert reporting.topology()


def test_nothing_is_created_for_a_deleted_node():
    reporting = published()
    for objects in reporting.api.objects.values():
        objects.clear()
    reporting.settle()
    assert not any(reporting.api.objects.values())


def test_observing_writes_nothing_and_leaves_other_agents_their_objects():
    reporting = ModelReporting()
    reporting.api.create(TOPOLOGY, {"metadata": {"name": "node1"}, "attributes": [], "zones": []})
    reporting.api.create(SLICE, {"metadata": {"name": "theirs"}, "spec": {"driver": "dra.cpu", "devices": []}})
    reporting.publish(snapshot(offering=False))
    reporting.settle()
    assert [write.method for write in reporting.api.applied] == ["POST", "POST"]


@pytest.mark.parametrize("garbage", ["", "x", "-1", "9" * 5000, "²"])
def test_a_garbled_sequence_number_stops_nothing(garbage):
    reporting = published()
    reporting.api.patch(f"{NODE}/node1", {"metadata": {"annotations": {writer.SEQUENCE: garbage}}})
    reporting.publish(snapshot(HELD))
    reporting.settle()
    assert reporting.extended() == {EXCLUSIVE_CPUS: 12}


STEPS = st.one_of(
    st.tuples(st.just("publish"), st.sampled_from([(), (HELD,), None])),
    st.tuples(st.sampled_from(["step", "step", "watch", "disturb"]), st.sampled_from(KINDS)),
    st.tuples(st.just("fault"), st.sampled_from(Fault)),
    st.tuples(st.sampled_from(["land", "restart"]), st.integers(0, 3)),
)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(STEPS, min_size=15, max_size=40), st.booleans())
def test_no_order_of_faults_takes_an_object_back_or_leaves_it_behind(steps, consumable_capacity):
    reporting = ModelReporting(consumable_capacity=consumable_capacity)
    api = reporting.api
    reporting.publish(snapshot())
    for action, subject in steps:
        if action == "publish":
            reporting.publish(snapshot(*subject or (), offering=subject is not None))
        elif action == "restart":
            reporting.restart()
            reporting.publish(snapshot())
        elif action == "land":
            if subject < len(api.delayed):
                api.land(subject)
        else:
            {"step": reporting.step, "watch": reporting.watch, "disturb": api.disturb, "fault": api.faults.append}[
                action
            ](subject)
        reporting.check_order()
    reporting.settle()
    while api.delayed:
        api.land()
    reporting.settle()
    reporting.check_order()
    reporting.check_current()
