"""The proof of quiet, from the real agent."""

import json

from tests.support.cgroups import CgroupTree
from tests.support.cli import run, run_json
from tests.support.noise import write_interrupts, write_stat
from tests.support.runtime import GUARANTEED


def test_explain_and_the_metrics_show_the_noise_on_a_container_s_own_cpus(root, runtime, agent):
    tree, pod = CgroupTree(root), runtime.run_pod("db", GUARANTEED, cpu=2)
    path, parent = runtime.run_container(pod, cpu=2).spec.linux.cgroups_path, pod["linux"]["cgroup_parent"]
    unknown = " ".join(run("explain", "db", "--host-root", root).stdout.split())
    assert f"Interrupts: unknown: cannot read {root}/proc/interrupts: No such file or directory" in unknown
    assert "Throttled: unknown: cannot read cpu.stat" in unknown
    assert "numapin_exclusive_interrupts_total{" not in agent.get("/metrics")[1]

    def advance(step):
        write_interrupts(root, {"24": {0: 900 * step, 9: 40 * step}, "LOC": {1: 250 * step, 9: 5 * step}})
        write_stat(root, {0: 50 * step, 1: 3 * step, 9: 2 * step})
        tree.write(path, "cpu.stat", f"usage_usec {4_500_000 * step}\nthrottled_usec 0")
        tree.write(parent, "cpu.stat", f"usage_usec 1\nthrottled_usec {250_000 * step}")
        return run_json("explain", "db", "--host-root", root)["noise"]["app"]

    advance(1)
    noise = advance(2)
    assert (noise["deviceInterrupts"], noise["kernelInterrupts"], noise["unknown"]) == (40, 255, {})
    assert (noise["strangerSeconds"], noise["throttledSeconds"]) == (0.5, 0.25)
    assert noise["busiest"][0] == {
        "row": "24",
        "description": "PCI-MSIX-0000:00:03.0 1-edge virtio0-input.0",
        "count": 40,
    }
    assert agent.metric("exclusive_cpus", first_cpu="1") == 2
    assert agent.metric("exclusive_interrupts_total", first_cpu="1", source="device") == 40
    assert agent.metric("exclusive_stranger_seconds_total") == 0.5
    assert agent.metric("exclusive_throttled_seconds_total") == 0.25

    listed = {each["check"]: each for each in doctor(root)["noise"]}
    assert "nohz_full=1-7,9-15" in listed["tick"]["fix"]
    assert listed["rcu"]["result"] == "unknown"


def doctor(root):
    return json.loads(run("doctor", "--host-root", root, "-o", "json").stdout)
