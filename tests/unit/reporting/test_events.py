import asyncio

import pytest

from numapin.backoff import Backoff
from numapin.kube.client import ApiError
from numapin.manager.ports import Event, EventKind
from numapin.reporting import events
from numapin.reporting.events import MOST_PER_SUBJECT, MOST_WAITING, WINDOW_SECONDS, EventSender
from tests.support.shared import CHECKOUT


class Recorder:
    def __init__(self, *statuses):
        self.statuses = list(statuses)
        self.attempts = []

    def create(self, path, event):
        self.attempts.append(event)
        if self.statuses:
            raise ApiError("no", self.statuses.pop(0))


def refusal(message="no room", pod="db"):
    return Event(EventKind.REFUSED, message, "team", pod, f"uid-{pod}", "app")


async def drain(sender, client):
    """Returns the attempts made for the notices so far."""
    sender.notice(refusal(pod="last"))
    task = asyncio.create_task(sender.run())
    while not client.attempts or client.attempts[-1]["involvedObject"]["name"] != "last":
        await asyncio.sleep(0.001)
    task.cancel()
    return client.attempts[:-1]


@pytest.fixture(autouse=True)
def no_delays(monkeypatch):
    monkeypatch.setattr(events, "PAUSE_SECONDS", 0)
    monkeypatch.setattr(Backoff, "delay", lambda _: 0)


async def test_a_notice_is_sent_later_as_short_and_inert_text():
    sender = EventSender(client := Recorder(), "node1")
    sender.notice(refusal("\x1b[2J" + "x" * 5000))
    assert client.attempts == []
    (event,) = await drain(sender, client)
    assert (event["type"], event["reason"], len(event["message"])) == ("Warning", "PinningRefused", 1024)
    assert event["message"].isprintable()
    assert event["involvedObject"]["fieldPath"] == "spec.containers{app}"


async def test_a_repeat_is_sent_only_in_the_next_window():
    times = iter([0, 1, WINDOW_SECONDS + 1, WINDOW_SECONDS + 2])
    sender = EventSender(client := Recorder(), "node1", clock=lambda: next(times))
    for _ in range(3):
        sender.notice(refusal())
    assert len(await drain(sender, client)) == 2


async def test_a_noisy_pod_crowds_out_no_other():
    sender = EventSender(client := Recorder(), "node1")
    sender.notice(refusal(pod="quiet"))
    for number in range(1000):
        sender.notice(refusal(str(number)))
    names = [event["involvedObject"]["name"] for event in await drain(sender, client)]
    assert names == ["quiet"] + ["db"] * MOST_PER_SUBJECT


async def test_a_full_queue_drops_its_oldest():
    sender = EventSender(client := Recorder(), "node1")
    for number in range(MOST_WAITING + 10):
        sender.notice(refusal(pod=f"p{number}"))
    names = [event["involvedObject"]["name"] for event in await drain(sender, client)]
    assert names == [f"p{number}" for number in range(11, MOST_WAITING + 10)]


@pytest.mark.parametrize(("statuses", "attempts"), [((0, 409), 2), ((429, 503), 3), ((403,), 1), ((500,) * 5, 5)])
async def test_passing_failures_are_retried_under_one_name(statuses, attempts):
    sender = EventSender(client := Recorder(*statuses), "node1")
    sender.notice(refusal())
    names = [event["metadata"]["name"] for event in await drain(sender, client)]
    assert (len(names), len(set(names))) == (attempts, 1)


def test_the_manual_lists_every_reason():
    manual = (CHECKOUT / "docs/troubleshooting.md").read_text()
    assert [kind for kind in EventKind if f"| `{kind.value}` |" not in manual] == []
