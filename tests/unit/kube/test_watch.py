import asyncio
import threading

import pytest

from numapin.backoff import Backoff
from numapin.kube.client import ApiError, Outage
from numapin.kube.watch import Watch


class ScriptedClient:
    """Each list or watch takes the next entry: a list of pages or of events, where an exception is raised."""

    def __init__(self, *script):
        self.script = list(script)
        self.calls = []
        self.outage = Outage()
        self.reached = "1000"
        self.exhausted, self.finished = threading.Event(), threading.Event()

    def pages(self, path, page_size, unread, **query):
        assert page_size == 1, "a later page would miss the server's index"
        return iter([page(self.reached)])

    def stream(self, path, unread, **query):
        return self._next("list")

    def watch(self, path, seconds, on_open, unread, only_metadata, **query):
        on_open()
        return self._next(f"watch from {query['resourceVersion']}")

    def _next(self, call):
        self.calls.append(call)
        if not self.script:
            self.exhausted.set()
            self.finished.wait()
        for entry in self.script.pop(0) if self.script else ():
            if isinstance(entry, Exception):
                raise entry
            yield entry


def thing(name, version="0"):
    return {"metadata": {"name": name, "resourceVersion": version}}


def page(version, *items):
    return {"metadata": {"resourceVersion": version}, "items": list(items)}


def event(kind, stored):
    return {"type": kind, "object": stored}


async def follow(client, read=lambda stored: stored["metadata"]["name"]):
    heard = []
    on = {f"on_{what}": lambda found, what=what: heard.append((what, found)) for what in ("list", "change", "delete")}
    task = asyncio.create_task(Watch(client, "/things", "", read=read, **on).run())
    await asyncio.to_thread(client.exhausted.wait, 30)
    task.cancel()
    await asyncio.wait([task])
    client.finished.set()
    return heard


@pytest.fixture(autouse=True)
def no_delays(monkeypatch):
    monkeypatch.setattr(Backoff, "delay", lambda _: 0)


async def test_pages_make_one_list_and_a_broken_watch_resumes_where_it_was():
    client = ScriptedClient(
        [page("5", thing("a")), page("5", thing("b"))],
        [event("DELETED", thing("a", "6")), event("BOOKMARK", thing("", "9")), ApiError("connection reset")],
        [event("MODIFIED", thing("b", "10"))],
    )
    assert await follow(client) == [("list", ["a", "b"]), ("delete", "a"), ("change", "b")]
    assert client.calls == ["list", "watch from 5", "watch from 9", "watch from 10"]


async def test_an_expired_watch_lists_again_and_half_a_list_is_never_handed_on():
    client = ScriptedClient(
        [page("5", thing("a"))],
        [ApiError("too old", 410)],
        [page("7", thing("b")), ApiError("the continue token has expired", 410)],
        [page("8", thing("b"), thing("c"))],
    )
    assert await follow(client) == [("list", ["a"]), ("list", ["b", "c"])]


async def test_a_server_that_has_gone_back_is_listed_again():
    client = ScriptedClient([page("50", thing("a"), thing("b"))], [ApiError("reset")], [page("9", thing("a"))])
    client.reached = "9"
    assert await follow(client) == [("list", ["a", "b"]), ("list", ["a"])]
    assert client.calls == ["list", "watch from 50", "list", "watch from 9"]


async def test_an_answer_that_is_no_list_is_asked_for_again():
    assert await follow(ScriptedClient([{"status": "ok"}], [page("5", thing("a"))])) == [("list", ["a"])]


async def test_a_malformed_event_ends_neither_the_watch_nor_the_agent():
    client = ScriptedClient([page("5")], [AttributeError("the event's object is null")], [page("6", thing("a"))])
    assert await follow(client) == [("list", []), ("list", ["a"])]


async def test_an_unreadable_object_is_skipped():
    client = ScriptedClient([page("5", thing("1"), thing("odd"), thing("2"))])
    assert await follow(client, lambda stored: int(stored["metadata"]["name"])) == [("list", [1, 2])]
