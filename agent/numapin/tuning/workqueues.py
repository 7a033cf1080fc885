"""Keeps the kernel's unbound workqueues off exclusive CPUs. A `root` partition does not move their workers."""

import errno
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from numapin.errors import StoreError
from numapin.host.kernel_files import read_value, write_value
from numapin.problems import ProblemKind
from numapin.tuning.driver import Driver, NodeView, Original, Setting, cause_of
from numapin.tuning.irq_routes import granted_cpus, mask_without


class Workqueues(Driver):
    name = "workqueues"

    def __init__(self, sys: Path) -> None:
        self._directory = sys / "devices/virtual/workqueue"

    def settings(self, node: NodeView, originals: Mapping[str, Original]) -> Mapping[str, Setting]:
        if node.plan.config.isolation.partitions == "off" or not (cpus := granted_cpus(node)):
            return {}
        return {"cpumask": Setting("the CPUs of unbound workqueues", partial(mask_without, node, cpus))}

    def read(self, key: str) -> str | None:
        """Where the kernel has both files, `cpumask` also leaves out the CPUs of `isolated` partitions."""
        try:
            return read_value(f"{self._directory}/cpumask_requested")
        except FileNotFoundError:
            return read_value(f"{self._directory}/cpumask")

    def write(self, key: str, value: str) -> None:
        write_value(f"{self._directory}/cpumask", value)

    def explain(self, error: OSError | StoreError) -> str:
        return f"the kernel's unbound workers can run on exclusive CPUs: {cause_of(error, self._directory)}"

    def problem_kind(self, error: OSError | StoreError) -> ProblemKind:
        is_absent = isinstance(error, OSError) and error.errno in (errno.ENOENT, errno.EROFS)
        return ProblemKind.NOT_MOUNTED if is_absent else ProblemKind.HOST_SETTING
