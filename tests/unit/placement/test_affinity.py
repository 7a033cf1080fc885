import pytest
from pydantic import ValidationError

from numapin.config.affinity import AffinityRule
from numapin.placement.affinity import PodRules, RuleBook, read_rules
from numapin.topology.cpuset import members


def configured(rule_type, **fields):
    return AffinityRule.model_validate({"name": "admin", "type": rule_type, "selector": {}, **fields})


class Host:
    """Places each pod on the allowed node that ranks first."""

    def __init__(self, nodes=2, rules=()):
        self.node_ids = (1 << nodes) - 1
        self.rules = rules
        self.book = RuleBook()
        self.namespaces = {}
        self.homes = {}

    def advise(self, uid):
        return self.book.located(self.nodes_of).advise(self.namespaces[uid], uid, self.node_ids)

    def nodes_of(self, uid):
        return 1 << self.homes[uid] if uid in self.homes else 0

    def stop(self, uid):
        self.book = self.book.with_pod(self.namespaces[uid], uid, PodRules())

    def start(self, uid, namespace="default", labels=None, **annotations):
        annotations = {f"numapin.dev/{key}": value for key, value in annotations.items()}
        rules, self.complaints = read_rules(namespace, labels or {}, annotations, self.rules, self.node_ids)
        self.book, self.namespaces[uid] = self.book.with_pod(namespace, uid, rules), namespace
        advice = self.advise(uid)
        if advice and advice.allowed:
            self.homes[uid] = min(members(advice.allowed), key=advice.rank.get)
        return self.homes.get(uid)


def test_a_pod_without_rules_gets_no_advice():
    host = Host(rules=[configured("apart", selector={"matchLabels": {"app": "db"}})])
    host.start("web", labels={"app": "web"})

    assert host.advise("web") is None


def test_soft_apart_replicas_all_run_and_are_balanced():
    host = Host()

    assert [host.start(f"db{index}", apart="db") for index in range(5)] == [0, 1, 0, 1, 0]
    assert list(map(str, host.advise("db4").broken(0b01))) == [
        'numapin.dev/apart "db" leaves no NUMA node, since others of the group run on each'
    ]
    assert not host.advise("db4").dropped


def test_a_third_strict_replica_is_refused_until_another_leaves():
    host = Host()

    assert [host.start(f"db{index}", apart="db:strict") for index in range(3)] == [0, 1, None]
    assert 'numapin.dev/apart "db" leaves no NUMA node' in str(*host.advise("db2").why_not(0))
    assert host.advise("db0").allowed == 0b01

    host.stop("db1")
    assert host.advise("db2").allowed == 0b10


@pytest.mark.parametrize(("mode", "allowed"), [("soft", 0b1111), ("strict", 0b0100)])
def test_together_follows_the_first_pod(mode, allowed):
    host = Host(4)
    host.start("db", zones="2", together="shop")

    assert host.start("cache", together=f"shop:{mode}") == 2
    assert host.advise("cache").allowed == allowed
    assert host.advise("cache").partners == {"db"}


def test_a_pod_that_comes_first_takes_its_partner_s_zones():
    host = Host()
    host.start("db", zones="1", together="shop")
    del host.homes["db"]

    assert host.start("cache", together="shop") == 1


@pytest.mark.parametrize("zones", ["3=2,1=1", " 1, 3 = 5 ,", "node-3=1,node-1", "1-2,3=1:Soft"])
def test_the_highest_priority_wins(zones):
    host = Host(4)

    assert host.start("pod", zones=zones) == 3
    assert not host.complaints


def test_replicas_spread_over_their_listed_zones_only():
    host = Host(4)

    assert [host.start(f"db{index}", zones="3=2,1=1", apart="db") for index in range(4)] == [3, 1, 3, 1]


def test_a_strict_zone_that_the_machine_lacks_refuses_the_pod():
    host = Host()

    assert host.start("pod", zones="5:strict") is None
    assert host.complaints == ['numapin.dev/zones "5" lists NUMA node 5, but this machine has CPUs only on 0-1']


@pytest.mark.parametrize(
    ("key", "value", "complaint"),
    [
        ("apart", "db:stirct", 'did you mean "strict"?'),
        ("apart", "", "is not a group name"),
        ("together", "a\x1b[2J", r'"a\x1b[2J" is not a group name'),
        ("together", "x" * 129, "at most 128 characters"),
        ("zones", "first", 'cannot read "first"'),
        ("zones", "0,0=1", "listed twice"),
        ("zones", "0-9999", "from 0 to 1023"),
        ("zones", "0=-1", "cannot read"),
    ],
)
def test_a_malformed_annotation_is_reported_and_ignored(key, value, complaint):
    host = Host()
    host.start("pod", **{key: value})

    assert host.advise("pod") is None
    [message] = host.complaints
    assert message.startswith(f"numapin.dev/{key} is ignored")
    assert complaint in message


def test_a_contradiction_drops_the_soft_rules_with_the_reason_but_not_a_strict_one():
    host = Host()
    host.start("a", together="x", apart="y")

    assert host.start("b", together="x", apart="y:strict") == 1
    assert list(map(str, host.advise("b").dropped)) == [
        'numapin.dev/together "x" is dropped: the same workloads are to be both together and apart'
    ]


def test_a_conflict_in_one_group_leaves_the_same_zones_rule_of_other_pods():
    host = Host()
    host.start("a", together="x", zones="0")
    host.start("b", together="x", zones="1")

    assert host.start("bystander", zones="1") == 1


def test_namespaces_neither_see_nor_drop_each_other_s_rules():
    host = Host(rules=[configured("apart", strict=True, selector={"matchLabels": {"app": "db"}})])
    host.start("db0", "shop", {"app": "db"}, apart="db")
    host.start("db1", "shop", {"app": "db"}, apart="db")
    before = host.advise("db1")

    assert host.start("x0", "other", {"app": "db"}, apart="db", together="db") == 0
    host.start("x1", "other", {"app": "db"}, apart="db", together="db")

    assert host.advise("x1").dropped
    assert host.advise("db1") == before


def test_an_administrator_s_rule_outranks_a_pod_s_and_is_never_dropped_by_it():
    host = Host(rules=[configured("apart")])

    assert [host.start(uid, together="us", zones="0") for uid in "ab"] == [0, 1]
    assert not host.advise("b").dropped
    assert len(host.advise("b").broken(0b10)) == 2


def test_a_pod_cannot_leave_an_administrator_s_strict_zones():
    host = Host(rules=[configured("zones", zones=[0], strict=True)])

    assert host.start("pod", zones="1:strict") is None
    assert str(*host.advise("pod").why_not(1)) == 'the configured zones rule "admin" asks for NUMA node 0'


def test_a_pod_that_two_zones_rules_select_drops_neither():
    host = Host(rules=[configured("zones", zones=0, selector={"matchLabels": {"a": 1}}), configured("zones", zones=1)])

    assert host.start("both", labels={"a": "1"}) == 0
    assert host.start("second") == 1


@pytest.mark.parametrize(
    ("expression", "selected"),
    [
        ({"operator": "In", "values": ["db"]}, [True, False, False]),
        ({"operator": "NotIn", "values": ["db"]}, [False, True, True]),
        ({"operator": "Exists"}, [True, True, False]),
        ({"operator": "DoesNotExist"}, [False, False, True]),
    ],
)
def test_selectors_match_as_in_kubernetes(expression, selected):
    rule = configured("apart", namespaces=["shop"], selector={"matchExpressions": [{"key": "app", **expression}]})

    assert [
        bool(read_rules("shop", labels, {}, [rule], 1)[0]) for labels in ({"app": "db"}, {"app": "web"}, {})
    ] == selected
    assert not any(read_rules("other", labels, {}, [rule], 1)[0] for labels in ({"app": "db"}, {}))


@pytest.mark.parametrize(
    ("rule_type", "fields", "problem"),
    [
        ("zones", {}, 'needs "zones"'),
        ("apart", {"zones": "0"}, 'takes no "zones"'),
        ("zones", {"zones": "0;1"}, "cannot read"),
        ("apart", {"selector": {"matchExpressions": [{"key": "a", "operator": "In"}]}}, "needs values"),
    ],
)
def test_a_malformed_configured_rule_is_refused(rule_type, fields, problem):
    with pytest.raises(ValidationError, match=problem):
        configured(rule_type, **fields)
