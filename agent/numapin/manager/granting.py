"""Works out a container's grant: the same as before, a resized one or a new one. Changes nothing."""

from dataclasses import replace
from typing import NamedTuple

from numapin.errors import Refusal
from numapin.manager.asks import pulls_on
from numapin.manager.books import Books
from numapin.manager.roster import ContainerEntry
from numapin.policy.eligibility import closed_to, is_listed, isolation
from numapin.policy.exclusive import Need, compromises, find_cpus, required, shrink
from numapin.policy.guarantees import Level
from numapin.policy.ledger import ORDINARY_PAGES, ContainerGrant, Decision, Ledger
from numapin.policy.memory import MEMORY_NOTE, Room, amounts, capacity, share_memory
from numapin.policy.options import OFF
from numapin.policy.shared import score_weights
from numapin.policy.steering import EVERY_NODE, Pull, Steering, Towards
from numapin.policy.workloads import Resources, Role
from numapin.quantity import format_bytes
from numapin.scheduling import WorkloadStats, ZoneStats, rank_zones
from numapin.topology.cpuset import format_cpulist, mask_of, union


class Ask(NamedTuple):
    entry: ContainerEntry
    resources: Resources
    rule: str
    donors: tuple[ContainerGrant, ...] = ()
    """Grants of its pod's finished containers, which end when this one is made."""
    only_node: int | None = None


def donors_for(books: Books, entry: ContainerEntry, count: int) -> tuple[ContainerGrant, ...]:
    pod, others = entry.pod, [grant for grant in books.grants_of(entry.pod) if grant.owner != entry.owner]
    stopped = [grant for grant in others if grant.owner.container not in pod.containers]
    if pod_object := books.pod_object(pod):
        inits = {name for name, spec in pod_object.containers.items() if spec.role is Role.INIT}
        return tuple(grant for grant in stopped if grant.owner.container in inits)
    # Any of them may be an init container, or may restart. The pod's request shows whether all can run together.
    held = sum(grant.cpus.bit_count() for grant in others)
    return () if (held + count) * 1000 <= pod.cpu_budget else tuple(stopped)


def exceeds_pod(books: Books, ask: Ask) -> bool:
    """Whether the grant would give the pod more than it requests, as when the runtime shows pod-level figures."""
    pod_object = books.pod_object(ask.entry.pod)
    if pod_object and not pod_object.own_resources:
        return False
    budget = max(ask.entry.pod.cpu_budget, pod_object.request("cpu") if pod_object else 0)
    budget = budget and max(budget, ask.resources.cpu_request)  # the sandbox does not show resizes
    kept = (grant for grant in books.grants_of(ask.entry.pod) if grant not in ask.donors)
    held = sum(grant.cpus.bit_count() for grant in kept if grant.owner != ask.entry.owner)
    return 0 < budget < (held + ask.resources.cpu_request // 1000) * 1000


def exclusive_grant(books: Books, ask: Ask, old: ContainerGrant | None) -> ContainerGrant:
    count, options = ask.resources.cpu_request // 1000, ask.entry.options
    portions = old.portions if old and ask.only_node is None else ()
    held = union(portions)
    if old and held.bit_count() == count:
        decision = old.decision
        if old.request != ask.entry.container.resources.cpu_request:
            decision = replace(decision, rule=ask.rule)
    elif old and held.bit_count() > count:
        portions = shrink(books.plan, portions, count, options)
        unmet = compromises(books.plan.machine, union(portions), options, spread=bool(options.spread))
        nodes = books.plan.machine.nodes_of(union(portions))
        if options.spread and nodes != books.plan.machine.nodes_of(held):
            unmet.append(f"no longer spread as before: its CPUs are on NUMA node {format_cpulist(nodes)}")
        decision = Decision(ask.rule, tuple(unmet), old.decision.passed_over)
    else:
        cpus, decision = _more_cpus(books, ask, old, held)
        portions = (*portions, cpus & ~held)
    return grant_for(books, ask, old, portions, decision, union(portions))


def grant_for(
    books: Books, ask: Ask, old: ContainerGrant | None, portions: tuple[int, ...], decision: Decision, runs_on: int
) -> ContainerGrant:
    """Adds the memory. It is worked out again only when the CPUs or the limits have changed."""
    entry, sandbox = ask.entry, ask.entry.sandbox
    if old and old.portions == portions and _is_booked(old, ask.resources):
        mems, bookings = old.mems, old.bookings
    else:
        keep = old.mems if old and ask.only_node is None else 0
        nodes = books.plan.machine.nodes_of(runs_on)
        mems, bookings, unmet = share_memory(_room(books, ask, old), ask.resources, entry.options, nodes, keep)
        about_cpus = [note for note in decision.unmet if not note.startswith(MEMORY_NOTE)]
        decision = replace(decision, unmet=(*about_cpus, *unmet))
    return ContainerGrant(
        owner=entry.owner,
        namespace=sandbox.namespace,
        pod=sandbox.name,
        sandbox_id=sandbox.id,
        request=entry.container.resources.cpu_request,
        portions=portions,
        mems=mems,
        bookings=bookings,
        decision=decision,
        quota=entry.quota,
        tentative=old.tentative if old else books.observing,
    )


def _is_booked(grant: ContainerGrant, resources: Resources) -> bool:
    booked: dict[int, int] = {}
    for _, page_size, amount in grant.bookings:
        booked[page_size] = booked.get(page_size, 0) + amount
    return booked == amounts(resources)


def _room(books: Books, ask: Ask, old: ContainerGrant | None) -> Room:
    freed = [booking for grant in (old, *ask.donors) if grant for booking in grant.bookings]
    return books.room().without(freed) if freed else books.room()


def _more_cpus(books: Books, ask: Ask, old: ContainerGrant | None, held: int) -> tuple[int, Decision]:
    entry, plan, request = ask.entry, books.plan, ask.resources.cpu_request
    namespace, unmet = entry.sandbox.namespace, []
    isolated = isolation(namespace, request, entry.options, plan)
    if isolated != OFF and not is_listed(namespace, plan.config.isolated_namespaces):
        unmet.append(closed_to(namespace, "isolated CPUs", "isolatedNamespaces"))
        if isolated is Level.REQUIRE:
            raise Refusal(unmet[0])
        isolated = OFF
    ending = [grant for grant in (old, *ask.donors) if grant]
    ledger = books.ledger.changed(remove=ending) if ending else books.ledger
    if ask.only_node is None:
        pulls = pulls_on(books, entry, unmet, exclusive=True)
    else:
        pulls = [Towards.only(plan.machine, 1 << ask.only_node, True, f"it is moving to NUMA node {ask.only_node}")]
    pulls += _memory_pulls(books, ask, _room(books, ask, old))
    if request % 1000:
        pulls.append(_mixing_pull(books, ask, ledger, takes_shared=isolated == OFF))
    if plan.config.zone_choice == "spread":
        pulls.append(_spreading_pull(books, ask, ledger))
    need = Need(
        count=request // 1000,
        constraints=entry.options,
        rule=ask.rule,
        shared_requests=books.pools.requests + request % 1000,
        isolated=isolated,
        spread=entry.options.spread,
        steering=Steering(pulls),
        held=held,
        inherited=union(grant.cpus for grant in ask.donors),
    )
    cpus, decision = find_cpus(plan, ledger, need)
    return cpus, replace(decision, unmet=(*unmet, *decision.unmet)) if unmet else decision


def check_memory_fits(books: Books, ask: Ask, grant: ContainerGrant) -> None:
    """For a resize, which cannot take the container to another node."""
    if not _is_booked(grant, ask.resources):
        steering = Steering(_memory_pulls(books, ask, _room(books, ask, grant)))
        if books.plan.machine.nodes_of(grant.cpus) & ~steering.allowed:
            raise Refusal(f"one NUMA node is required, but {steering.requirements(books.plan.machine)}")


def _memory_pulls(books: Books, ask: Ask, room: Room) -> list[Pull]:
    machine, options = books.plan.machine, ask.entry.options
    if options.memory in ("all", "untouched") or options.memory_types or len(machine.cpu_nodes) == 1:
        return []
    is_required = required(1, options, books.plan.config).single_node
    if options.memory_nodes:
        named = options.memory_nodes & machine.memory_nodes
        why = f"its memory is to be on NUMA node {format_cpulist(named)}"
        return [Towards.nearest(machine, named, is_required, why)] if named else []
    pulls: list[Pull] = []
    fitting = room.nodes_that_fit(ask.resources)
    if fitting.bit_count() == len(machine.cpu_nodes):
        return pulls
    if is_required:  # by the bookings alone, which are what the scheduler is told
        bookable = replace(room, measured={}).nodes_that_fit(ask.resources)
        pulls.append(Towards.only(machine, bookable, True, _where_it_fits(ask.resources, bookable)))
    if fitting or ask.only_node is not None:
        pulls.append(Towards.only(machine, fitting, ask.only_node is not None, _where_it_fits(ask.resources, fitting)))
    return pulls


def _where_it_fits(resources: Resources, nodes: int) -> str:
    needs = " and ".join(
        f"{format_bytes(amount)} of {format_bytes(size) + ' hugepages' if size else 'memory'}"
        for size, amount in amounts(resources).items()
    )
    return f"{needs} fit only NUMA node {format_cpulist(nodes)}" if nodes else f"{needs} fit no single NUMA node"


def _mixing_pull(books: Books, ask: Ask, ledger: Ledger, takes_shared: bool) -> Pull:
    plan, request = books.plan, ask.resources.cpu_request
    shared, needed = plan.ordinary & ~ledger.exclusive, request if takes_shared else request % 1000
    nodes = mask_of(
        node
        for node, pool in books.pools.of_node.items()
        if (pool.span & shared).bit_count() * 1000 >= pool.requested + needed
    )
    is_required = required(1, ask.entry.options, plan.config).single_node
    return Towards.only(
        plan.machine, nodes, is_required, "the rest of its request needs shared CPUs of the same NUMA node"
    )


def _spreading_pull(books: Books, ask: Ask, ledger: Ledger) -> Pull:
    plan, room = books.plan, books.room()
    zones = []
    for node in plan.machine.cpu_nodes:
        cpus, total = node.cpus & (plan.ordinary | plan.isolated), capacity(node, ORDINARY_PAGES)
        used = (cpus & ledger.exclusive).bit_count() + books.pools.of_node[node.id].requested / 1000
        booked = total - room.left(node, ORDINARY_PAGES)
        zones.append(ZoneStats(str(node.id), used, cpus.bit_count(), booked, total or 1))
    memory = ask.resources.memory_limit if all(node.memory for node in plan.machine.cpu_nodes) else 0
    scores = rank_zones(
        zones, WorkloadStats(0, ask.resources.cpu_request // 1000, 0, memory), score_weights(plan.config)
    )
    return Towards(EVERY_NODE, False, "", {int(name): (-round(score, 9),) for name, score in scores})
