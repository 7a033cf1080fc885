"""What the container runtime's configuration files say about NRI, CDI and the OCI runtime."""

import glob
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numapin.errors import InputError
from numapin.host.platforms import PLATFORMS, on_host

CONTAINERD = "containerd"
CRI_O = "cri-o"

_CONTAINERD_FILES = (*filter(None, (each.containerd_config for each in PLATFORMS)), "/etc/containerd/config.toml")
_NRI_PLUGIN = "io.containerd.nri.v1.nri"
_CRI_PLUGINS = ("cri", "io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime")  # in formats 1, 2 and 3
_LARGEST_FILE = 1 << 20


@dataclass(frozen=True, slots=True)
class RuntimeConfig:
    """None stands for a setting that is left at its default, which depends on the runtime's version."""

    runtime: str
    file: str
    """As the host names it."""
    nri: bool | None = None
    nri_blocker: str | None = None
    """A setting that keeps plugins away even with NRI on."""
    nri_socket: str | None = None
    cdi: bool | None = None
    cdi_dirs: tuple[str, ...] | None = None
    needs_containerd_2: bool = False
    default_binary: str | None = None
    """The OCI runtime of pods that name no RuntimeClass."""


def read_runtime_config(root: Path, runtime: str | None = None) -> RuntimeConfig | None:
    """Of the runtime named, or else of the one that is configured. None if there is no file."""
    readers = {CRI_O: _cri_o, CONTAINERD: _containerd}
    has_cri_o = (root / "run/crio/crio.sock").exists()  # the chart makes the directory on every node
    if runtime is None and (root / "run/containerd/containerd.sock").exists() and not has_cri_o:
        runtime = CONTAINERD
    return next(filter(None, (read(root) for name, read in readers.items() if runtime in (None, name))), None)


def _containerd(root: Path) -> RuntimeConfig | None:
    main = next(filter(Path.is_file, (on_host(root, name) for name in _CONTAINERD_FILES)), None)
    if main is None:
        return None
    documents = [read_toml(main)]
    for pattern in _strings(documents[0].get("imports")) or ():
        base = root if pattern.startswith("/") else main.parent
        documents += [read_toml(base / name) for name in sorted(glob.glob(pattern.lstrip("/"), root_dir=base))]
    nri = _merged(toml_table(document, "plugins", _NRI_PLUGIN) for document in documents)
    cri_tables = [toml_table(document, "plugins", plugin) for document in documents for plugin in _CRI_PLUGINS]
    cri = _merged(cri_tables)
    default = str(_merged(toml_table(each, "containerd") for each in cri_tables).get("default_runtime_name", "runc"))
    options = _merged(toml_table(each, "containerd", "runtimes", default, "options") for each in cri_tables)
    blocker = "disable_connections" if nri.get("disable_connections") else None
    if _NRI_PLUGIN in (_strings(documents[0].get("disabled_plugins")) or ()):
        blocker = "disabled_plugins"
    return RuntimeConfig(
        CONTAINERD,
        f"/{main.relative_to(root)}",
        nri=not nri["disable"] if "disable" in nri else None,
        nri_blocker=blocker,
        nri_socket=_string(nri.get("socket_path")),
        cdi=_boolean(cri.get("enable_cdi")),
        cdi_dirs=_strings(cri.get("cdi_spec_dirs")),
        needs_containerd_2=documents[0].get("version") not in (None, 1, 2),
        default_binary=_string(options.get("BinaryName")),
    )


def _cri_o(root: Path) -> RuntimeConfig | None:
    candidates = [root / "etc/crio/crio.conf", *sorted((root / "etc/crio/crio.conf.d").glob("*"))]
    documents = [read_toml(path) for path in candidates if path.is_file()]
    if not documents:
        return None
    nri = _merged(toml_table(document, "crio", "nri") for document in documents)
    runtime = _merged(toml_table(document, "crio", "runtime") for document in documents)
    default = str(runtime.get("default_runtime"))
    options = _merged(toml_table(document, "crio", "runtime", "runtimes", default) for document in documents)
    return RuntimeConfig(
        CRI_O,
        "/etc/crio/crio.conf.d",
        nri=_boolean(nri.get("enable_nri")),
        nri_blocker="nri_disable_connections" if nri.get("nri_disable_connections") else None,
        nri_socket=_string(nri.get("nri_listen")),
        cdi=True,
        cdi_dirs=_strings(runtime.get("cdi_spec_dirs")),
        default_binary=_string(options.get("runtime_path")),
    )


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
        if len(data) > _LARGEST_FILE:
            raise ValueError("it is larger than 1 MiB")
        return tomllib.loads(data.decode("utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"cannot read {path} as TOML: {error}") from None


def toml_table(document: Any, *keys: str) -> Mapping[str, Any]:
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document if isinstance(document, dict) else {}


def _merged(tables: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    return {key: value for table in tables for key, value in table.items()}


def _boolean(value: object) -> bool | None:
    return value if isinstance(value, bool) else None


def _string(value: object) -> str | None:
    return value if isinstance(value, str) else None


def _strings(value: object) -> tuple[str, ...] | None:
    return tuple(map(str, value)) if isinstance(value, list) else None
