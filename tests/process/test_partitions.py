"""The three ways of keeping others off exclusive CPUs, in the real agent."""

import time

import pytest
from click.testing import CliRunner
from google.protobuf.json_format import ParseDict

from numapin.cli.main import numapin
from numapin.guard.answers import Answers
from numapin.nri.wire import nri_pb2 as wire
from numapin.topology.cpuset import parse_cpulist
from tests.support.agent import OWN_POD_UID, Agent, eventually
from tests.support.cpuset_kernel import CpusetKernel, KernelRuntime
from tests.support.runtime import BURSTABLE, NEW_NRI, OLD_NRI, FakeRuntime

EVERY_CPU, POOL = parse_cpulist("0-15"), parse_cpulist("1-7,9-15")


def config(partitions):
    return {"reservedCPUs": "0,8", "liftQuota": False, "isolation": {"partitions": partitions}}


def crowd(runtime, count=6):
    return [runtime.run(f"web-{number}", BURSTABLE, cpu=0.1) for number in range(count)]


def is_isolated(runtime, container):
    cpus = container.cpus
    return runtime.runs_on(container) == cpus and runtime.kernel.runs_on() == EVERY_CPU & ~cpus


def restarted_by_the_guard(runtime, pod):
    container = runtime.create_container(pod, cpu=2)
    event = wire.EventRequest(pod=ParseDict(pod, wire.PodSandbox()), container=container.spec)
    reply = wire.CreateContainerResponse.FromString(
        Answers(runtime.paths, refuse=True).create(event.pod, event.container)
    )
    container.change(reply.adjust.linux.resources)
    runtime.start_container(container)
    return container


def test_a_partition_from_its_start_to_the_release(root):
    kernel = CpusetKernel(root)
    with KernelRuntime(root, kernel) as runtime, Agent(root, config("auto")) as agent:
        runtime.wait_for_plugin()
        shared = crowd(runtime)
        first = runtime.run("first", cpu=2)
        assert is_isolated(runtime, first)
        runtime.delete(first)
        eventually(lambda: not kernel.listed())
        db = runtime.run("db", cpu=2)
        assert is_isolated(runtime, db)
        assert ({runtime.runs_on(each) for each in shared}, runtime.batches) == ({POOL & ~db.cpus}, [])

        agent.kill()
        runtime.stop_container(db)
        db = restarted_by_the_guard(runtime, db.pod)
        assert is_isolated(runtime, db)
        agent.start()
        eventually(lambda: runtime.synchronizations == 2)
        assert (is_isolated(runtime, db), runtime.batches) == (True, [])

        runtime.resize(db, 4)
        assert (db.cpus.bit_count(), is_isolated(runtime, db)) == (4, True)

        agent.configure(config("off"))
        eventually(lambda: runtime.partition(db) == "member" and not kernel.listed())
        assert {runtime.runs_on(each) for each in shared} == {POOL & ~db.cpus}
        agent.configure(config("auto"))
        eventually(lambda: is_isolated(runtime, db))

        agent.kill()
        agent.start()
        eventually(lambda: runtime.synchronizations == 3)
        released = CliRunner().invoke(numapin, ["release", f"--host-root={root}"])
        assert released.exit_code == 0, released.output
        assert (kernel.listed(), runtime.partition(db), kernel.refused) == ({}, "member", [])
        assert {runtime.runs_on(each) for each in (db, *shared)} == {EVERY_CPU}
        assert "no cpuset partition" not in agent.log


@pytest.mark.parametrize("nri_version", [NEW_NRI, OLD_NRI], ids=["unsolicited", "prompted"])
def test_cgroups_are_narrowed_at_once_and_the_runtime_is_told_after_the_start(root, nri_version):
    kernel = CpusetKernel(root)
    with KernelRuntime(root, kernel, nri_version=nri_version, cri=True) as runtime, Agent(root, config("off")):
        runtime.run("numapin", BURSTABLE, cpu=0.05, uid=OWN_POD_UID)
        runtime.wait_for_plugin()
        shared = crowd(runtime)
        runtime.batches.clear()

        db = runtime.create_container(runtime.run_pod("db", "Guaranteed", cpu=2), cpu=2)
        assert {runtime.runs_on(each) for each in shared} == {POOL & ~db.cpus}
        time.sleep(0.2)
        assert runtime.batches == []
        runtime.start_container(db)
        eventually(lambda: {each.cpus for each in shared} == {POOL & ~db.cpus})

        runtime.delete(db)
        eventually(lambda: {runtime.runs_on(each) for each in shared} == {POOL})
        assert set(runtime.batches) == {1}


def test_without_cgroups_the_reply_narrows_everybody_and_cpus_go_back_in_small_batches(root):
    with FakeRuntime(root) as runtime, Agent(root, config("auto")):
        runtime.wait_for_plugin()
        shared = crowd(runtime, 10)
        db = runtime.run("db", cpu=2)
        runtime.delete(db)
        eventually(lambda: {each.cpus for each in shared} == {POOL})
        assert (runtime.batches, dict(db.spec.linux.resources.unified)) == ([10, 4, 4, 2], {})
