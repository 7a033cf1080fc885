"""The kubelet's file, drop-in files and flags, merged as the kubelet merges them."""

import shutil

import pytest

from numapin.config.file import read_config
from numapin.host.kubelet import LaunchFinder, read_kubelet
from numapin.host.paths import HostPaths
from numapin.topology.cpuset import format_cpulist
from tests.support.sysfs import write_file

MAIN = "var/lib/kubelet/config.yaml"
USUAL = ("--config=/var/lib/kubelet/config.yaml", "--config-dir", "/etc/kubelet.d")


def write(root, files):
    for path, text in files.items():
        write_file(root / path, text)


def start(root, *arguments, pid=700, uid=0, nested=""):
    write_file(root / f"proc/{pid}/status", f"Name:\tkubelet\nUid:\t{uid}\t{uid}\nNSpid:\t{pid}{nested}")
    (root / f"proc/{pid}/cmdline").write_text("".join(f"{word}\0" for word in ("/usr/bin/kubelet", *arguments)))


def read(root, **overrides):
    paths = HostPaths.under(root, **overrides)
    return read_kubelet(paths.kubelet_dir, LaunchFinder(paths)())


def reserved(settings):
    assert settings.doubt is None
    return format_cpulist(settings.reserved_cpus) if settings.reserved_cpus else settings.reserved_millis


def listing(cpus):
    return f'reservedSystemCPUs: "{cpus}"'


def node(allocatable):
    return {"status": {"capacity": {"cpu": "16"}, "allocatable": {"cpu": allocatable}}}


@pytest.mark.parametrize(
    ("drop_ins", "flags", "expected"),
    [
        ({"10.conf": listing("7,15")}, [], "7,15"),
        ({"10.conf": listing("1"), "9.conf": listing("2")}, [], "2"),
        ({"a/z.conf": listing("1"), "a.conf": listing("2"), "a-b.conf": listing("3")}, [], "2"),
        ({"10.conf": listing("1"), "20/deep/a.conf": listing("2")}, [], "2"),
        ({"10.yaml": listing("1"), "10.conf.bak": listing("2"), "20.conf": "maxPods: 5"}, [], "0,8"),
        ({"10.conf": "reservedSystemCPUs: null"}, [], 300),
        ({"10.conf": 'reservedSystemCPUs: ""\nkubeReserved: {memory: 1Gi}'}, [], 300),
        ({"10.conf": 'reservedSystemCPUs: ""\nkubeReserved: {cpu: null}'}, [], 200),
        ({"10.conf": listing("1")}, ["--reserved-cpus=2", "--v", "2", "--reserved_cpus", "0,4"], "0,4"),
        ({"10.conf": ""}, ["--reserved-cpus=", "--kube-reserved=memory=1Gi"], 200),
        ({"10.conf": ""}, ["--reserved-cpus=", "--kube-reserved", "cpu=1, pid=5", "--kube-reserved=memory=1Gi"], 1200),
    ],
)
def test_drop_ins_override_the_file_and_flags_override_both(tmp_path, drop_ins, flags, expected):
    write(tmp_path, {MAIN: listing("0,8") + "\nkubeReserved: {cpu: 100m}\nsystemReserved: {cpu: 200m}"})
    write(tmp_path / "etc/kubelet.d", drop_ins)
    start(tmp_path, *USUAL, *flags)
    assert reserved(read(tmp_path)) == expected


def test_a_file_that_the_command_line_does_not_name_counts_for_nothing(tmp_path):
    write(tmp_path, {MAIN: listing("0,8"), "etc/default/kubelet": "KUBELET_EXTRA_ARGS=--reserved-cpus=1"})
    start(tmp_path, "--v=2")
    assert reserved(read(tmp_path)) == 0


@pytest.mark.parametrize("impostor", [{"uid": 1000}, {"nested": "\t1"}], ids=["a user's", "a pod's"])
def test_another_program_of_that_name_is_not_the_kubelet(tmp_path, impostor):
    write(tmp_path, {MAIN: listing("0,8")})
    start(tmp_path, "--reserved-cpus=0-14", **impostor)
    assert reserved(read(tmp_path)) == "0,8"


def test_the_flags_stand_while_the_kubelet_restarts(tmp_path):
    find = LaunchFinder(HostPaths.under(tmp_path))
    start(tmp_path, "--reserved-cpus=1")
    first = find()
    shutil.rmtree(tmp_path / "proc/700")
    assert find() == first
    start(tmp_path, "--reserved-cpus=2", pid=800)
    assert (first.overrides, find().overrides) == ({"reservedSystemCPUs": "1"}, {"reservedSystemCPUs": "2"})


@pytest.mark.parametrize(
    "files",
    [
        {MAIN: listing("0,8"), "var/lib/kubelet/kubeadm-flags.env": 'KUBELET_KUBEADM_ARGS="--v=2 --reserved-cpus=0,4"'},
        {
            "var/lib/kubelet/kubeadm-flags.env": 'KUBELET_KUBEADM_ARGS="--reserved-cpus=1"',
            "etc/sysconfig/kubelet": "\ufeff# it's --reserved-cpus=2\rKUBELET_EXTRA_ARGS=--v=2 --reserved-cpus 0,4\r",
        },
        {
            MAIN: listing("0,8"),
            "etc/default/kubelet": 'KUBELET_EXTRA_ARGS="--v=2 \\\r\n  --config-dir=/etc/k.d"',
            "etc/k.d/a.conf": listing("0,4"),
        },
        {"home/kubernetes/kubelet-config.yaml": listing("0,4")},
        {
            "etc/kubernetes/kubelet/config.json": '{"reservedSystemCPUs": "0,8"}',
            "etc/kubernetes/kubelet/config.json.d/40-nodeadm.conf": '{"reservedSystemCPUs": "0,4"}',
        },
        {"opt/azure/containers/provision.sh": "", "etc/default/kubelet": "KUBELET_FLAGS=--v=2 --reserved-cpus=0,4"},
        {"etc/kubernetes/kubelet.conf": listing("0,4"), "etc/openshift/kubelet.conf.d/20.conf": "maxPods: 5"},
        {MAIN: "", "var/lib/rancher/k3s/agent/etc/kubelet.conf.d/10.conf": listing("0,4")},
        {"var/lib/rancher/rke2/agent/etc/kubelet.conf.d/10.conf": listing("0,4")},
        {
            "var/snap/microk8s/current/args/kubelet": '--eviction-hard="a<1,b<2"\n--config=${SNAP_DATA}/args/k.yaml',
            "var/snap/microk8s/current/args/k.yaml": listing("0,4"),
        },
        {"etc/cri/containerd.toml": "", "etc/kubernetes/kubelet.yaml": listing("0,4")},
    ],
    ids=["kubeadm", "rpm", "deb", "gke", "eks", "aks", "openshift", "k3s", "rke2", "microk8s", "talos"],
)
def test_without_the_command_line_each_platforms_files_are_found(tmp_path, files):
    write(tmp_path, files)
    assert reserved(read(tmp_path)) == "0,4"


def test_the_drop_ins_and_the_flags_can_be_named(tmp_path):
    write(tmp_path, {MAIN: listing("0,8"), "d/a.conf": listing("1"), "flags": "--cpu-manager-policy=static"})
    settings = read(tmp_path, kubelet_config_dir=tmp_path / "d", kubelet_flags=tmp_path / "flags")
    assert (reserved(settings), settings.cpu_manager_policy) == ("1", "static")


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "its configuration cannot be seen"),
        ({MAIN: ""}, "its configuration cannot be seen"),
        ({MAIN: "maxPods: 5"}, "the Node shows that it reserves 2000m, but its files give 0m"),
        ({MAIN: listing("lots")}, "its configuration cannot be read"),
        ({MAIN: listing("0,8"), "etc/default/kubelet": "A=--config-dir=/etc/k.d"}, "etc/k.d: No such file"),
        ({MAIN: listing("0,8"), "etc/default/kubelet": 'A="--v=2'}, "etc/default/kubelet: No closing quotation"),
        ({MAIN: listing("0,8"), "etc/default/kubelet": "A=--config-dir=/d", "d/a.conf": "{"}, "d/a.conf"),
    ],
)
def test_what_cannot_be_known_is_said_unless_it_does_not_matter(tmp_path, files, cause):
    write(tmp_path, files)
    settings, default = read(tmp_path), read_config({})
    assert cause in settings.with_node(node("14")).unknown_reservation(default)
    assert settings.with_node(node("14")).unknown_reservation(read_config({"reservedCPUs": "0,4"})) is None
    for allocatable in ("16", "15890m"):  # no list of CPUs leaves these
        assert settings.with_node(node(allocatable)).unknown_reservation(default) is None


def test_a_mounted_file_that_the_host_has_replaced_is_in_doubt(tmp_path):
    write(tmp_path, {"old": listing("0,8"), "var/lib/kubelet/cpu_manager_state": "{}"})
    with (tmp_path / "old").open() as held:  # like a mount, the link leads to the open file and not to its name
        (tmp_path / MAIN).symlink_to(f"/proc/self/fd/{held.fileno()}")
        assert reserved(read(tmp_path)) == "0,8"
        (tmp_path / "old").unlink()
        assert "config.yaml has been replaced" in read(tmp_path).doubt
