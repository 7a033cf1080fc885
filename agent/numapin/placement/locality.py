"""Works out a container's topology hints: from its devices, its pod, affinity rules, its memory and the load."""

from numapin.config.options import OFF
from numapin.model.ledger import ORDINARY_PAGES
from numapin.model.reasons import Reason, Refused, Why
from numapin.model.workloads import Level, Resources
from numapin.placement.capacity import kept_shared
from numapin.placement.eligibility import is_listed, isolation
from numapin.placement.exclusive import is_mostly_idle, required
from numapin.placement.hints import EVERY_NODE, NumaHint, TopologyHint, nearest_cpu_nodes
from numapin.placement.memory import FreeMemory, amounts, capacity
from numapin.placement.model import ContainerRequest, Trigger
from numapin.placement.node import NodeState
from numapin.scheduling import WorkloadStats, ZoneStats, rank_zones
from numapin.topology.cpuset import mask_of, union

_FEW_PAGES = 8 << 20  # bytes; less is not worth breaking into an empty NUMA node


def affinity_hints(
    node: NodeState, request: ContainerRequest, *, exclusive: bool
) -> tuple[list[TopologyHint], list[Reason]]:
    """The hints from its devices, its pod and its rules, and the preferences for which no hint can be made."""
    options, sandbox = request.options, request.sandbox
    hints: list[TopologyHint] = []
    unmet: list[Reason] = []
    if exclusive or options.near_device or options.device:
        hints, unmet = _device_hint(node, request)
    if options.same_node:
        hints.append(_pod_hint(node, request))
    if advice := node.advice(sandbox.namespace, sandbox.uid):
        hints.append(advice)
        unmet += advice.dropped
    return hints, unmet


def memory_hints(node: NodeState, request: ContainerRequest) -> list[TopologyHint]:
    """A running container is drawn to its pages before it is drawn to free memory."""
    hints = _free_memory_hints(node, request)
    if resident := request.container.resident:
        rank = {each.id: (-(resident.get(each.id, 0) // _FEW_PAGES),) for each in node.plan.machine.cpu_nodes}
        hints.insert(
            len(hints) if request.options.memory_nodes else 0, NumaHint(EVERY_NODE, False, Why.PAGES_THERE(), rank)
        )
    return hints


def _free_memory_hints(node: NodeState, request: ContainerRequest) -> list[TopologyHint]:
    machine, options, resources = node.plan.machine, request.options, request.resources
    if options.memory in ("all", "untouched") or options.memory_types or len(machine.cpu_nodes) == 1:
        return []
    if options.memory_nodes:
        named = options.memory_nodes & machine.memory_nodes
        why = Why.MEMORY_NAMED(nodes=named)
        return [NumaHint.nearest(machine, named, requires_one_node(node, request), why)] if named else []
    free = node.free_memory()
    fitting = free.nodes_that_fit(resources)
    if fitting.bit_count() == len(machine.cpu_nodes):
        return []
    hints: list[TopologyHint] = []
    if requires_one_node(node, request):
        # What is in use includes the pages of a container that runs already, so only bookings can keep that one out.
        is_running = request.trigger is Trigger.RECONCILE
        allowed = FreeMemory(machine, free.booked).nodes_that_fit(resources) if is_running else fitting
        hints.append(NumaHint.only(machine, allowed, True, _where_it_fits(resources, allowed)))
    is_move = request.target_node is not None
    if fitting or is_move:
        hint = NumaHint.only(machine, fitting, is_move, _where_it_fits(resources, fitting))
        # A container that spans nodes on purpose need not fit its memory into one, so for it this only ranks them.
        is_spread = options.spread or nodes_of_own_devices(node, request).bit_count() > 1
        hints.append(hint._replace(nodes=EVERY_NODE) if is_spread and not is_move else hint)
    return hints


def mixing_hint(node: NodeState, request: ContainerRequest, needed: int) -> TopologyHint:
    """A mixed container takes `needed` millicores out of one NUMA node's shared pool.

    On a machine that is mostly idle, it takes the pool with the least requested.
    """
    pools = node.pools
    nodes = mask_of(
        number
        for number, pool in pools.layout.of_node.items()
        if pools.size(pool) >= pools.loads[pool].requested + needed
    )
    hint = NumaHint.only(node.plan.machine, nodes, requires_one_node(node, request), Why.REST_NEEDS_SHARED())
    if not is_mostly_idle(node.plan, node.ledger) or node.plan.config.zone_choice == "spread":
        return hint
    requested = {number: pools.loads[pool].requested for number, pool in pools.layout.of_node.items()}
    return hint._replace(rank={number: (*rank, requested[number]) for number, rank in hint.rank.items()})


def spreading_hint(node: NodeState, resources: Resources) -> TopologyHint:
    """Ranks the emptiest NUMA node first."""
    plan, pools, free = node.plan, node.pools, node.free_memory()
    zones = []
    for each in plan.machine.cpu_nodes:
        cpus, total = each.cpus & plan.usable, capacity(each, ORDINARY_PAGES)
        used = (cpus & node.ledger.exclusive).bit_count() + pools.loads[pools.layout.of_node[each.id]].requested / 1000
        booked = total - free.left(each, ORDINARY_PAGES)
        zones.append(ZoneStats(str(each.id), used, cpus.bit_count(), booked, total or 1))
    memory = resources.memory_limit if all(each.memory for each in plan.machine.cpu_nodes) else 0
    scores = rank_zones(zones, WorkloadStats(0, resources.cpu_request // 1000, 0, memory), plan.weights)
    return NumaHint(EVERY_NODE, False, Why.EVEN_LOAD(), {int(name): (-round(score, 9),) for name, score in scores})


def requires_one_node(node: NodeState, request: ContainerRequest) -> bool:
    return required(1, request.options, node.plan.config).single_node


def confines_shared(node: NodeState, request: ContainerRequest) -> bool:
    """Whether the container or the administrator asks for fewer than all shared CPUs."""
    options, config, sandbox = request.options, node.plan.config, request.sandbox
    return (
        config.shared_scope == "numa"
        or (options.memory or config.shared_memory) == "local"
        or "single_numa_node" in options.stated
        or (request.annotated is not None and "single_numa_node" in request.annotated.stated)
        or bool(options.same_node or options.device)
        or isinstance(options.near_device, Level)
        or node.rules.has(sandbox.namespace, sandbox.uid)
    )


def nodes_of_own_devices(node: NodeState, request: ContainerRequest) -> int:
    """The NUMA nodes that should each give it CPUs. An annotation that names a device overrides them."""
    options = request.options
    if not request.devices.own or options.device or options.near_device == OFF:
        return 0
    return nearest_cpu_nodes(node.plan.machine, request.devices.own)


def remote_devices(node: NodeState, request: ContainerRequest, cpus: int) -> list[Reason]:
    """For CPUs that are beside only some of its devices. The device hint speaks for those that are beside none."""
    wanted = nodes_of_own_devices(node, request)
    remote = wanted and wanted & ~node.plan.machine.nodes_of(cpus)
    return [Why.DEVICES_REMOTE(nodes=remote)] if remote and remote != wanted else []


def nodes_to_keep(node: NodeState, request: ContainerRequest) -> int:
    """The NUMA nodes that a shared container's pool must include, so that it is not confined away from a device."""
    options, devices = request.options, request.devices
    if options.near_device == OFF:
        return 0
    if devices.own and not options.device:
        return nodes_of_own_devices(node, request)
    targets = devices.named if options.device else devices.of_pod if options.near_device else 0
    nodes = nearest_cpu_nodes(node.plan.machine, targets or 0)
    return 0 if nodes == node.plan.machine.cpu_node_ids else nodes  # as for a bond with a port on each: any will do


def _device_hint(node: NodeState, request: ContainerRequest) -> tuple[list[TopologyHint], list[Reason]]:
    options, machine, devices = request.options, node.plan.machine, request.devices
    is_required = Level.REQUIRE in (options.near_device, node.plan.config.near_device)
    if options.near_device == OFF and not is_required:
        return [], []
    if options.device and devices.named:
        why = Why.NAMED_DEVICE_ON(device=options.device, nodes=devices.named)
        return [NumaHint.nearest(machine, devices.named, is_required, why)], []
    if not options.device and (nodes := devices.own or (devices.of_pod if options.near_device else 0)):
        return [NumaHint.nearest(machine, nodes, is_required, Why.OWN_DEVICE_ON(nodes=nodes))], []
    if not options.device and options.near_device in (None, OFF):
        return [], []
    if options.device and devices.named is None:
        cause = Why.DEVICE_ABSENT(device=options.device)
    elif len(machine.cpu_nodes) == 1:
        return [], []  # every CPU is as near as any other
    else:
        cause = Why.DEVICE_NOT_LOCATED(device=options.device) if options.device else Why.DEVICES_NOT_LOCATED()
    if is_required:
        raise Refused(Why.NEEDS_DEVICE(cause=cause))
    return [], [Why.NOT_NEAR_DEVICE(cause=cause)]


def _pod_hint(node: NodeState, request: ContainerRequest) -> TopologyHint:
    """The pod's first container chooses for all, so it needs a NUMA node with room for all."""
    plan, sandbox, is_required = node.plan, request.sandbox, request.options.same_node is Level.REQUIRE
    if nodes := node.nodes_of(sandbox.uid):
        return NumaHint.only(plan.machine, nodes, is_required, Why.POD_IS_ON(nodes=nodes))
    count = -(-request.pod_cpu_request // 1000)
    free = ~(node.ledger.exclusive | kept_shared(plan, node.ledger))
    free |= union(grant.cpus for grant in node.ledger.of_pod(sandbox.uid))
    sources = {Level.REQUIRE: [plan.isolated], Level.PREFER: [plan.isolated, plan.ordinary]}
    isolated = isolation(sandbox.namespace, count * 1000, request.options, plan)
    is_open = isolated != OFF and is_listed(sandbox.namespace, plan.config.isolated_namespaces)
    nodes = mask_of(
        each.id
        for each in plan.machine.cpu_nodes
        for source in (sources[Level(isolated)] if is_open else [plan.ordinary])
        if (each.cpus & source & free).bit_count() >= count
    )
    return NumaHint.only(plan.machine, nodes, is_required, Why.POD_NEEDS_ROOM(count=count))


def _where_it_fits(resources: Resources, nodes: int) -> Reason:
    if nodes:
        return Why.MEMORY_FITS_ONLY(amounts=amounts(resources), nodes=nodes)
    return Why.MEMORY_FITS_NOWHERE(amounts=amounts(resources))
