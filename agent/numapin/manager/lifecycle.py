"""How pods and containers come and go, and when their grants end.

A grant belongs to a pod's uid and a container's name, so it outlives the container. It ends with the pod's current
sandbox, or when the Pod object shows that the container will not run again. Events come late, twice or never, so all
of them are keyed by id, and one for a superseded id is ignored.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile

from numapin.errors import Refusal
from numapin.manager.asks import demand_of
from numapin.manager.books import Books
from numapin.manager.placing import Occasion, place
from numapin.manager.ports import EventKind
from numapin.manager.review import adopt_cpusets, review, review_some
from numapin.manager.roster import ContainerEntry, PodEntry
from numapin.manager.telling import tell_placement
from numapin.policy.annotations import MOST_COMPLAINTS
from numapin.policy.ledger import ContainerGrant
from numapin.policy.workloads import NO_QUOTA, Container, Pinning, Pod, Qos, Resources, Role, Sandbox
from numapin.text import quoted, suggestion
from numapin.topology.cpuset import format_cpulist

_QUOTA_PER_MILLICORE = 100  # at the kubelet's default period
_LARGEST_SHOWN_REQUEST = 256_000  # CPU shares go no higher


def synchronize(books: Books, sandboxes: Sequence[Sandbox], containers: Sequence[Container]) -> None:
    """The runtime lists stopped sandboxes too, but no exited container: only an absent pod loses its grants."""
    known = books.roster
    books.start_over(books.plan)
    books.synchronized = True
    busy = {container.sandbox_id for container in containers}
    current = {pod.sandbox.id for pod in known.pods.values()}
    granted = {grant.sandbox_id for grant in books.ledger.containers.values()}
    # A pod's last sandbox to be entered is its current one.
    for sandbox in sorted(sandboxes, key=lambda each: (each.id in busy, each.id in current, each.id in granted)):
        pod = books.roster.add_pod(sandbox)
        if sandbox.id not in known.by_sandbox:
            _tell_complaints(books, pod)
    for container in sorted(containers, key=lambda each: each.started):
        if owner := books.roster.by_sandbox.get(container.sandbox_id):
            entry = _enter(books, owner, container)
            if before := known.containers.get(container.id):
                entry.quota = entry.quota or before.quota
    books.end_grants(grant for grant in books.ledger.containers.values() if _is_over(books, grant))
    review(books, newcomers=True)


def enter_sandbox(books: Books, sandbox: Sandbox) -> PodEntry:
    if pod := books.roster.by_sandbox.get(sandbox.id):
        return pod
    pod = books.roster.add_pod(sandbox)
    _tell_complaints(books, pod)
    _check_container_names(books, pod)
    return pod


def leave_sandbox(books: Books, sandbox_id: str) -> None:
    pod = books.roster.by_sandbox.get(sandbox_id)
    if pod is None:
        return
    is_current = pod.sandbox.id == sandbox_id
    for entry in list(pod.containers.values()):
        if is_current or entry.container.sandbox_id == sandbox_id:
            books.retire(entry)
    if is_current:
        books.roster.remove_pod(pod)
        _end(books, books.grants_of(pod))


def create(books: Books, sandbox: Sandbox, container: Container, now: float) -> ContainerEntry:
    pod = enter_sandbox(books, sandbox)
    pod.sandbox = sandbox  # Synchronize cannot tell an empty new sandbox from a stopped one, but this does
    _retire_earlier_inits(books, pod, container.name)
    entry = _enter(books, pod, container)
    entry.unconfirmed_since = now
    try:
        if books.observing:
            adopt_cpusets(books, [entry])
        place(books, entry, Occasion.CREATION)
    except Exception as error:
        books.retire(entry)
        if isinstance(error, Refusal):
            pod.refusals[container.name] = str(error)
            books.tell(EventKind.REFUSED, pod, container.name, str(error))
        raise
    pod.refusals.pop(container.name, None)
    books.updates.drop(container.id)
    if not books.observing:
        entry.last_sent = entry.desired
    tell_placement(books, entry)
    return entry


def find(books: Books, sandbox: Sandbox, container: Container) -> None:
    pod = enter_sandbox(books, sandbox)
    if container.name in pod.containers or container.id in books.roster.stopped_ids or pod.sandbox.id != sandbox.id:
        return
    entry = _enter(books, pod, container)
    adopt_cpusets(books, [entry])
    place(books, entry, Occasion.REVIEW)
    if entry.pending:
        books.updates.suspect([container.id])
        tell_placement(books, entry, EventKind.LATE)


def resize(books: Books, entry: ContainerEntry, resources: Resources, requested: Pinning) -> None:
    container, quota, budget = entry.container, entry.quota, entry.pod.cpu_budget
    held = entry.own_cpus, entry.desired.mems
    entry.container = container._replace(resources=resources)
    entry.quota = requested.quota if requested.quota > 0 else quota
    entry.pod.cpu_budget = budget and budget + resources.cpu_request - container.resources.cpu_request
    try:
        if resources != container.resources or entry.quota != quota:
            place(books, entry, Occasion.RESIZE)
    except Refusal as refusal:
        entry.container, entry.quota, entry.pod.cpu_budget = container, quota, budget
        books.tell(EventKind.REFUSED, entry.pod, container.name, f"cannot be resized: {refusal}")
        raise
    _note_requested(books, entry, requested)
    if (entry.own_cpus, entry.desired.mems) != held:
        tell_placement(books, entry)
        review_some(books, [other for other in books.owed.values() if other is not entry])


def stop(books: Books, container_id: str) -> None:
    books.roster.note_stopped(container_id)
    if entry := books.roster.containers.get(container_id):
        books.retire(entry)
        grant = books.ledger.containers.get(entry.owner)
        if grant and _is_over(books, grant):
            _end(books, [grant])
        elif grant:
            review_some(books, [other for other in entry.pod.containers.values() if other.placement.owed])


def read_pod_objects(books: Books, pod_objects: Mapping[str, Pod], changed: Iterable[Pod]) -> None:
    before, books.pod_objects = books.pod_objects or {}, pod_objects
    for pod_object in changed:
        if pod := books.roster.pods.get(pod_object.uid):
            _end(books, [grant for grant in books.grants_of(pod) if _is_over(books, grant)])
            if pod_object.uid not in before:
                _check_container_names(books, pod)
                news = [each for each in pod.containers.values() if demand_of(books, each) != each.container.resources]
                review_some(books, [*news, *(each for each in pod.containers.values() if each.placement.owed)])


def _enter(books: Books, pod: PodEntry, container: Container) -> ContainerEntry:
    if superseded := pod.containers.get(container.name):
        books.retire(superseded)
    entry = ContainerEntry(container, pod, max(0, container.current.quota), container.current, container.started)
    if container.current.quota == NO_QUOTA:
        _recall_what_the_quota_said(books, entry)
    books.roster.add_container(entry)
    return entry


def _recall_what_the_quota_said(books: Books, entry: ContainerEntry) -> None:
    """Lifting it lost the quota itself, and the only sign of a very large request."""
    container, grant = entry.container, books.ledger.containers.get(entry.owner)
    if container.resources.cpu_request == _LARGEST_SHOWN_REQUEST:
        known = grant.request if grant else (container.announced_cpus & container.current.cpus).bit_count() * 1000
        entry.container = container._replace(
            resources=container.resources._replace(cpu_request=max(known, _LARGEST_SHOWN_REQUEST))
        )
    if grant:
        entry.quota = grant.quota
    elif container.announced_cpus and entry.sandbox.qos is Qos.GUARANTEED:
        entry.quota = entry.container.resources.cpu_request * _QUOTA_PER_MILLICORE


def _retire_earlier_inits(books: Books, pod: PodEntry, name: str) -> None:
    """They have ended, or the kubelet would not have come to this container. Word of that can come later."""
    pod_object = books.pod_object(pod) if pod.containers else None
    if pod_object and name in pod_object.containers:
        for earlier in takewhile(lambda other: other != name, pod_object.containers):
            if earlier in pod.containers and pod_object.containers[earlier].role is Role.INIT:
                books.retire(pod.containers[earlier])


def _note_requested(books: Books, entry: ContainerEntry, requested: Pinning) -> None:
    """The runtime is about to apply `requested`, unless the reply has an update for this container."""
    is_foreign = requested.cpus not in (0, entry.last_sent.cpus, entry.container.current.cpus, entry.desired.cpus)
    if is_foreign and entry.desired.cpus:
        message = (
            f"asked by someone else to run on CPUs {format_cpulist(requested.cpus)}; is the kubelet's CPU manager on?"
        )
        books.tell(EventKind.DRIFT, entry.pod, entry.container.name, message)
    entry.last_sent = Pinning(*(new or old for new, old in zip(requested, entry.last_sent, strict=True)))
    books.updates.suspect([entry.container.id])
    if entry.own_cpus and not books.observing:
        books.updates.forget(entry)  # an earlier resize may have failed after its answer


def _is_over(books: Books, grant: ContainerGrant) -> bool:
    pod = books.roster.pods.get(grant.owner.pod_uid)
    if pod is None:
        return True
    pod_object = books.pod_object(pod)
    if pod_object is None or grant.owner.container in pod.containers:
        return False
    spec = pod_object.containers.get(grant.owner.container)
    return pod_object.finished or (spec is not None and spec.finished)


def _end(books: Books, grants: Sequence[ContainerGrant]) -> None:
    if books.end_grants(grants):
        review_some(books, list(books.owed.values()))


def _tell_complaints(books: Books, pod: PodEntry) -> None:
    for complaint in pod.complaints:
        books.tell(EventKind.MISTYPED, pod, "", complaint)


def _check_container_names(books: Books, pod: PodEntry) -> None:
    if pod.options.by_container and (pod_object := books.pod_object(pod)):
        for name in sorted(pod.options.by_container.keys() - pod_object.containers.keys())[:MOST_COMPLAINTS]:
            complaint = f"annotations name a container {quoted(name)}; {suggestion(name, pod_object.containers)}"
            pod.complaints += (complaint,)
            books.tell(EventKind.MISTYPED, pod, "", complaint)
