"""Checks of the container runtime: NRI and CDI."""

import re
import stat
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple, Self

from numapin.doctor.findings import ON_THE_NODE, Check, Finding, Result
from numapin.errors import InputError
from numapin.host.runtime_config import CONTAINERD, CRI_O, RuntimeConfig, read_runtime_config

RUNTIME = Check("runtime")
NRI = Check("nri")
CDI = Check("cdi")

_NRI_SOCKET = "/var/run/nri/nri.sock"
_CDI_DIRS = {"/var/run/cdi", "/run/cdi"}
_FIRST_WITH_NRI = {CONTAINERD: (1, 7), CRI_O: (1, 26)}
_FIRST_WITH_NRI_ON = {CONTAINERD: (2, 0), CRI_O: (1, 30)}
_NRI_SWITCHES = {
    CONTAINERD: 'disable = false under [plugins."io.containerd.nri.v1.nri"]',
    CRI_O: "enable_nri = true under [crio.nri]",
}


class RuntimeVersion(NamedTuple):
    name: str
    version: tuple[int, ...]

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """From a Node's "containerd://1.7.24", or an agent's "containerd v1.7.24"."""
        match = re.match(r"([a-z-]+)\D+(\d{1,9})\.(\d{1,9})", text)
        return cls(match[1], (int(match[2]), int(match[3]))) if match else None

    def __str__(self) -> str:
        return f"{self.name} {'.'.join(map(str, self.version))}"

    @property
    def has_nri(self) -> bool:
        return self.name in _FIRST_WITH_NRI and self.version >= _FIRST_WITH_NRI[self.name]

    @property
    def nri_by_default(self) -> bool:
        return self.version >= _FIRST_WITH_NRI_ON[self.name]

    @property
    def cdi_by_default(self) -> bool:
        return self.name == CRI_O or self.nri_by_default


def check_runtime(
    runtime: RuntimeVersion | None, root: Path | None, agent_is_connected: bool, *, may_ship_nri_off: bool = False
) -> Iterator[Finding]:
    if runtime and not runtime.has_nri:
        if not agent_is_connected:
            yield RUNTIME.failed(f"{runtime} has no NRI", "use containerd 1.7 or CRI-O 1.26, or a later version")
            return
        runtime = None  # one that numapin does not know
    if runtime:
        yield RUNTIME.ok(str(runtime))
    config = None
    try:
        config = read_runtime_config(root, runtime.name if runtime else None) if root else None
    except InputError as error:
        yield RUNTIME.unknown(str(error), "mend the file, or run as a user that may read it")
    except OSError as error:
        yield RUNTIME.unknown(f"cannot read {error.filename}: {error.strerror}", ON_THE_NODE)

    if agent_is_connected:
        nri = NRI.ok("the agent is connected")
    elif root:
        nri = _nri_on_host(root, runtime, config)
    elif may_ship_nri_off:
        nri = NRI.unknown(
            "some releases of this platform turn it off, and its settings cannot be seen from here",
            f"make sure that its containerd has {_NRI_SWITCHES[CONTAINERD]}",
        )
    else:
        nri = _nri_by_default(runtime)
    yield nri
    yield _cdi_in_config(runtime, config, nri.result is Result.OK) if config else _cdi_by_default(runtime)


def _nri_on_host(root: Path, runtime: RuntimeVersion | None, config: RuntimeConfig | None) -> Finding:
    """The socket is not dialled: the runtime's handshakes are serial, and can hold up containers."""
    if config and config.nri_blocker:
        fix = f"remove that setting, then restart {config.runtime}"
        return NRI.failed(f"{config.nri_blocker} in {config.file} shuts NRI plugins out", fix)
    if config and config.nri is False:
        return NRI.failed(f"NRI is off in {config.file}", _turn_nri_on(runtime, config))
    socket = (config and config.nri_socket) or _NRI_SOCKET
    # /var/run is usually an absolute link to /run, which leads out of a host root.
    in_run = socket.removeprefix("/var") if socket.startswith("/var/run/") else socket
    try:
        present = _is_socket(root / in_run.lstrip("/")) or _is_socket(root / socket.lstrip("/"))
    except PermissionError:
        return NRI.unknown(f"only root may look at {socket}", ON_THE_NODE)
    if not present:
        return NRI.failed(f"there is no NRI socket at {socket}", _turn_nri_on(runtime, config))
    if in_run != _NRI_SOCKET.removeprefix("/var"):
        return NRI.warning(f"the NRI socket is {socket}, not the usual one", "set the chart's host.nriSocket to it")
    return NRI.ok(f"the runtime serves {socket}")


def _is_socket(path: Path) -> bool:
    try:
        return stat.S_ISSOCK(path.stat().st_mode)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False


def _nri_by_default(runtime: RuntimeVersion | None) -> Finding:
    if runtime is None:
        return NRI.unknown("the node does not name its runtime", ON_THE_NODE)
    if runtime.nri_by_default:
        return NRI.ok(f"on by default in {runtime}")
    return NRI.unknown(f"off by default in {runtime}, and its settings cannot be seen from here", ON_THE_NODE)


def _turn_nri_on(runtime: RuntimeVersion | None, config: RuntimeConfig | None) -> str:
    if config:
        return f"set {_NRI_SWITCHES[config.runtime]} in {config.file}, then restart {config.runtime}"
    names = [runtime.name] if runtime else list(_NRI_SWITCHES)
    return "; ".join(f"for {name}, set {_NRI_SWITCHES[name]} and restart it" for name in names)


def _cdi_by_default(runtime: RuntimeVersion | None) -> Finding:
    if runtime and runtime.cdi_by_default:
        return CDI.ok(f"on by default in {runtime}")
    return CDI.unknown(
        "off by default before containerd 2.0, and the runtime's settings cannot be seen from here",
        "check on the node that `containerd config dump` shows enable_cdi = true",
    )


def _cdi_in_config(runtime: RuntimeVersion | None, config: RuntimeConfig, nri_is_on: bool) -> Finding:
    is_on = config.cdi
    if is_on is None and runtime:
        is_on = runtime.cdi_by_default
    elif is_on is None and (config.needs_containerd_2 or (nri_is_on and config.nri is None)):
        is_on = True  # only containerd 2 serves NRI without being told to
    table = "io.containerd.cri.v1.runtime" if config.needs_containerd_2 else "io.containerd.grpc.v1.cri"
    turn_on = f'set enable_cdi = true under [plugins."{table}"] in {config.file}, then restart containerd'
    if is_on is None:
        return CDI.unknown(f"{config.file} leaves CDI at its default, which is off before containerd 2.0", turn_on)
    if not is_on:
        return CDI.failed("CDI is off, so containers with a claim would be refused", turn_on)
    if config.cdi_dirs is not None and not _CDI_DIRS & {str(PurePosixPath(path)) for path in config.cdi_dirs}:
        return CDI.warning(
            "the runtime does not look for CDI files in /var/run/cdi",
            f"add it to cdi_spec_dirs in {config.file}, or set the chart's host.cdiDir to a directory listed there",
        )
    return CDI.ok(f"on in {config.runtime}")
