import ast
import json
from string import Formatter

from numapin.model.reasons import ABOUT_MEMORY
from numapin.model.records import from_record, to_record
from numapin.placement import Why
from tests.support.builders import GIB, Node
from tests.support.shared import CHECKOUT


def test_every_reason_is_given_the_facts_that_its_sentence_needs():
    """A sentence is made only when shown, so a missing fact would fail far from its cause."""
    used = set()
    for path in (CHECKOUT / "agent").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "Why":
                used.add(node.attr)
            if isinstance(node, ast.Call) and getattr(getattr(node.func, "value", None), "id", "") == "Why":
                fields = {field for _, field, _, _ in Formatter().parse(Why[node.func.attr].value) if field}
                assert {keyword.arg for keyword in node.keywords} == fields, f"{path}:{node.lineno}"
    assert used >= Why.__members__.keys()


def test_facts_are_spelled_for_people():
    assert str(Why.SHARED_HEADROOM(count=1, spare=0, free=2, requested=1500)) == (
        "asked for 1 exclusive CPU, but only 0 of the 2 free ones can be given: shared containers request 1500m"
    )
    assert str(Why.NAMED_DEVICE_ON(device="eth\x1b{0}", nodes=0b110)) == 'device "eth\\x1b{0}" is on NUMA node 1-2'


def _moved_grant_with_a_memory_note():
    node = Node()
    running = node.guaranteed(2, {"movable": "true", "memory-nodes": "0-1,7"}, memory=GIB)
    node.manager.move([running.id], 1)
    (grant,) = node.manager.ledger
    return grant


def test_the_store_keeps_the_kinds():
    grant = _moved_grant_with_a_memory_note()
    restored = from_record(json.loads(json.dumps(to_record(grant))))
    assert restored == grant
    assert [each.kind for each in (restored.decision.rule, *restored.decision.unmet)] == [Why.MOVED, Why.MEMORY_ABSENT]


def test_a_record_without_kinds_gets_those_that_placement_looks_at():
    record = to_record(_moved_grant_with_a_memory_note())
    del record["reasons"]
    decision = from_record(record).decision
    assert decision.rule.kind is Why.MOVED
    assert [note.kind in ABOUT_MEMORY for note in decision.unmet] == [True]


def test_a_kind_from_a_later_release_still_reads():
    record = to_record(_moved_grant_with_a_memory_note()) | {"reasons": ["NEWER", "NEWER"]}
    assert str(from_record(record).decision.rule) == record["rule"]
