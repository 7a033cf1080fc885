from dataclasses import replace

import pytest

from numapin.host.cgroups import Cgroups
from numapin.model.workloads import NO_QUOTA, Qos
from tests.support.builders import demand, sandbox
from tests.unit.tuning.test_pod_quotas import Host


@pytest.mark.parametrize("version", [1, 2])
async def test_a_limit_below_the_claim_throttles_neither_the_container_nor_its_pod(tmp_path, version):
    """Under dra.nodeAllocatable a pod does not repeat its claim, and a 1.36 kubelet does not add it to the limits."""
    host = Host(tmp_path, version)
    host.reconfigure(dra={"nodeAllocatable": True})
    pod = replace(sandbox("db", Qos.BURSTABLE, 0.1), cgroup_parent="/kubepods/db", quota=10_000)
    host.tree.set_quota(pod.cgroup_parent, pod.quota)
    running = host.create(pod, "main", demand(0.1), claim_tokens=(host.claim("db", {1: 4}).token,))
    await host.tune()
    assert (running.cgroup.quota, Cgroups(host.tree.root).read_quota(pod.cgroup_parent)) == (NO_QUOTA, NO_QUOTA)
