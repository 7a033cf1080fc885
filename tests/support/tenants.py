"""The costliest pods that the stated limits allow, and a node that synchronizes them as the agent does.

The pods are made from the tables of readers, so an annotation that is added later is among them.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import cache

from google.protobuf.json_format import ParseDict

from numapin.config.affinity import LONGEST_VALUE, RULE_ANNOTATIONS
from numapin.config.annotations import (
    DOMAIN,
    MOST_ANNOTATIONS,
    MOST_COMPLAINTS,
    MOST_SEPARATORS,
    MOST_VALUES,
    MOST_YAML_VALUES,
)
from numapin.config.file import read_config
from numapin.config.irq_affinity import LONGEST_IRQ_AFFINITY
from numapin.config.options import READERS
from numapin.config.peer_annotations import CRIO_DOMAIN, CRIO_READERS, MEMORY_POLICY_READERS, PEER_DOMAIN, PEER_READERS
from numapin.config.plan import make_plan
from numapin.config.process_policies import MEMORY_POLICY_DOMAIN
from numapin.errors import InputError
from numapin.host.devices import DeviceLocator
from numapin.host.paths import HostPaths
from numapin.manager import ResourceManager
from numapin.model.ledger import Ledger
from numapin.model.workloads import CLAIM_VARIABLE
from numapin.nri.events import Events
from numapin.nri.trimming import MOST_LABELS, MOST_VARIABLES, trimmed
from numapin.nri.wire import nri_pb2 as wire
from numapin.topology.example import synthetic
from tests.support import cgroup_values
from tests.support.builders import MemoryStore, Snapshots

POOLS = 200
KEYS = {
    **{f"{key}.{DOMAIN}/": read for key, read in READERS.items()},
    **{f"{key}.{PEER_DOMAIN}/container.": read for key, read in PEER_READERS.items()},
    **{f"{key}.{MEMORY_POLICY_DOMAIN}/container.": read for key, read in MEMORY_POLICY_READERS.items()},
    **{f"{key}.{CRIO_DOMAIN}/": read for key, read in CRIO_READERS.items()},
}
"""Each annotation's name without its container, and its reader."""
_WORDS = "require true shared all dram devices away keep performance fifo:50 10 disable low interleave interleave-all"
_numbers = itertools.count()

Pod = Callable[[], dict]
"""Returns the labels, annotations or env of a pod. No two are alike, so that no cache can help."""


def pool_name(number):
    return f"{number}-{'team-of-the-department-' * 3}"[:63]


def _different_cpus():
    """Returns about as many as fit into a variable that is read."""
    return ",".join(map(str, [*range(530), next(_numbers) % 8000]))


def _filled(item, count, start="", end=""):
    """Returns a list of `count` items. Blanks after the first make it differ from every other."""
    first, *rest = [item] * count
    return start + ",".join([first + " " * (next(_numbers) % 16), *rest]) + end


def _valid_words(read):
    for word in _WORDS.split():
        try:
            read(word)
        except InputError:
            continue
        yield word


def _values(read) -> Iterator[tuple[str, Callable[[], str]]]:
    for word in itertools.islice(_valid_words(read), 1):
        yield "valid", lambda word=word: " " * (next(_numbers) % 64) + word
        yield "mistyped", lambda word=word: f"{word}{next(_numbers)}"
        yield "a list of words", lambda word=word: _filled(word, (LONGEST_VALUE - 16) // (len(word) + 1))
    for count in (MOST_SEPARATORS // MOST_VALUES + 1, MOST_SEPARATORS // 4):
        yield f"{count} numbers", lambda count=count: _filled(f"{next(_numbers) % 10}", count)
    yield "unprintable", lambda: f"{next(_numbers)}".ljust(LONGEST_VALUE, "\x01")
    yield "near a pool's name", lambda: pool_name(POOLS + next(_numbers))


def _yaml(signs) -> Iterator[tuple[str, Callable[[], str]]]:
    """Each value has about so many separators."""
    for key, item in itertools.product(("claim", "flags"), ("1", "{}", "x" * 9)):
        count = (signs - 1) // (1 + item.count("{"))
        yield f"{key}: [{item}]", lambda key=key, item=item, count=count: _filled(item, count, f"{key}: [", "]")
    yield "globs", lambda: "\n".join(_filled("a*", min(32, signs // 2 - 1), f"{k}: [", "]") for k in ("claim", "mask"))
    yield "nodes", lambda: _filled("1", signs - 1, "mode: MPOL_BIND\nnodes: ")
    yield "mistyped keys", lambda: "\n".join(f"mod{next(_numbers) % 1000}: 1" for _ in range(min(signs, 100)))
    yield "a mistyped mode", lambda: f"mode: MPOL_INTERLEAVE{next(_numbers)}"
    yield "nested", lambda: _filled("a", 1, "[" * min(signs, 99), "]" * min(signs, 99))
    yield "documents", lambda: _filled("--- a\n" * (signs // 3), 1)
    yield "long", lambda: _filled("x" * (LONGEST_IRQ_AFFINITY - 32), 1, "mask: [", "]")


def _for_each_container(prefix, value, count=MOST_ANNOTATIONS) -> Pod:
    return lambda: {"annotations": {f"{prefix}{name or 'app'}": value() for name in range(count)}}


def _every_key():
    """Many annotations for the whole pod, which each container's are laid over."""
    valid = {key: word for key, read in KEYS.items() for word in itertools.islice(_valid_words(read), 1)}
    of_pod = {f"{DOMAIN}/{key}": valid[f"{key}.{DOMAIN}/"] for key in READERS if f"{key}.{DOMAIN}/" in valid}
    of_pod |= {key.removesuffix("/container."): word for key, word in valid.items() if key.endswith("container.")}
    rest = range(MOST_ANNOTATIONS - len(of_pod))
    of_pod = dict(itertools.islice(of_pod.items(), MOST_VALUES - 1))
    return {"annotations": of_pod | {f"movable.{DOMAIN}/{name or 'app'}": "true" for name in rest}}


def _rules(zones, mode=""):
    def pod():
        values = zones(), f"g{next(_numbers) % 50}", f"h{next(_numbers) % 3}"
        return {"annotations": {key: value + mode for key, value in zip(RULE_ANNOTATIONS, values, strict=True)}}

    return pod


def costly_pods() -> dict[str, dict[str, Pod]]:
    """By annotation or other input, and then by the form of its value."""
    pods = {}
    for prefix, read in KEYS.items():
        forms = {form: _for_each_container(prefix, value) for form, value in _values(read)}
        if prefix.startswith(("irq-affinity.", "policy.")):
            for signs in (MOST_SEPARATORS // each for each in (2, MOST_COMPLAINTS, MOST_YAML_VALUES)):
                forms |= {f"{form}, {signs} signs": _for_each_container(prefix, each) for form, each in _yaml(signs)}
        pods[prefix.partition("/")[0]] = forms
    mistyped = {"ours": f"single-numa-nod#.{DOMAIN}/c", "the peer's": f"prefer-isolated-cpu#.{PEER_DOMAIN}"}
    variables = {"claims": lambda: f"{CLAIM_VARIABLE}{next(_numbers)}=", "CPUs": lambda: "NUMAPIN_CPUS="}
    return pods | {
        "mistyped keys": {
            form: lambda key=key: {
                "annotations": {key.replace("#", str(next(_numbers))): "true" for _ in range(MOST_ANNOTATIONS)}
            }
            for form, key in mistyped.items()
        },
        "every key at once": {"valid": _every_key},
        "rules": {
            "every NUMA node": _rules(lambda: f"0-1023={next(_numbers) % 9999}"),
            "ranked": _rules(lambda: ",".join(f"{node}={next(_numbers) % 10}" for node in range(24))),
            "strict": _rules(lambda: "0,1", ":strict"),
        },
        "labels": {"the most": lambda: {"labels": {f"{n}-{next(_numbers)}": "x" * 63 for n in range(MOST_LABELS)}}},
        "variables": {
            form: lambda name=name: {
                "env": [_filled(f"{next(_numbers) % 10}", 1000, name()) for _ in range(MOST_VARIABLES)]
            }
            for form, name in variables.items()
        }
        | {"different CPUs": lambda: {"env": [f"NUMAPIN_CPUS={_different_cpus()}" for _ in range(MOST_VARIABLES)]}},
    }


def listing(pod: Pod, count, namespace="default") -> bytes:
    """A SynchronizeRequest with so many running Burstable pods of one container."""
    request = wire.SynchronizeRequest()
    for _ in range(count):
        carried = pod()
        env = [each.encode() for each in carried.pop("env", ())]
        sandbox = cgroup_values.sandbox(f"pod-{next(_numbers)}", cpu=0.01, namespace=namespace)
        listed = ParseDict(sandbox, request.pods.add())
        listed.labels.update(carried.get("labels", {}))
        listed.annotations.update(carried.get("annotations", {}))
        running = cgroup_values.container(sandbox, cpu=0.01) | {"state": wire.CONTAINER_RUNNING}
        ParseDict(running, request.containers.add()).env.extend(env)
    return request.SerializeToString()


@cache
def _plan():
    """The first 199 pools are for pods that name them, so they add little to a plain pod's cost."""
    pools = [{"name": pool_name(number), "namespaces": ["*"], "per": "pod"} for number in range(POOLS - 1)]
    pools.append({"name": "joined", "namespaces": ["members"], "per": "node", "match": {}})
    return make_plan(synthetic(2, 2, 16, 2).layout(), read_config({"pools": pools}))


def synchronizer(payload, root) -> Callable[[], ResourceManager]:
    """Returns the work that a new agent does between reading the request and having its reply."""
    manager = ResourceManager(_plan(), Ledger(), MemoryStore(), Snapshots(), lambda _: None)
    events = Events(manager, DeviceLocator(HostPaths.under(root).sys))

    def synchronize():
        request = wire.SynchronizeRequest.FromString(trimmed(payload, events.wanted))
        events.synchronize(request.pods, request.containers)
        return manager

    return synchronize
