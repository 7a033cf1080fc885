"""Each bad state shows in the list of problems, in the gauge and in an alert."""

import re
import time
from collections import Counter

import pytest
import yaml

from numapin.control.problems import LISTED_KINDS, RECENT_SECONDS, problems_of
from numapin.errors import Refusal
from numapin.host.paths import HostPaths
from numapin.manager.isolation import Way
from numapin.manager.ports import Event, EventKind, Partition, PartitionState
from numapin.model.workloads import Pinning
from numapin.monitor.housekeeping import Housekeeping
from numapin.monitor.monitor import Monitor
from numapin.monitor.noise import CpuGroup, Figures, Member, Tally
from numapin.problems import Problem, ProblemKind
from numapin.topology.cpuset import parse_cpulist
from tests.support.builders import Node, demand
from tests.support.shared import CHECKOUT
from tests.unit.control.test_metrics import parts_of, scraped


def healthy_parts(node, *problems):
    parts = parts_of(node, problems)
    for notice in node.notices:
        parts.journal.add(notice)
    return parts


def shown(parts):
    """The messages by kind, once the gauge is seen to agree."""
    problems = problems_of(parts)
    samples = re.findall(r'numapin_problems\{kind="(.*?)",severity="(.*?)"\} ([1-9]\d*)', scraped(parts))
    assert sorted(samples) == sorted((each.kind, each.severity, str(each.count)) for each in problems)
    return {each.kind: each.message for each in problems}


def problems(node):
    return shown(healthy_parts(node))


def test_a_healthy_node_has_no_problem():
    node = Node()
    node.guaranteed(2), node.guaranteed(3), node.burstable(), node.claim("fast", {1: 2})
    node.restart()
    assert problems(node) == {}


def test_a_refused_container_shows_until_it_is_created():
    node = Node()
    holder, pod = node.guaranteed(10), node.pod("db", cpu=8)
    with pytest.raises(Refusal):
        node.create(pod, "main", demand(8))
    assert problems(node)["refused"].startswith("default/db/main: asked for 8")
    node.delete(holder)
    node.create(pod, "main", demand(8))
    assert problems(node) == {}


def test_a_refused_resize_shows_until_the_container_is_placed_again():
    node = Node()
    database = node.guaranteed(2)
    with pytest.raises(Refusal):
        node.resize(database, 64)
    assert "cannot be resized" in problems(node)["refused"]
    node.resize(database, 4)
    assert problems(node) == {}


def test_a_refused_claim_shows_until_it_is_prepared_or_no_longer_retried(monkeypatch):
    node = Node()
    holder = node.guaranteed(12)
    with pytest.raises(Refusal):
        node.claim("fast", {1: 6})
    parts = healthy_parts(node)
    assert shown(parts)["refused"].startswith("the claim default/fast: ")
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda now=time.time(): now + RECENT_SECONDS + 1)  # noqa: B008
        assert shown(parts) == {}
    node.delete(holder)
    node.claim("fast", {1: 6})
    assert shown(parts) == {}


def test_a_container_that_waits_for_cpus_shows_and_is_late_once_it_has_them():
    node = Node()
    holder = node.guaranteed(10)
    node.unseen(8)
    node.restart()
    assert list(problems(node)) == ["waiting", "starved"]  # its 8 CPUs' worth shares the last 4
    node.delete(holder)
    assert list(problems(node)) == ["late"]


def test_what_observe_mode_would_refuse_is_no_problem():
    node = Node(mode="observe")
    node.guaranteed(64)
    assert problems(node) == {}


def told_of_starving(node):
    return [notice.name for notice in node.notices if "no shared CPU is left" in notice.message]


def test_shared_containers_on_the_reserved_cpus_show():
    node = Node()
    earlier = node.burstable(0)
    node.burstable(0, namespace="kube-system"), node.guaranteed(14)
    later = node.burstable(0)
    assert told_of_starving(node) == [earlier.sandbox.name, later.sandbox.name]
    assert problems(node)["starved"].endswith("since no shared CPU is left (and 1 more)")


def test_the_part_of_the_reserved_cpus_that_the_kubelet_hands_out_starves_nobody_until_it_is_full():
    node = Node(sharedOnReserved="910m")
    node.burstable(0.1), node.guaranteed(14)
    assert (problems(node), told_of_starving(node)) == ({}, [])
    node.burstable(1)
    assert "request 190m more than there is" in problems(node)["starved"]


def test_drift_throttling_ignored_annotations_and_a_failing_monitor_show(tmp_path):
    node = Node()
    database = node.guaranteed(2, {"numapin.dev/whole-core": "require"})
    node.manager.drift_seen(database.id, Pinning(parse_cpulist("0-15")))
    monitor, tally = Monitor(node.manager, HostPaths.under(tmp_path)), Tally(Figures(0, Counter(), 0, 0))
    tally.add(Figures(30, Counter(), 0, 1.5))
    monitor.noise.tallies[CpuGroup(2, frozenset([Member(database.id, "", "", False)]))] = tally
    monitor._errors["DriftWatch.check"] = "KeyError()"
    found = shown(healthy_parts(node, *monitor.problems()))
    assert list(found) == ["monitor", "drift", "throttled", "annotations"]
    assert found["throttled"].endswith("1.50 s in the last 30 s")


@pytest.mark.parametrize("kind", LISTED_KINDS)
def test_what_a_part_reports_shows_with_its_count_and_leaves_the_agent_ready(kind):
    parts = healthy_parts(Node(), *kind.cases("why", None, "another"))
    assert shown(parts) == {kind: "why (and 1 more)"}
    assert "numapin_ready 1.0" in scraped(parts)


def test_an_interrupt_that_is_about_to_move_is_left_to_explain():
    assert shown(healthy_parts(Node(), Problem(ProblemKind.PENDING_INTERRUPTS, "soon"))) == {}


def test_a_narrow_ancestor_shows_once_though_its_event_is_of_drift(tmp_path):
    node = Node()
    database, monitor = node.guaranteed(2), Monitor(node.manager, HostPaths.under(tmp_path))
    monitor.drift.confined = {database.id: "gets less", "stopped": "gets less"}
    node.notices.append(Event(EventKind.DRIFT, "gets less", "default", "db", database.sandbox.uid, "main"))
    found = shown(healthy_parts(node, *monitor.problems()))
    assert list(found) == ["confined"]
    assert found["confined"].endswith("/main gets less")


def test_undeliverable_updates_show_until_the_node_is_released():
    node = Node()
    parts = healthy_parts(node, Problem(ProblemKind.OUTSIDE_A_POD, "no socket"))
    assert shown(parts) == {"outside-a-pod": "no socket"}
    assert "numapin_updates_deliverable 0.0" in scraped(parts)
    node.manager.release()
    assert list(shown(parts)) == ["released"]


def test_a_check_that_fails_for_two_causes_is_one_problem_and_fails_readiness():
    parts = healthy_parts(Node(), *ProblemKind.STORE.cases("no ledger", "no table"))
    assert shown(parts) == {"store": "no ledger"}
    assert "numapin_ready 0.0" in scraped(parts)


@pytest.mark.parametrize(
    ("setting", "way", "state", "kinds"),
    [
        ("off", Way.UPDATES, None, []),
        ("auto", Way.UPDATES, None, ["partition"]),
        ("auto", Way.CGROUPS, None, ["no-partitions"]),
        ("auto", Way.PARTITIONS, PartitionState.VALID, []),
        ("auto", Way.PARTITIONS, PartitionState.IMPOSSIBLE, []),
        ("auto", Way.PARTITIONS, PartitionState.FAILED, ["partition"]),
    ],
)
def test_partitions_that_were_asked_for_and_are_missing_show(setting, way, state, kinds):
    node = Node(isolation={"partitions": setting})
    node.guaranteed(2)
    parts = healthy_parts(node)
    vars(parts.isolation).update(way=way, cause="why", partition=lambda _: state and Partition(state, "root", 2, "why"))
    found = shown(parts)
    assert list(found) == kinds
    assert all(": why" in message for message in found.values())
    assert f'numapin_isolation{{way="{way}"}} 1.0' in scraped(parts)
    assert not state or f'numapin_partitions{{state="{state}"}} 1.0' in scraped(parts)


async def test_an_unreadable_sysfs_shows(tmp_path):
    node = Node()
    housekeeping = Housekeeping(node.manager, None, HostPaths.under(tmp_path), None)
    await housekeeping._follow_machine(survey=True)
    found = shown(healthy_parts(node, *housekeeping.problems()))
    assert found["topology"].startswith("the agent keeps the last known topology: cannot read")


def alerts_for(**labels):
    """Those whose selector of numapin_problems matches the labels."""
    [group] = yaml.safe_load((CHECKOUT / "deploy/helm/numapin/files/alerts.yaml").read_text())["groups"]
    return [
        rule["alert"]
        for rule in group["rules"]
        if rule["expr"].startswith("numapin_problems{")
        and all(
            bool(re.fullmatch(pattern, labels[label])) != operator.startswith("!")
            for label, operator, pattern in re.findall(r'(\w+)(=~|!~|=)"(.*?)"', rule["expr"])
        )
    ]


def test_every_kind_has_an_alert_unless_a_healthy_node_has_it():
    silent = {kind for kind in LISTED_KINDS if not alerts_for(kind=kind, severity=kind.severity)}
    assert silent == {
        "pod-quota",
        "no-partitions",
        "not-mounted",
        "outside-a-pod",
        "unmovable-interrupts",
        "refused",
    }  # NumapinRefusing counts refusals
    assert (
        alerts_for(kind="dra", severity="warning") == alerts_for(kind="pods", severity="warning") == ["NumapinProblem"]
    )


def test_troubleshooting_lists_every_kind():
    text = (CHECKOUT / "docs/troubleshooting.md").read_text()
    listed = re.findall(r"^\| `([a-z-]+)` \| (critical|warning|info) \|", text, re.MULTILINE)
    assert dict(listed) == {kind: kind.severity for kind in LISTED_KINDS}
