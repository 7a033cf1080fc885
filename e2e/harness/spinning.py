"""How much CPU time a pod gets when it wants all of its CPUs."""

import re

from e2e.harness.shell import eventually

SECONDS = 3
LEAST_SHARE = 0.8  # of each CPU; the spinners take a moment to start


def assert_unthrottled(cluster, pods, pod):
    """Spins on each of the pod's CPUs, and reads its cgroup at every level: crun's child alone can hide a quota."""
    for attempt in eventually(seconds=20):  # the kubelet ends a shrink by setting the pod's quota again
        with attempt:
            cgroup = pods.cgroup(pod)
            # A quota of exactly the pod's CPUs throttles too rarely for a short spin to show it.
            assert min(cgroup.quotas) > len(cgroup.cpus)
    spinners = (f"taskset {1 << cpu:x} timeout {SECONDS} sh -c 'while :; do :; done' &" for cpu in cgroup.cpus)
    before = _counters(pods, pod)

    cluster.kubectl("exec", pod, "--", "sh", "-c", f"{' '.join(spinners)} wait")

    for (used_before, throttled_before), (used, throttled) in zip(before, _counters(pods, pod), strict=True):
        assert throttled == throttled_before
        assert used - used_before > LEAST_SHARE * SECONDS * len(cgroup.cpus)


def _counters(pods, pod):
    """The seconds used and the periods throttled, at each level."""
    text = pods.in_cgroup(pod, "for level in $levels; do cat $level/cpu.stat; done")
    used, throttled = (re.findall(rf"^{row} (\d+)", text, re.MULTILINE) for row in ("usage_usec", "nr_throttled"))
    assert len(used) >= 2
    return [(int(micros) / 1e6, int(periods)) for micros, periods in zip(used, throttled, strict=True)]
