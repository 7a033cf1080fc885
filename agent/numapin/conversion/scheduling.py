"""The scheduling classes of nri-plugins, which pods name in an annotation and policies give by default."""

from collections.abc import Mapping

from numapin.conversion.keys import Json, Keys
from numapin.text import quoted

_REAL_TIME = ("fifo", "rr")
_OTHERS = {"batch": "batch", "idle": "idle", "other": "none", "none": "none"}


def read_classes(spec: Keys) -> dict[str, str]:
    """By name, each as `scheduling-policy` spells it."""
    classes = {}
    for keys in spec.sections("schedulingClasses"):
        name, policy = keys.take("name", str, ""), keys.take("policy", str, "") or "none"
        if policy in _REAL_TIME:
            classes[name] = f"{policy}:{keys.take('priority', int, 1)}"
        else:
            classes[name] = _OTHERS.get(policy, "none")
            if policy not in _OTHERS:
                keys.lose("policy", "numapin sets only fifo, rr, batch and idle")
    return classes


def default_for(name: str, classes: Mapping[str, str], keys: Keys, key: str) -> Json:
    """A pool's `defaults` for the class that `key` names."""
    if name and name not in classes:
        raise keys.error(key, f"there is no scheduling class {quoted(name)}")
    return {"scheduling-policy": classes[name]} if name else {}


def is_real_time(policy: str) -> bool:
    return policy.partition(":")[0] in _REAL_TIME
