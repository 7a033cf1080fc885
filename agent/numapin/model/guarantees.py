"""The guarantees and shapes that the configuration, annotations and claim parameters have in common."""

from dataclasses import dataclass
from enum import StrEnum


class Level(StrEnum):
    PREFER = "prefer"
    REQUIRE = "require"


class CoreKind(StrEnum):
    PERFORMANCE = "performance"
    EFFICIENCY = "efficiency"


@dataclass(frozen=True, slots=True)
class Constraints:
    """What a workload says about its exclusive CPUs. It can add requirements to the node's, but drop none."""

    whole_cores: Level = Level.PREFER
    single_numa_node: Level = Level.PREFER
    single_cache: Level = Level.PREFER
    one_thread_per_core: bool = False
    core_kind: CoreKind | None = None
