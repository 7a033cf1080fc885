"""The shape of a driver's devices: NUMA nodes, of which a claim takes an amount, or cores that it counts.

The same claim means something else under the other shape, so `auto` never changes to follow a cluster upgrade. It takes
the first of these that has an answer:

1. the shape that this node offered before, from a file beside the driver's socket;
2. the claims that the node holds;
3. the node's slices, which release 0.1.0 or dra-driver-cpu may have left;
4. other nodes' slices, because many clusters upgrade by replacing their nodes;
5. NUMA nodes, if the API server has consumable capacity.
"""

import json
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from numapin.kube.client import Json
from numapin.manager.ports import Snapshot
from numapin.placement.devices import COMPATIBLE_DRIVER, DRIVER, configured_shape, divisible_among, held_devices

log = logging.getLogger(__name__)

SETTINGS = {DRIVER: "dra.deviceShape: numa", COMPATIBLE_DRIVER: "dra.draCPUMode: grouped"}
"""What asks for divisible devices."""


class Shapes:
    """A shape is a boolean: whether the devices are divisible."""

    def __init__(self, file: Path | None, slices_elsewhere: Callable[[str], Iterable[Json]]) -> None:
        self._file = file
        self._slices_elsewhere = slices_elsewhere
        self._kept = self._read()
        self._warned = False

    def choose(self, snapshot: Snapshot, driver: str, own_slices: Iterable[Json], cluster_divides: bool) -> bool:
        """Only the configuration can make it divisible on a cluster that cannot divide. Raises ApiError."""
        configured = configured_shape(snapshot.plan.config, driver)
        held = divisible_among(held_devices(snapshot.ledger, driver))
        if configured is not None:
            self._kept[driver] = configured
        elif driver not in self._kept:
            self._kept[driver] = cluster_divides and self._first_choice(driver, held, own_slices)
            if not self._kept[driver]:
                message = "offering whole devices, which claims count; to change that, set %s"
                log.info(message, SETTINGS[driver], extra={"driver": driver, "consumableCapacity": cluster_divides})
        elif held is False and not cluster_divides:
            self._kept[driver] = False  # what stood in for the NUMA nodes has been claimed, so it stays
        self._write()
        return self._kept[driver] and (cluster_divides or bool(configured))

    def wants_divisible(self) -> bool:
        return any(self._kept.values())

    def forget(self) -> None:
        self._kept = {}
        if self._file:
            with suppress(OSError):
                self._file.unlink()

    def _first_choice(self, driver: str, held: bool | None, own_slices: Iterable[Json]) -> bool:
        for found in (held, divisible_among(_device_names(own_slices, driver))):
            if found is not None:
                return found
        names = _device_names(self._slices_elsewhere(driver), driver)
        return not names or bool(divisible_among(names))  # where nodes differ, the older shape wins

    def _read(self) -> dict[str, bool]:
        try:
            divisible = json.loads(self._file.read_bytes())["divisible"] if self._file else {}
            return {driver: shape for driver, shape in divisible.items() if isinstance(shape, bool)}
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return {}  # the claims and the slices tell the rest

    def _write(self) -> None:
        if self._file is None or self._read() == self._kept:
            return
        draft = self._file.with_suffix(".draft")
        try:
            self._file.parent.mkdir(mode=0o750, parents=True, exist_ok=True)
            draft.write_text(json.dumps({"divisible": self._kept}))
            draft.replace(self._file)
        except OSError as error:
            if not self._warned:
                log.warning("cannot note the devices' shape", extra={"file": str(self._file), "error": error.strerror})
            self._warned = True


def _device_names(slices: Iterable[Json], driver: str) -> list[str]:
    specs = (each["spec"] for each in slices)
    return [device["name"] for spec in specs if spec["driver"] == driver for device in spec.get("devices") or ()]
