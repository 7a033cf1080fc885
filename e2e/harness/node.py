"""The one node: a QEMU guest with the kubelet and containerd.

Socket 0: NUMA node 0 has CPUs 0-3 (0-1 reserved), node 1 has 4-7.
Socket 1: NUMA node 2 has CPUs 8-11, node 3 has 12-15 (all isolated).
CPUs 2k and 2k+1 are the threads of one core. Each NUMA node has 1 GiB, of which 128 MiB are 2 MiB hugepages.
"""

import itertools
import os
import shutil
import tarfile

import yaml

from e2e.harness.cache import CHECKOUT
from e2e.harness.network import NODE_ADDRESS, TAP
from e2e.harness.qemu import qemu_command
from e2e.harness.shell import eventually, run

NAME = "node1"
ZONES = {zone: set(range(4 * zone, 4 * zone + 4)) for zone in range(4)}
RESERVED = {0, 1}
ISOLATED = ZONES[3]
CORES = [{cpu, cpu + 1} for cpu in range(0, 16, 2)]

MOST_BOOTS = 3
KUBELET_CONFIG = CHECKOUT / "e2e" / "kubelet.yaml"
KERNEL_ARGUMENTS = (
    f"root=/dev/vda rw console=ttyS0 quiet panic=1 net.ifnames=0 systemd.hostname={NAME}",
    "isolcpus=12-15 hugepages=256",
    "numa_balancing=disable",  # memory moves only when numapin moves it
    "no_timer_check tsc=reliable",  # on a busy host, the kernel would take its clocks for broken
    # Work that is slow to emulate and that no scenario depends on.
    "mitigations=off nowatchdog norandmaps audit=0 apparmor=0 init_on_alloc=0 cryptomgr.notests",
    "transparent_hugepage=never sysctl.vm.compaction_proactiveness=0",
)


def zone_of(cpus):
    zones = [zone for zone, its_cpus in ZONES.items() if cpus & its_cpus]
    assert len(zones) == 1, f"CPUs {cpus} are not on one NUMA node"
    return zones[0]


class Node:
    def __init__(self, network, disk):
        self._network = network
        self._disk = disk
        self._root_drive = network.directory / "root.qcow2"
        self._primed_drive = disk / "primed.qcow2"
        self._image_drive = network.directory / "images.raw"  # many times faster than sending images through ssh

    @property
    def is_up(self):
        return self._network.pid_of("qemu") is not None

    def power_on(self):
        if not self._root_drive.exists():
            self._make_drives()
        self._network.start(
            "qemu",
            *qemu_command(),
            *("-nodefaults", "-no-reboot", "-display", "none", "-serial", "stdio", "-machine", "q35"),
            *("-accel", os.environ.get("NUMAPIN_E2E_ACCEL", "tcg,thread=multi")),
            *("-cpu", "Westmere"),  # vector instructions of later models are slower emulated than done without
            *_numa_options(),
            *("-kernel", self._disk / "vmlinuz", "-initrd", self._disk / "initrd.img"),
            *("-append", " ".join(KERNEL_ARGUMENTS)),
            *("-drive", f"if=virtio,file={self._root_drive},format=qcow2,cache=unsafe"),
            *("-drive", f"if=virtio,file={self._image_drive},format=raw,readonly=on"),
            *("-netdev", f"tap,id=uplink,ifname={TAP},script=no,downscript=no"),
            *("-device", "virtio-net-pci,netdev=uplink,romfile=", "-device", "virtio-rng-pci"),
        )

    def await_runtime(self):
        boots = 1
        for attempt in eventually():
            if not self.is_up:
                # QEMU now and then fails an assertion of its own (in iotlb_to_section) early in a boot.
                if boots == MOST_BOOTS:
                    raise RuntimeError(f"QEMU has exited:\n{(self._network.directory / 'qemu.log').read_text()}")
                boots += 1
                self.power_on()
            with attempt:
                self.sh("systemctl is-active containerd")

    def reboot(self):
        """Without ceremony, as after a power cut that spared the disk."""
        self.sh("sync")
        self._network.stop("qemu")
        self._network.stop("ssh")
        self.power_on()
        self.await_runtime()

    def sh(self, script, stdin=""):
        """Run a shell script as root on the node, and return what it prints."""
        ssh = (
            *("ssh", "-F", "none", "-i", self._disk / "key", "-S", self._network.login_socket),
            *("-o", "StrictHostKeyChecking=no", "-o", "UserKnownHostsFile=/dev/null", "-o", "LogLevel=ERROR"),
            *("-o", "ConnectTimeout=30", "-o", "KexAlgorithms=curve25519-sha256", f"root@{NODE_ADDRESS}"),
        )
        output = self._network.run(*ssh, f"set -e\n{script}", stdin=stdin)
        if not self._network.pid_of("ssh"):
            self._network.login_socket.unlink(missing_ok=True)
            self._network.start("ssh", *ssh, "-M", "-N")  # logging in takes seconds, so later calls share this login
        return output

    def start_kubelet(self, kubeconfig, **settings):
        """Start or restart it, with these settings laid over kubelet.yaml."""
        config = yaml.safe_load(KUBELET_CONFIG.read_text()) | settings
        self.sh("mkdir -p /var/lib/kubelet; cat >/var/lib/kubelet/config.yaml", stdin=yaml.safe_dump(config))
        self.sh("cat >/var/lib/kubelet/kubeconfig; systemctl restart kubelet", stdin=kubeconfig.read_text())

    def import_images(self, layout):
        """Load an OCI layout, less what the node already has. Returns how many bytes were new."""
        present = {digest.removeprefix("sha256:") for digest in self.sh("ctr -n k8s.io content ls -q").split()}
        blobs = [blob for blob in layout.glob("blobs/*/*") if blob.name not in present]
        with self._image_drive.open("r+b") as drive, tarfile.open(fileobj=drive, mode="w") as archive:
            for path in (layout / "oci-layout", layout / "index.json", *blobs):
                archive.add(path, path.relative_to(layout))
        self.sh("ctr -n k8s.io images import /dev/vdb")
        return sum(blob.stat().st_size for blob in blobs)

    def prime(self):
        """Keep the disk as it is now for later clusters to start from. The kubelet must not have run yet."""
        self.sh("sync")
        draft = shutil.copy(self._root_drive, self._primed_drive.with_suffix(".draft"))
        os.replace(draft, self._primed_drive)

    def _make_drives(self):
        run("qemu-img", "create", "-f", "raw", self._image_drive, "2G")
        if self._primed_drive.exists():
            shutil.copy(self._primed_drive, self._root_drive)
        else:
            run("qemu-img", "create", "-f", "qcow2", "-F", "raw", "-b", self._disk / "disk.raw", self._root_drive)


def _numa_options():
    yield from ("-smp", "sockets=2,cores=4,threads=2", "-m", f"{len(ZONES)}G")
    for zone, cpus in ZONES.items():
        yield from ("-object", f"memory-backend-ram,id=memory{zone},size=1G")
        yield from ("-numa", f"node,nodeid={zone},cpus={min(cpus)}-{max(cpus)},memdev=memory{zone}")
    for near, far in itertools.combinations(ZONES, 2):
        same_socket = near // 2 == far // 2
        yield from ("-numa", f"dist,src={near},dst={far},val={12 if same_socket else 21}")
