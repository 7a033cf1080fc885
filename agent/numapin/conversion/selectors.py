"""A balloon type's namespaces and match expressions, as a pool's `namespaces` and `match`."""

from numapin.conversion.keys import Json, Keys
from numapin.conversion.nri_plugins import EVERY_NAMESPACE, unique
from numapin.model.workloads import Qos
from numapin.text import quoted

POD_LABEL = "pod/labels/"
_FIELDS = {
    **dict.fromkeys(("name", "labels/io.kubernetes.container.name"), "containers"),
    **dict.fromkeys(("namespace", "pod/namespace", "labels/io.kubernetes.pod.namespace"), "namespaces"),
    **dict.fromkeys(("qosclass", "pod/qosclass"), "qos"),
}
_ANY_OF = ("Equals", "In", "Matches", "MatchesAny")
_NONE_OF = ("NotEqual", "NotIn")


def read_selectors(keys: Keys, consequence: str) -> list[Json]:
    """A container matches if any one of them holds. `consequence` is what follows from losing an expression."""
    selectors = [{"namespaces": names}] if (names := keys.take("namespaces", list[str], [])) else []
    for expression in keys.sections("matchExpressions"):
        key, operator = expression.take("key", str, ""), expression.take("operator", str, "")
        selector = _selector(key, operator, [_text(each) for each in expression.take("values", list[object], [])])
        if selector is None:
            expression.lose("", f"a pool cannot match {quoted(f'{key} {operator}')}, so {consequence}")
        else:
            selectors.append(selector)
    return selectors


def membership(selectors: list[Json]) -> Json:
    """With no selector, any namespace may name the pool in an annotation, as it could the balloon type."""
    if not selectors:
        return {"namespaces": [EVERY_NAMESPACE]}
    if all(selector.keys() <= {"namespaces"} for selector in selectors):
        names = [name for selector in selectors for name in selector.get("namespaces", [EVERY_NAMESPACE])]
        return {"namespaces": unique(names), "match": {}}
    return {"namespaces": [EVERY_NAMESPACE], "match": selectors if len(selectors) > 1 else selectors[0]}


def names_one_container(selectors: list[Json]) -> bool:
    """Whether at most one container of a pod can match."""
    names = {name for selector in selectors for name in selector.get("containers", ["*"])}
    return len(names) == 1 and not set("*?[") & set(*names)


def _selector(key: str, operator: str, values: list[str]) -> Json | None:
    field = _FIELDS.get(key)
    if operator == "AlwaysTrue" or (field and (operator == "Exists" or (operator in _ANY_OF and "*" in values))):
        return {}
    if key.startswith(POD_LABEL) and (operator == "Exists" or (operator in _ANY_OF and values)):
        return {"labels": {key.removeprefix(POD_LABEL): ["*"] if operator == "Exists" else values}}
    if field == "qos" and operator in _NONE_OF:
        operator, values = "In", [qos.value for qos in Qos if qos not in values]
    return {field: values} if field and values and operator in _ANY_OF else None


def _text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
