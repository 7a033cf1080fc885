"""What `numapin doctor` says of a node with NVIDIA GPUs."""

import pytest

from numapin.doctor.gpus import check_gpus
from tests.support.sysfs import write_file

NODE = {"status": {"capacity": {"cpu": "16", "nvidia.com/gpu": "2"}}}
PACKAGED = "etc/nvidia-container-runtime/config.toml"
OPERATOR = "usr/local/nvidia/toolkit"
HOOK = "usr/share/containers/oci/hooks.d/oci-nvidia-hook.json"
AUTO = '[nvidia-container-runtime]\nmode = "auto"'
OLD = {PACKAGED: AUTO, "usr/lib/x86_64-linux-gnu/libnvidia-container.so.1.9.0": ""}
NEW = {PACKAGED: AUTO, "usr/lib64/libnvidia-container.so.1": "", "usr/lib64/libnvidia-container.so.1.18.0": ""}
CONTAINERD = {"etc/containerd/config.toml": 'version = 3\nimports = ["conf.d/*.toml"]'}
LEGACY_BY_DEFAULT = """
[plugins."io.containerd.cri.v1.runtime".containerd]
default_runtime_name = "gpu"
runtimes.gpu.options.BinaryName = "/usr/bin/nvidia-container-runtime.legacy"
"""
CDI_BY_DEFAULT = """
[crio.runtime]
default_runtime = "gpu"
runtimes.gpu.runtime_path = "/usr/bin/nvidia-container-runtime.cdi"
"""


def container(name, image="nvidia/k8s-device-plugin:v0.17.1", command=(), args=(), **env):
    variables = [{"name": key, "value": value} for key, value in env.items()]
    return {"name": name, "image": image, "command": command, "args": args, "env": variables}


def plugin(**settings):
    return container("nvidia-device-plugin-ctr", **settings)


def toolkit(tag, **env):
    return container("nvidia-container-toolkit-ctr", f"nvidia/k8s/container-toolkit{tag}", **env)


def found(node=NODE, containers=(), root=None):
    pods = [{"spec": {"containers": [each]}} for each in containers]
    return "\n".join(f"{each.result}: {each.message}; {each.fix}" for each in check_gpus(node, pods, root, None))


def assert_says(text, result, part):
    assert text.startswith(f"{result}: ")
    assert part in text
    assert ("PASS_DEVICE_SPECS=true" in text and "1.18 or later" in text) == (result != "ok")


@pytest.mark.parametrize("capacity", [{}, {"nvidia.com/gpu": "0"}, {"nvidia.com/hostdev": "8"}, {"amd.com/gpu": "1"}])
def test_a_node_without_nvidia_gpus_gets_no_finding_whatever_is_installed(tmp_path, capacity):
    for path, content in OLD.items():
        write_file(tmp_path / path, content)
    assert found({"status": {"capacity": capacity}}, [plugin(), toolkit(":v1.17.8")], tmp_path) == ""


@pytest.mark.parametrize(
    "node",
    [
        {"status": {"capacity": {"nvidia.com/mig-1g.5gb": "7"}}},
        {"metadata": {"labels": {"nvidia.com/gpu.present": "true"}}},
    ],
)
def test_gpus_whose_set_up_cannot_be_seen_are_unknown(node):
    assert_says(found(node), "unknown", "--host-root")


@pytest.mark.parametrize(
    ("containers", "result", "part"),
    [
        ([plugin()], "warning", "version and mode cannot be seen"),
        ([plugin(), toolkit(":v1.17.8-ubuntu20.04")], "warning", "1.17 uses its legacy hook, and the device plugin"),
        ([plugin(), toolkit(":v1.18.0")], "ok", "1.18 uses CDI"),
        ([plugin(), toolkit(":v1.19.0", NVIDIA_CONTAINER_RUNTIME_MODE="legacy")], "warning", "set to its legacy hook"),
        ([plugin(), toolkit("@sha256:0123")], "warning", "version and mode cannot be seen"),
        ([plugin(PASS_DEVICE_SPECS="true"), toolkit(":v1.17.8")], "ok", "lists the devices"),
        ([plugin(args=["--pass-device-specs", "--mig-strategy=none"])], "ok", "lists the devices"),
        ([plugin(args=["--pass-device-specs=false"], PASS_DEVICE_SPECS="true")], "warning", "does not list"),
        ([plugin(DEVICE_LIST_STRATEGY="envvar,cdi-cri")], "ok", "through CDI"),
        ([plugin(args=["--device-list-strategy", "cdi-annotations"])], "ok", "through CDI"),
        ([plugin(DEVICE_LIST_STRATEGY="volume-mounts")], "warning", "does not list"),
        ([plugin(CONFIG_FILE="/config/config.yaml")], "unknown", "cannot see"),
        ([container("main", command=["/usr/bin/nvidia-device-plugin"])], "warning", "does not list"),
        ([container("gpu-feature-discovery"), plugin(PASS_DEVICE_SPECS="true")], "ok", "lists the devices"),
        ([container("nvidia-gpu-device-plugin", "example/plugin")], "ok", "lists the devices"),
    ],
)
def test_from_a_workstation_the_nodes_pods_show_the_set_up(containers, result, part):
    assert_says(found(containers=containers), result, part)


@pytest.mark.parametrize(
    ("files", "result", "part"),
    [
        ({}, "unknown", "cannot see"),
        (OLD, "warning", "1.9 uses its legacy hook, and the device plugin's settings cannot be seen"),
        (NEW, "ok", "1.18 uses CDI"),
        (OLD | {PACKAGED: AUTO.replace("auto", "cdi")}, "ok", "mode cdi"),
        (NEW | {PACKAGED: "\ufeff" + AUTO.replace("auto", "legacy").replace("\n", "\r\n")}, "warning", "legacy hook"),
        (NEW | {PACKAGED: "[unclosed"}, "unknown", "cannot see"),
        (
            NEW
            | {f"{OPERATOR}/.config/nvidia-container-runtime/config.toml": AUTO}
            | {f"{OPERATOR}/libnvidia-container.so.1.17.8": ""},
            "warning",
            "1.17 uses",
        ),
        (NEW | {HOOK: "{}", "etc/crio/crio.conf": ""}, "warning", f"by /{HOOK}"),
        (NEW | {HOOK: "{}"} | CONTAINERD, "ok", "1.18 uses CDI"),
        (NEW | CONTAINERD | {"etc/containerd/conf.d/99.toml": LEGACY_BY_DEFAULT}, "warning", "set to its legacy hook"),
        (OLD | {"etc/crio/crio.conf.d/99.toml": CDI_BY_DEFAULT}, "ok", "mode cdi"),
        (OLD | {"proc/7/cmdline": "nvidia-device-plugin\0", "proc/7/environ": "A=b\0"}, "warning", "does not list"),
        (
            OLD | {"proc/7/cmdline": "/bin/nvidia-device-plugin\0", "proc/7/environ": "PASS_DEVICE_SPECS=true\0A=b\0"},
            "ok",
            "lists the devices",
        ),
    ],
)
def test_on_the_node_its_files_show_the_set_up(tmp_path, files, result, part):
    for path, content in (files | {"proc/driver/nvidia/gpus/0000:3b:00.0/information": ""}).items():
        write_file(tmp_path / path, content)
    assert_says(found({}, root=tmp_path), result, part)
