"""What a container asks for, pieced together from the runtime, its Pod object, its annotations and its devices."""

from numapin.errors import Refusal
from numapin.manager.books import Books
from numapin.manager.roster import ContainerEntry
from numapin.policy.eligibility import is_listed, isolation
from numapin.policy.guarantees import Level
from numapin.policy.ledger import ClaimGrant
from numapin.policy.options import OFF
from numapin.policy.steering import Pull, Towards
from numapin.policy.workloads import PodContainer, Qos, Resources, Role
from numapin.text import counted, quoted
from numapin.topology.cpuset import format_cpulist, mask_of, union


def spec_of(books: Books, entry: ContainerEntry) -> PodContainer | None:
    pod = books.pod_object(entry.pod)
    return pod.containers.get(entry.container.name) if pod else None


def demand_of(books: Books, entry: ContainerEntry) -> Resources:
    """The runtime shows a pod-level request on each container, and hugepages only if it manages their cgroup."""
    resources = entry.container.resources
    pod = books.pod_object(entry.pod)
    if pod is None:
        return resources
    own = (
        spec.resources if (spec := pod.containers.get(entry.container.name)) else Resources()
    )  # ephemeral ones have none
    if pod.own_resources and not own.cpu_request:
        resources = resources._replace(cpu_request=0)
    return resources._replace(hugepages=own.hugepages) if own.hugepages else resources


def shared_request(books: Books, entry: ContainerEntry) -> int:
    """For a container that requests no CPU: its even part of what its pod requests beyond its containers."""
    pod = books.pod_object(entry.pod)
    if pod is None or pod.own_resources is None or entry.container.name not in pod.containers:
        return 0
    requests = [spec.resources.cpu_request for spec in pod.containers.values() if spec.role is not Role.INIT]
    return max(0, pod.own_resources.cpu_request - sum(requests)) // max(1, requests.count(0))


def check_can_share(books: Books, entry: ContainerEntry, rule: str) -> None:
    """A pod-wide requirement spares the small containers beside one that can meet it."""
    options = entry.options
    if not options.requires_exclusive or options.opts_out:
        return
    if options.named_requirement or not _has_pinned_sibling(books, entry):
        raise Refusal(
            f"its annotations require exclusive CPUs, which it does not qualify for ({rule}); "
            "give every container equal requests and limits, and this one a whole number of CPUs"
        )


def _has_pinned_sibling(books: Books, entry: ContainerEntry) -> bool:
    pod, is_guaranteed = books.pod_object(entry.pod), entry.sandbox.qos is Qos.GUARANTEED
    if pod is None:
        return is_guaranteed and (not entry.pod.cpu_budget or entry.pod.cpu_budget >= 1000)
    ours = {claim.name for claim in books.ledger.claims.values() if claim.namespace == pod.namespace}
    return any(
        (is_guaranteed and spec.resources.cpu_request >= 1000) or any(use.claim in ours for use in spec.claims)
        for spec in pod.containers.values()
    )


def claims_of(books: Books, entry: ContainerEntry) -> tuple[ClaimGrant, ...]:
    tokens = entry.container.claim_tokens
    if not tokens:
        return ()
    namespace = entry.sandbox.namespace
    claims = books.ledger.claims.values()
    return tuple(claim for claim in claims if claim.token in tokens and claim.namespace == namespace)


def check_claims_arrived(books: Books, entry: ContainerEntry, arrived: tuple[ClaimGrant, ...]) -> None:
    spec = spec_of(books, entry)
    for use in spec.claims if spec else ():
        for claim in books.ledger.claims.values():
            is_named = (claim.namespace, claim.name) == (entry.sandbox.namespace, use.claim)
            is_ours = not use.request or any(name.partition("/")[0] == use.request for name in claim.requests)
            if is_named and is_ours and claim.cpus and claim not in arrived:
                raise Refusal(
                    f"{claim} did not reach the container, so CDI is off in the runtime; "
                    "set enable_cdi = true in containerd's configuration"
                )


def pulls_on(books: Books, entry: ContainerEntry, unmet: list[str], *, exclusive: bool) -> list[Pull]:
    """Adds to `unmet` the constraints that cannot even be stated, and refuses such requirements."""
    pulls: list[Pull] = []
    options = entry.options
    if exclusive or options.near_device or options.device:
        pulls += _device_pull(books, entry, unmet)
    if options.same_node:
        pulls.append(_pod_pull(books, entry, options.same_node is Level.REQUIRE))
    if advice := books.advice(entry.sandbox.uid):
        pulls.append(advice)
        unmet += advice.dropped
    return pulls


def has_devices(books: Books, entry: ContainerEntry) -> bool:
    return bool(entry.container.has_devices or entry.options.device or _own_device_nodes(books, entry))


def _own_device_nodes(books: Books, entry: ContainerEntry) -> int:
    key = entry.sandbox.namespace, entry.sandbox.name, entry.container.name
    return entry.container.device_nodes | books.device_nodes.get(key, 0)


def _device_pull(books: Books, entry: ContainerEntry, unmet: list[str]) -> list[Pull]:
    options, machine = entry.options, books.plan.machine
    required = Level.REQUIRE in (options.near_device, books.plan.config.near_device)
    if options.near_device == OFF and not required:
        return []
    device, nodes = "its device", _own_device_nodes(books, entry)
    unknown = "none of its pod's devices has a known NUMA node"
    if options.device:
        device, located = f"device {quoted(options.device)}", books.locate(options.device)
        nodes = located or 0
        unknown = f"{device} is not on this node" if located is None else f"{device} has no known NUMA node"
    elif not nodes and options.near_device:
        pod = entry.sandbox.namespace, entry.sandbox.name
        nodes = union(its_nodes for key, its_nodes in books.device_nodes.items() if key[:2] == pod)
        nodes |= union(other.container.device_nodes for other in entry.pod.containers.values())
    if nodes:
        return [Towards.nearest(machine, nodes, required, f"{device} is on NUMA node {format_cpulist(nodes)}")]
    is_everywhere_near = len(machine.cpu_nodes) == 1 and (not options.device or located is not None)
    if (options.device or options.near_device not in (None, OFF)) and not is_everywhere_near:
        if required:
            raise Refusal(f"nearness to a device is required, but {unknown}")
        unmet.append(f"not placed near a device: {unknown}")
    return []


def _pod_pull(books: Books, entry: ContainerEntry, required: bool) -> Pull:
    """The pod's first container chooses for all, so it needs a node with room for all."""
    plan = books.plan
    if nodes := books.nodes_of(entry.pod, besides=entry.container.name):
        why = f"same-node: its pod is on NUMA node {format_cpulist(nodes)}"
        return Towards.only(plan.machine, nodes, required, why)
    count = -(-entry.pod.cpu_budget // 1000)
    own = union(grant.cpus for grant in books.grants_of(entry.pod))
    free = ~books.ledger.exclusive | own
    sources = {Level.REQUIRE: [plan.isolated], Level.PREFER: [plan.isolated, plan.ordinary]}
    isolated = isolation(entry.sandbox.namespace, count * 1000, entry.options, plan)
    is_open = isolated != OFF and is_listed(entry.sandbox.namespace, plan.config.isolated_namespaces)
    nodes = mask_of(
        node.id
        for node in plan.machine.cpu_nodes
        for source in (sources[Level(isolated)] if is_open else [plan.ordinary])
        if (node.cpus & source & free).bit_count() >= count
    )
    why = f"same-node: the whole pod needs {counted(count, 'free CPU')} on one NUMA node"
    return Towards.only(plan.machine, nodes, required, why)
