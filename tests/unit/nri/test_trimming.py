import random

import pytest

from numapin.config.annotations import MOST_ANNOTATIONS, read_annotations
from numapin.model.workloads import Qos
from numapin.nri import marks, reading
from numapin.nri.trimming import MOST_LABELS, trimmed
from numapin.nri.wire import nri_pb2 as wire

JUNK = {f"k{number:x}": "" for number in range(30_000)}
OURS = {"numapin.dev/zones": "1", "cpu.preserve.resource-policy.nri.io": "true", "cpu-quota.crio.io": "disable"}


def after_trimming(label_keys=(), **fields):
    payload = trimmed(
        wire.EventRequest(**fields).SerializeToString(), reading.WANTED._replace(label_keys=lambda: label_keys)
    )
    return wire.EventRequest.FromString(payload)


def test_only_what_numapin_reads_is_left_of_a_pod():
    pod = {"id": "s", "name": "db", "labels": {"app": "db"}, "linux": {"cgroup_parent": "/kubepods/pod1"}}
    found = after_trimming(pod=pod | {"annotations": JUNK | OURS | {"note": "numapin.dev/pool"}})
    assert found.pod == wire.PodSandbox(**pod, annotations=OURS)


@pytest.mark.parametrize("seed", range(5))
def test_a_value_that_looks_like_an_annotation_is_not_taken_for_one(seed):
    forged = wire.PodSandbox(annotations={"numapin.dev/pool": "reserved"}).SerializeToString().decode()
    rng = random.Random(seed)
    annotations = {f"k{number}": forged * rng.choice([0, 0, 1, 30]) for number in range(800)}
    assert after_trimming(pod={"annotations": annotations | OURS}).pod.annotations == OURS


def test_a_pod_with_too_many_of_ours_is_still_told_so_and_keeps_its_rules():
    annotations = {f"numapin.dev/{key}": "x" for key in JUNK} | {"numapin.dev/zones": "1"}
    kept = reading.read_sandbox(after_trimming(pod={"annotations": annotations}).pod).annotations
    assert (len(kept), kept["numapin.dev/zones"]) == (MOST_ANNOTATIONS + 2, "1")
    assert "annotations are ignored" in read_annotations(kept).complaints[0]


def test_a_long_value_is_cut_but_stays_too_long():
    pod = wire.PodSandbox(annotations={"numapin.dev/pool": "shared" + " " * 200_000, "other": "x"})
    kept = reading.read_sandbox(pod).annotations
    assert sum(map(len, kept.values())) == 129
    assert "at most 128 characters" in read_annotations(kept).complaints[0]


def test_an_interrupt_affinity_may_be_longer_than_other_values():
    annotations = {"irq-affinity.resource-policy.nri.io": "x" * 1024}
    assert reading.read_sandbox(after_trimming(pod={"annotations": JUNK | annotations}).pod).annotations == annotations


def test_of_too_many_labels_those_that_rules_look_at_are_kept():
    most = {f"example.com/label-{number}": "x" for number in range(MOST_LABELS)}
    assert after_trimming(pod={"labels": most}).pod.labels == most
    assert after_trimming(["app", "k1"], pod={"labels": JUNK | {"app": "db"}}).pod.labels == {"app": "db", "k1": ""}


def test_a_container_keeps_its_marks_and_the_last_of_our_variables():
    forged = [b"NUMAPIN_CLAIM_%d=%s" % (number, b"x" * 1000) for number in range(500)]
    env = [*(key.encode() + b"=" for key in JUNK), *forged, b"NUMAPIN_CLAIM_a=token", b"NUMAPIN_CPUS=1-2"]
    linux = {"resources": {"cpu": {"cpus": "1-2"}}}
    container = {"id": "c", "env": env, "annotations": JUNK | {marks.ANSWERED: "c"}, "linux": linux}
    found = after_trimming(container=container, linux_resources=linux["resources"])
    assert (found.container.annotations, len(found.container.env)) == ({marks.ANSWERED: "c"}, reading.MOST_VARIABLES)
    read = reading.read_container(found.container, Qos.GUARANTEED, None)
    assert (read.claim_tokens[-1], read.announced_cpus, read.current.cpus) == ("token", 0b110, 0b110)
    assert (max(map(len, read.claim_tokens)), found.linux_resources.cpu.cpus) == (64, "1-2")


def test_the_other_requests_keep_their_own_fields():
    pod, container = {"id": "s", "annotations": JUNK}, {"id": "c", "annotations": JUNK}
    part = wire.SynchronizeRequest(pods=[pod, {"id": "t"}], containers=[container], more=True).SerializeToString()
    assert wire.SynchronizeRequest.FromString(trimmed(part, reading.WANTED)) == wire.SynchronizeRequest(
        pods=[{"id": "s"}, {"id": "t"}], containers=[{"id": "c"}], more=True
    )
    change = wire.StateChangeRequest(event=wire.STOP_CONTAINER, pod=pod, container=container).SerializeToString()
    assert wire.StateChangeRequest.FromString(
        trimmed(change, reading.WANTED, state_change=True)
    ) == wire.StateChangeRequest(event=wire.STOP_CONTAINER, pod={"id": "s"}, container={"id": "c"})


@pytest.mark.parametrize("period", [1000, 33_333, 100_000, 1_000_000])
def test_a_limit_is_read_exactly_at_any_period(period):
    for millis in (1000, 1001, 2500, 256_000, 300_000, 1_000_000):
        cpu = {"quota": {"value": millis * period // 1000}, "period": {"value": period}}
        cpu["shares"] = {"value": min(millis * 1024 // 1000, 262_144)}
        assert reading.read_demand(wire.LinuxResources(cpu=cpu), Qos.GUARANTEED)[:2] == (millis, millis)
