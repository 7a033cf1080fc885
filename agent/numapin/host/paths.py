"""Where the host's files and sockets are, as the agent sees them."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, slots=True)
class HostPaths:
    root: Path
    sys: Path
    proc: Path
    nri_socket: Path
    cdi_dir: Path
    cri_socket: Path
    kubelet_dir: Path
    state_dir: Path

    @classmethod
    def under(cls, root: Path, **overrides: Path | None) -> "HostPaths":
        root = root.absolute()
        defaults = {
            "sys": "sys",
            "proc": "proc",
            "nri_socket": "var/run/nri/nri.sock",
            "cdi_dir": "var/run/cdi",
            "cri_socket": "run/containerd/containerd.sock",
            "kubelet_dir": "var/lib/kubelet",
            "state_dir": "var/lib/numapin",
        }
        return cls(root, **{name: (overrides.get(name) or root / path).absolute() for name, path in defaults.items()})

    @property
    def cgroups(self) -> Path:
        return self.sys / "fs/cgroup"

    @property
    def host_proc(self) -> Path:
        """For `irq` and `interrupts`, which a container's own /proc hides. So `--proc` does not move it."""
        return self.root / "proc"

    @property
    def irqbalance_dir(self) -> Path:
        return self.root / "run/irqbalance"
