"""Pods that carry far more than numapin reads."""

from numapin.topology.cpuset import parse_cpulist
from tests.support.agent import Agent
from tests.support.runtime import GUARANTEED

JUNK = {f"{number:x}": "" for number in range(50_000)}


def test_rules_and_annotations_apply_among_thousands_of_others(root, runtime):
    rule = {"name": "db", "type": "zones", "zones": "1", "selector": {"matchLabels": {"app": "db"}}}
    pod = runtime.run_pod("labelled", GUARANTEED, 2)
    pod["labels"] = JUNK | {"app": "db"}
    labelled = runtime.run_container(pod, cpu=2)
    with Agent(root, {"reservedCPUs": "0,8", "rules": [rule]}):
        runtime.wait_for_plugin()
        annotated = runtime.run("annotated", cpu=2, annotations=JUNK | {"numapin.dev/zones": "1:strict"})
        assert ((labelled.cpus | annotated.cpus) & parse_cpulist("4-7,12-15")).bit_count() == 4
