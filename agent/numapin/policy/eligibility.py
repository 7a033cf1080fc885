"""Which pool a container belongs in, by its QoS class, its request, its annotations and its namespace."""

from enum import StrEnum
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple

from numapin.policy.config import Config
from numapin.policy.guarantees import Level
from numapin.policy.options import OFF, Isolation, Options
from numapin.policy.plan import Plan
from numapin.policy.workloads import Qos, Sandbox
from numapin.quantity import format_millis


class Pool(StrEnum):
    SHARED = "shared"
    EXCLUSIVE = "exclusive"
    ISOLATED = "isolated"
    MIXED = "mixed"
    RESERVED = "reserved"
    UNTOUCHED = "untouched"


class Eligibility(NamedTuple):
    pool: Pool
    """EXCLUSIVE stands for isolated and mixed too, which the CPUs found and the request decide."""
    rule: str
    unmet: tuple[str, ...] = ()


@lru_cache(maxsize=1024)
def is_listed(namespace: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(namespace, pattern) for pattern in patterns)


def eligibility(sandbox: Sandbox, request: int, options: Options, config: Config) -> Eligibility:
    namespace = sandbox.namespace
    unmet: tuple[str, ...] = ()
    if options.untouched:
        if is_listed(namespace, config.untouched_namespaces):
            return Eligibility(Pool.UNTOUCHED, "annotated to be left alone")
        unmet += (closed_to(namespace, "running unpinned", "untouchedNamespaces"),)
    if is_listed(namespace, config.reserved_namespaces):
        # Annotations that ask for exclusive CPUs would otherwise be ignored there without a word.
        if options.reserved or (options.reserved is None and not options.requires_exclusive):
            return Eligibility(Pool.RESERVED, f"namespace {namespace} is in reservedNamespaces", unmet)
    elif options.reserved:
        unmet += (closed_to(namespace, "the reserved CPUs", "reservedNamespaces"),)
    if sandbox.qos is not Qos.GUARANTEED and (options.shared is False or options.isolated is Level.PREFER):
        unmet += ("no exclusive CPUs: they need a Guaranteed pod, or a claim",)
    return Eligibility(*_by_request(sandbox.qos, request, options, config), unmet)


def _by_request(qos: Qos, request: int, options: Options, config: Config) -> tuple[Pool, str]:
    if qos is not Qos.GUARANTEED:
        return Pool.SHARED, f"{qos} pod"
    if request < 1000:
        return Pool.SHARED, "Guaranteed, but its own request is below 1 CPU"
    if options.opts_out:
        return Pool.SHARED, "annotated to stay on shared CPUs"
    if config.prefer_shared_cpus and not options.opts_in:
        return Pool.SHARED, "preferSharedCPUs is set"
    if request % 1000 and request > 2000 and not options.opts_in:
        return Pool.SHARED, f"Guaranteed, but {format_millis(request)} is not a whole number of CPUs"
    return Pool.EXCLUSIVE, f"Guaranteed with a CPU request of {format_millis(request)}"


def isolation(namespace: str, request: int, options: Options, plan: Plan) -> Isolation:
    """How much an exclusive container wants isolated CPUs. What it says counts even where they are closed to it."""
    setting = plan.config.isolated_cpus
    by_node: Isolation = OFF
    if setting != OFF and is_listed(namespace, plan.config.isolated_namespaces):
        if setting != "auto":
            by_node = Level(setting)
        elif plan.isolated and (request == 1000 or request % 1000):
            by_node = Level.PREFER  # the kernel balances no load across isolated CPUs, so several need an opt-in
    return by_node if by_node is Level.REQUIRE else options.isolated or by_node


def closed_to(namespace: str, what: str, key: str) -> str:
    return f"namespace {namespace} is not allowed {what}: add it to {key}"
