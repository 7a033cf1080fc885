"""The settings of the kubelet's CPU, memory and topology managers."""

from numapin.conversion.keys import Json, Keys
from numapin.errors import InputError
from numapin.quantity import parse_millis
from numapin.text import quoted, suggestion

_WITHOUT_EQUIVALENT = {
    "align-by-socket": "numapin aligns by NUMA node, and spans sockets only when it must",
    "distribute-cpus-across-cores": "for chosen workloads, make a pool with `siblings: shared`",
}


def convert_kubelet(keys: Keys) -> Json:
    defaults = Json()
    config = _reservation(keys) | _cpu_manager(keys, defaults) | _topology_manager(keys, defaults)
    if _choice(keys, "memoryManagerPolicy", "None", "Static") == "Static":
        config["exclusiveMemory"] = "local"
        if "preferSharedCPUs" in config:
            keys.lose("memoryManagerPolicy", "on shared CPUs, `sharedMemory: local` binds memory, and the CPUs with it")
    elif "singleNUMANode" in config:
        defaults["memory"] = "all"  # numapin's requirement would bind memory, and the topology manager's does not
    if keys.take("reservedMemory", list[object], []):
        keys.lose("reservedMemory", "numapin goes by the memory that is free on each NUMA node")
    keys.dismiss()
    keys.lose_the_rest({})
    if defaults:
        pool = {"name": "guaranteed", "namespaces": ["*"], "match": {"qos": ["Guaranteed"]}, "defaults": defaults}
        config["pools"] = [pool]
    return config


def _cpu_manager(keys: Keys, defaults: Json) -> Json:
    """What numapin has only as an annotation is added to the `defaults` of Guaranteed pods."""
    config, options, gates = Json(), keys.section("cpuManagerPolicyOptions"), keys.section("featureGates")
    if _choice(keys, "cpuManagerPolicy", "static", "none") == "none":
        config["preferSharedCPUs"] = True
    if options.take("full-pcpus-only", bool, False):
        config["wholeCores"] = "require"
    if options.take("distribute-cpus-across-numa", bool, False):
        defaults["spread"] = "needed"
    options.take("prefer-align-cpus-by-uncorecache", bool, False)  # numapin always does
    if not options.take("strict-cpu-reservation", bool, True):
        options.lose("strict-cpu-reservation", "only `reservedNamespaces` run on the reserved CPUs")
    for option, reason in _WITHOUT_EQUIVALENT.items():
        if options.take(option, bool, False):
            options.lose(option, reason)
    if not gates.take("DisableCPUQuotaWithExclusiveCPUs", bool, True):
        config["liftQuota"] = False
    gates.dismiss()
    return config


def _topology_manager(keys: Keys, defaults: Json) -> Json:
    options = keys.section("topologyManagerPolicyOptions")
    options.take("prefer-closest-numa-nodes", bool, False)  # numapin always does
    options.take("max-allowable-numa-nodes", int, 0)  # numapin has no such limit
    policy = _choice(keys, "topologyManagerPolicy", "none", "best-effort", "restricted", "single-numa-node")
    if _choice(keys, "topologyManagerScope", "container", "pod") == "pod" and policy != "none":
        defaults["same-node"] = "require" if policy == "single-numa-node" else "prefer"
    if policy == "restricted":
        keys.lose("topologyManagerPolicy", "numapin prefers the fewest NUMA nodes, and can insist only on one")
        return {"nearDevice": "require"}
    return {"singleNUMANode": "require", "nearDevice": "require"} if policy == "single-numa-node" else {}


def _reservation(keys: Keys) -> Json:
    millis = 0
    for key in ("kubeReserved", "systemReserved"):
        amounts = keys.section(key)
        try:
            millis += parse_millis(amounts.take("cpu", str, "0"))
        except InputError as error:
            raise amounts.error("cpu", error) from None
        amounts.dismiss()
    if cpus := keys.take("reservedSystemCPUs", str, ""):
        return {"reservedCPUs": cpus}
    return {"reservedCPUCount": -(-millis // 1000)} if millis else {}


def _choice(keys: Keys, key: str, *values: str) -> str:
    """The first value stands for a key that is left out, as it is in a drop-in."""
    value = keys.take(key, str, "") or values[0]
    if value not in values:
        raise keys.error(key, f"{quoted(value)} is not allowed; {suggestion(value, values)}")
    return value
