"""The HTTP side: the requests and replies of kube-scheduler's four verbs, the probes and the metrics."""

import asyncio
import contextlib
import json
import logging
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from http import HTTPStatus
from typing import NamedTuple

from aiohttp import web
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from numapin.cluster.pods import UNREAD, ClusterPod, read_cluster_pod
from numapin.cluster.preemption import Candidate
from numapin.errors import InputError, Refusal
from numapin.extender.steering import Extender, Filtered
from numapin.extender.watches import Watches
from numapin.kube.client import ApiError, Json, KubeClient
from numapin.kube.fields import section, sections, text
from numapin.kube.parsing import parse
from numapin.quantity import format_bytes
from numapin.text import OBJECT_NAME, quoted

log = logging.getLogger(__name__)

MOST_NODES = 100_000

LARGEST_REQUEST = 16 << 20
_BIND_WAIT_SECONDS = 0.05
_DUE_BIND_WAIT_SECONDS = 0.5  # on a busy machine, even a bind that waits for nothing can be late
_START_WAIT_SECONDS = 0.8
_PARALLEL_BINDS = 8
_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1)


class Question(NamedTuple):
    """A request to filter or to prioritize."""

    pod: ClusterPod
    names: list[str]
    nodes: list[Json] | None
    """The Node objects, which a scheduler sends unless `nodeCacheCapable` is set."""

    def filter_reply(self, filtered: Filtered) -> Json:
        if self.nodes is None:
            return {"NodeNames": filtered.passed, "FailedNodes": filtered.refused}
        by_name = dict(zip(self.names, self.nodes, strict=True))
        return {"Nodes": {"items": [by_name[name] for name in filtered.passed]}, "FailedNodes": filtered.refused}


class BindRequest(NamedTuple):
    name: str
    namespace: str
    uid: str
    node: str

    @property
    def path(self) -> str:
        return f"/api/v1/namespaces/{self.namespace}/pods/{self.name}/binding"

    @property
    def binding(self) -> Json:
        """With the uid, the API server binds no later pod of the same name."""
        metadata = {"name": self.name, "namespace": self.namespace, "uid": self.uid}
        return {
            "apiVersion": "v1",
            "kind": "Binding",
            "metadata": metadata,
            "target": {"kind": "Node", "name": self.node},
        }


@lru_cache(maxsize=1)  # where every node has passed, prioritize gets the same request as filter
def read_question(body: bytes) -> Question:
    """Raises InputError."""
    request = _parsed(body)
    pod = _read_pod(request)
    names, nodes = request.get("NodeNames"), None
    if names is None:
        if request.get("Nodes") is None:
            raise InputError("either NodeNames or Nodes is required")
        nodes = sections(section(request, "Nodes"), "items")
        names = [text(section(node, "metadata"), "name") for node in nodes]
    if not isinstance(names, list) or not {*map(type, names)} <= {str}:
        raise InputError(f"NodeNames: a list of names belongs here, not {quoted(names)}")
    if len(names) > MOST_NODES:
        raise InputError(f"the request has {len(names)} nodes, and the limit is {MOST_NODES}")
    return Question(pod, names, nodes)


def read_preemption(body: bytes) -> tuple[ClusterPod, dict[str, Candidate]]:
    """Raises InputError. Without `nodeCacheCapable`, the victims are whole Pod objects."""
    request = _parsed(body)
    pod, candidates = _read_pod(request), {}
    offered = section(request, "NodeNameToMetaVictims") or section(request, "NodeNameToVictims")
    for name in offered:
        victims, violations = (
            sections(section(offered, name), "Pods"),
            section(offered, name).get("NumPDBViolations", 0),
        )
        if not isinstance(violations, int):
            raise InputError(f"NumPDBViolations: a number belongs here, not {quoted(violations)}")
        uids = frozenset(text(each, "UID") or text(section(each, "metadata"), "uid") for each in victims)
        candidates[name] = Candidate(uids, violations)
    return pod, candidates


def preemption_reply(candidates: Mapping[str, Candidate]) -> Json:
    by_node = {
        name: {"Pods": [{"UID": uid} for uid in sorted(victims)], "NumPDBViolations": violations}
        for name, (victims, violations) in candidates.items()
    }
    return {"NodeNameToMetaVictims": by_node}


def read_bind_request(body: bytes) -> BindRequest:
    """Raises InputError."""
    request = _parsed(body)
    values = {key: text(request, key) for key in ("PodName", "PodNamespace", "PodUID", "Node")}
    for key, value in values.items():
        if not value:
            raise InputError(f"{key} is required")
        if key != "PodUID" and not OBJECT_NAME.fullmatch(value):
            raise InputError(f"{key}: {quoted(value)} is not a name")
    return BindRequest(*values.values())


def priorities(scores: Mapping[str, int]) -> list[Json]:
    """kube-scheduler adds these to its own scores, so only the lead over the lowest matters."""
    lowest = min(different := set(scores.values()), default=0)
    if len(different) < 2:
        return []
    return [{"Host": name, "Score": score - lowest} for name, score in scores.items() if score > lowest]


def _read_pod(request: Json) -> ClusterPod:
    if not (document := section(request, "Pod")):
        raise InputError("Pod is required")
    try:
        if not sections(section(document, "spec"), "containers"):
            raise InputError("it has no containers")
        return read_cluster_pod(document)
    except InputError as error:
        raise InputError(f"Pod: {error}") from None


def _parsed(body: bytes) -> Json:
    try:
        return parse(body, UNREAD)
    except ValueError as error:
        raise InputError(f"the request is not a JSON object: {error}") from None


class _Metrics:
    """No metric names a pod or a node."""

    def __init__(self, extender: Extender) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        view = extender.view
        self.requests = Counter(
            "numapin_scheduler_requests", "Calls from kube-scheduler.", ["verb", "result"], registry=registry
        )
        self.seconds = Histogram(
            "numapin_scheduler_request_seconds", "Time to answer a call.", ["verb"], buckets=_BUCKETS, registry=registry
        )
        self.unschedulable = Counter(
            "numapin_scheduler_unschedulable", "Attempts in which every node was refused.", registry=registry
        )
        self.late_binds = Counter(
            "numapin_scheduler_late_binds", "Pods booked by a guess, since their bind was late.", registry=registry
        )
        nodes = Gauge(
            "numapin_scheduler_nodes", "Nodes with a NodeResourceTopology or an agent.", ["state"], registry=registry
        )
        nodes.labels("steered").set_function(lambda: len(view.node_names()))
        nodes.labels("unreadable").set_function(lambda: len(view.unreadable_nodes()))
        nodes.labels("away").set_function(lambda: len(view.away_nodes()))
        assumed = Gauge("numapin_scheduler_assumed_pods", "Pods booked and not yet seen bound.", registry=registry)
        assumed.set_function(lambda: len(view.assumed))
        self.watch_ok = Gauge(
            "numapin_scheduler_watch_ok", "Whether a kind of object is being followed.", ["kind"], registry=registry
        )


class _NotReady(Exception):
    pass


class Server:
    def __init__(self, client: KubeClient, extender: Extender, watches: Watches) -> None:
        self._client = client
        self._extender = extender
        self._watches = watches
        self._metrics = _Metrics(extender)
        self.registry = self._metrics.registry
        self.ready = asyncio.Event()
        self._guess_settled = asyncio.Event()
        self._binds = ThreadPoolExecutor(_PARALLEL_BINDS)
        self._binds_are_prompt = True
        extender.bookings.listeners.append(self._settled)

    def application(self, *, with_verbs: bool) -> web.Application:
        """The verbs carry no credentials, so an address that others can reach gets only the probes and metrics."""
        app = web.Application(client_max_size=LARGEST_REQUEST)
        app.router.add_get("/healthz", self._healthz)
        app.router.add_get("/readyz", self._readyz)
        app.router.add_get("/metrics", self._scrape)
        if with_verbs:
            verbs = {
                "filter": self._filter,
                "prioritize": self._prioritize,
                "preempt": self._preempt,
                "bind": self._bind,
            }
            for verb, answer in verbs.items():
                app.router.add_post(f"/{verb}", self._handler(verb, answer))
        return app

    def _handler(
        self, verb: str, answer: Callable[[bytes], Awaitable[object]]
    ) -> Callable[[web.Request], Awaitable[web.Response]]:
        async def handle(request: web.Request) -> web.Response:
            with self._metrics.seconds.labels(verb).time():
                status, result, reply = await _outcome(request, answer)
            self._metrics.requests.labels(verb, result).inc()
            if result == "invalid":
                log.warning("refused a request", extra={"verb": verb, "reply": reply})
            return web.Response(status=status, body=json.dumps(reply).encode(), content_type="application/json")

        return handle

    async def _filter(self, body: bytes) -> object:
        question = read_question(body)
        await self._until_ready()
        await self._until_guess_settled(question.pod.uid)
        filtered = self._extender.filter(question.pod, question.names)
        if filtered.refused and not filtered.passed:
            self._metrics.unschedulable.inc()
        return question.filter_reply(filtered)

    async def _prioritize(self, body: bytes) -> object:
        question = read_question(body)
        await self._until_ready()
        return priorities(self._extender.prioritize(question.pod, question.names))

    async def _preempt(self, body: bytes) -> object:
        pod, offered = read_preemption(body)
        await self._until_ready()
        return preemption_reply(self._extender.preempt(pod, offered))

    async def _bind(self, body: bytes) -> object:
        request = read_bind_request(body)
        await self._until_ready()
        if refusal := self._extender.bind(request.uid, request.node):
            raise Refusal(refusal)
        try:
            await asyncio.wrap_future(self._binds.submit(self._client.create, request.path, request.binding))
        except ApiError as error:
            self._extender.bookings.bind_failed(request.uid)
            log.warning("cannot bind", extra={"pod": f"{request.namespace}/{request.name}", "error": str(error)})
            raise
        return {}

    async def _until_ready(self) -> None:
        """An error costs the pod a back-off, so a start that is nearly over is worth a wait."""
        if not self.ready.is_set() and not self._watches.are_blocked:
            await _wait(self.ready, _START_WAIT_SECONDS)
        if not self.ready.is_set():
            raise _NotReady

    async def _until_guess_settled(self, uid: str) -> None:
        """kube-scheduler starts on the next pod while it binds the last, and has not said where that one went."""
        guess = self._extender.bookings.unsettled
        if guess is None or guess.pod.uid == uid or (guess.pod.demand.binds_slowly and len(guess.names) == 1):
            return
        self._guess_settled.clear()
        if not await _wait(
            self._guess_settled, _DUE_BIND_WAIT_SECONDS if self._binds_are_prompt else _BIND_WAIT_SECONDS
        ):
            self._binds_are_prompt = False
            self._metrics.late_binds.inc()
            self._extender.bookings.book_everywhere()

    def _settled(self) -> None:
        self._binds_are_prompt = True
        self._guess_settled.set()

    async def _healthz(self, _request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _readyz(self, _request: web.Request) -> web.Response:
        is_ready = self.ready.is_set()
        lines = (
            f"[{'!' if is_ready else '-'}]{kind} {'degraded' if is_ready else 'failed'}: {problem}\n"
            if (problem := self._watches.problem(kind))
            else f"[+]{kind} ok\n"
            for kind in self._watches.by_kind
        )
        return web.Response(status=HTTPStatus.OK if is_ready else HTTPStatus.SERVICE_UNAVAILABLE, text="".join(lines))

    async def _scrape(self, _request: web.Request) -> web.Response:
        for kind in self._watches.by_kind:
            self._metrics.watch_ok.labels(kind).set(not self._watches.problem(kind))
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=generate_latest(self._metrics.registry), headers=headers)


async def _outcome(request: web.Request, answer: Callable[[bytes], Awaitable[object]]) -> tuple[int, str, object]:
    """Returns the status, the result for the metrics, and the reply."""
    too_large = {"Error": f"the request is larger than the limit of {format_bytes(LARGEST_REQUEST)}"}
    if (request.content_length or 0) > LARGEST_REQUEST:
        return HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "invalid", too_large
    try:
        return HTTPStatus.OK, "ok", await answer(await request.read())
    except web.HTTPRequestEntityTooLarge:
        return HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "invalid", too_large
    except InputError as error:
        return HTTPStatus.BAD_REQUEST, "invalid", {"Error": str(error)}
    except _NotReady:
        return HTTPStatus.SERVICE_UNAVAILABLE, "not_ready", {"Error": "the cluster is not listed yet; see /readyz"}
    except (ApiError, Refusal) as error:  # kube-scheduler reads the error only from a reply with status 200
        return HTTPStatus.OK, "failed", {"Error": str(error)}


async def _wait(event: asyncio.Event, seconds: float) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()
