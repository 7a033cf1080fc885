import pytest

from numapin.config.file import read_config
from numapin.config.plan import make_plan
from numapin.host.kubelet import KubeletSettings, read_kubelet
from numapin.topology.cpuset import format_cpulist
from numapin.topology.example import synthetic, two_socket

MACHINE = two_socket().layout()


def node(capacity, allocatable):
    return {"status": {"capacity": {"cpu": capacity}, "allocatable": {"cpu": allocatable}}}


def reserved(settings, machine=MACHINE, **keys):
    return format_cpulist(make_plan(machine, settings.as_default_for(read_config(keys), machine)).reserved)


@pytest.mark.parametrize(
    ("text", "cpus"),
    [
        ('reservedSystemCPUs: "2-3"\nkubeReserved: {cpu: "6"}', "2-3"),
        ("reservedSystemCPUs: 0", "0"),
        ('{"kubeReserved": {"cpu": "1500m"}, "systemReserved": {"cpu": "1"}}', "0-1,8"),
        ("systemReserved:\r\n  cpu: 100m\r\n", "0"),
        ("kubeReserved: {memory: 1Gi}", "0,8"),
        ("", "0,8"),
        ("- a list", "0,8"),
        ("reservedSystemCPUs: lots", "0,8"),
        ("{unclosed", "0,8"),
    ],
)
def test_the_default_reservation_is_the_kubelets(tmp_path, text, cpus):
    (tmp_path / "config.yaml").write_text(text)
    assert reserved(read_kubelet(tmp_path)) == cpus


def test_a_configured_reservation_wins():
    settings = KubeletSettings.from_config({"reservedSystemCPUs": "2-3"})
    assert reserved(settings, reservedCPUs="7") == "7"
    assert reserved(settings, reservedCPUCount=1) == "0"


def test_the_node_object_stands_in_for_the_file(tmp_path):
    assert reserved(read_kubelet(tmp_path).with_node(node("16", "12500m"))) == "0-1,8-9"


def test_the_node_object_overrules_a_file_that_flags_override():
    settings = KubeletSettings.from_config({"reservedSystemCPUs": "2-3"})
    assert reserved(settings.with_node(node("16", "14"))) == "2-3"
    assert reserved(settings.with_node(node("16", "15"))) == "0"
    assert settings.with_node(None) == settings.with_node({"status": {}}) == settings


def test_rounding_up_leaves_a_cpu_for_workloads():
    assert reserved(KubeletSettings(reserved_millis=1500), synthetic(1, 1, 2, 1).layout()) == "0"


def test_the_state_file_shows_a_static_cpu_manager_that_a_flag_turned_on(tmp_path):
    (tmp_path / "config.yaml").write_text("kind: KubeletConfiguration")
    assert read_kubelet(tmp_path).conflict is None
    (tmp_path / "cpu_manager_state").write_text('{"policyName":"static","defaultCpuSet":"0-15","checksum":1}')
    assert "set cpuManagerPolicy: none" in read_kubelet(tmp_path).conflict


def test_what_cannot_be_read_is_unknown(tmp_path):
    (tmp_path / "config.yaml").mkdir()  # what a runtime makes of a missing file that is mounted
    (tmp_path / "cpu_manager_state").write_bytes(b"\0\0\0\0")
    assert read_kubelet(tmp_path) == read_kubelet(tmp_path / "absent") == KubeletSettings()
