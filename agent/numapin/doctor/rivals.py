"""Other programs that set cpusets, or that write the node's NodeResourceTopology."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from numapin.doctor.findings import Check, Finding
from numapin.kube.client import Json

PLUGINS = Check("rival-plugins")
EXPORTERS = Check("rival-exporters")

# Each is part of the name of an image or of a program.
_PINNERS = ("nri-resource-policy", "cri-resmgr", "dra-driver-cpu", "dracpu", "koordlet", "katalyst-agent")
EXPORTER_NAMES = ("resource-topology-exporter", "topology-updater")
_PREINSTALLED_PINNERS = (*_PINNERS, "topology-aware", "balloons")

Program = tuple[str, str]
"""Where it runs, and the names that it goes by."""


def programs_in_pods(pods: Iterable[Json]) -> Iterator[Program]:
    for pod in pods:
        for container in pod["spec"]["containers"]:
            names = " ".join([container.get("image", ""), *container.get("command", ())[:1]])
            yield f"the pod {pod['metadata']['namespace']}/{pod['metadata']['name']}", names


def programs_on_host(proc: Path) -> Iterator[Program]:
    for pid in filter(str.isdecimal, _names_in(proc)):
        try:
            with (proc / pid / "cmdline").open("rb") as file:
                program = file.read(4096).partition(b"\0")[0]
        except OSError:
            continue  # it has ended
        yield f"process {pid}", os.path.basename(os.fsdecode(program))


def check_plugins(programs: Iterable[Program], root: Path | None) -> list[Finding]:
    fix = "take it off this node before numapin enforces; docs/switching.md has the steps"
    found = [
        PLUGINS.failed(f"{place} runs {name}, which also sets cpusets", fix)
        for place, name in matches(programs, _PINNERS)
    ]
    preinstalled = _names_in(root / "opt/nri/plugins") if root else []
    found += [
        PLUGINS.failed(f"the runtime starts /opt/nri/plugins/{name}, which also sets cpusets", fix)
        for name in preinstalled
        if any(pinner in name for pinner in _PREINSTALLED_PINNERS)
    ]
    return found or [PLUGINS.ok("no other program that is known to set cpusets")]


def check_exporters(programs: Iterable[Program], has_foreign_topology: bool) -> list[Finding]:
    found = [
        EXPORTERS.failed(
            f"{place} runs {name}, which would fight numapin over the NodeResourceTopology",
            "take it off this node before numapin enforces; numapin publishes that object itself",
        )
        for place, name in matches(programs, EXPORTER_NAMES)
    ]
    if not found and has_foreign_topology:
        return [
            EXPORTERS.warning(
                "another program wrote the node's NodeResourceTopology",
                "make sure that it no longer runs on this node; numapin then takes the object over",
            )
        ]
    return found or [EXPORTERS.ok("no other program that is known to write the NodeResourceTopology")]


def matches(programs: Iterable[Program], known: Iterable[str]) -> Iterable[tuple[str, str]]:
    """One for each place."""
    return {place: name for place, names in programs for name in known if name in names}.items()


def _names_in(directory: Path) -> list[str]:
    try:
        return sorted(os.listdir(directory))
    except OSError:
        return []
