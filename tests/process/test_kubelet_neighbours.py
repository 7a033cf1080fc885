"""The real agent beside a kubelet: what it takes from its configuration, and what it serves in its place."""

from numapin.topology.cpuset import members, parse_cpulist
from tests.support import pod_resources as api
from tests.support.agent import Agent, eventually
from tests.support.cli import run_json
from tests.support.sysfs import write_file


def problems(root):
    return {each["kind"]: each["message"] for each in run_json("status", "--host-root", root)["summary"]["findings"]}


def test_the_cpus_of_a_drop_in_are_never_granted(root, runtime):
    write_file(root / "var/lib/kubelet/config.yaml", 'reservedSystemCPUs: "0,8"')
    write_file(root / "etc/kubelet.d/10.conf", 'reservedSystemCPUs: "0,4"')
    write_file(
        root / "proc/70/cmdline", "kubelet\0--config=/var/lib/kubelet/config.yaml\0--config-dir=/etc/kubelet.d\0"
    )
    with Agent(root, config={}) as agent:
        agent.wait_ready()
        assert runtime.run("db", cpu=14).cpus == parse_cpulist("1-3,5-15")
        assert "reservation" not in problems(root)


def test_an_agent_that_cannot_see_the_drop_ins_says_so(root, runtime):
    write_file(root / "var/lib/kubelet/kubeadm-flags.env", 'KUBELET_KUBEADM_ARGS="--config-dir=/etc/kubelet.d"')
    with Agent(root, config={}) as agent:
        agent.wait_ready()
        assert "etc/kubelet.d: No such file" in problems(root)["reservation"]
        assert agent.log.count("cannot tell which CPUs the kubelet keeps") == 1
        agent.configure({"reservedCPUs": "0,4"})
        eventually(lambda: "reservation" not in problems(root))


def test_the_pod_resources_api_is_served_with_the_kubelets_devices(root, runtime, agent):
    socket, device = root / "var/lib/numapin/pod-resources/kubelet.sock", api.device(2, 0)
    answers = {("List", b""): api.pod("db", api.container("app", device))}
    database = runtime.run("db", cpu=2)
    with api.kubelet_serving(root / "var/lib/kubelet/pod-resources/kubelet.sock", answers):
        eventually(socket.exists)
        assert device + api.cpus(3, *members(database.cpus)) in api.call(socket, "List")
    assert agent.stop() == 0
    assert not socket.exists()
