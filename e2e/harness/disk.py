"""The node's disk, kernel and login key."""

import shutil
from pathlib import Path

from e2e.harness import debian
from e2e.harness.cache import CHECKOUT, cached
from e2e.harness.shell import run
from tests.support import tools

GUEST_FILES = CHECKOUT / "e2e" / "guest"
PACKAGES = (
    "conmon",
    "containerd",
    "containernetworking-plugins",
    "crun",
    "dbus",
    "iproute2",
    "irqbalance",
    "libsqlite3-0",  # for a CRI-O that is linked against it
    "linux-image-cloud-amd64",
    "mount",
    "openssh-server",
    "procps",
    "runc",
    "skopeo",
    "systemd-sysv",
    "udev",
)
UNUSED_UNITS = ("getty.target", "ldconfig.service", "modprobe@.service", "systemd-logind.service", "timers.target")


def node_disk():
    """A directory holding `disk.raw`, `vmlinuz`, `initrd.img` and `key`."""
    guest_files = sorted(path for path in GUEST_FILES.rglob("*") if path.is_file())
    kubelet = tools.tool("kubelet")
    return cached("disk", _build, Path(__file__), Path(debian.__file__), kubelet, *guest_files)


def _build(directory):
    root = directory / "root"
    debian.bootstrap(root, PACKAGES)
    shutil.copytree(GUEST_FILES, root, dirs_exist_ok=True)
    shutil.copy(tools.tool("kubelet"), root / "usr/bin")
    (root / "etc/resolv.conf").write_text("")
    (root / "etc/hostname").unlink(missing_ok=True)
    run("chroot", root, "systemctl", "enable", "uplink", "sealed-runc", "kubelet")
    run("chroot", root, "systemctl", "disable", "containerd", "irqbalance")  # started by whoever needs them
    run("chroot", root, "systemctl", "mask", *UNUSED_UNITS)
    run("chroot", root, "usermod", "--shell", "/bin/sh", "root")  # starts faster than bash
    shutil.rmtree(root / "usr/lib/systemd/system-generators")

    run("ssh-keygen", "-t", "ed25519", "-N", "", "-f", directory / "key")
    (root / "root/.ssh").mkdir(mode=0o700, exist_ok=True)
    shutil.copy(directory / "key.pub", root / "root/.ssh/authorized_keys")

    for name in ("vmlinuz", "initrd.img"):
        (versioned,) = root.glob(f"boot/{name}-*")
        shutil.move(versioned, directory / name)
    run("mkfs.ext4", "-d", root, directory / "disk.raw", "8G")
    shutil.rmtree(root)
