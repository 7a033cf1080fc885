"""Decides which CPUs and memory a container or a claim gets. Nothing here stores, reports or changes anything."""

from numapin.model.reasons import Reason, Refused, Why
from numapin.placement.allocate import allocate
from numapin.placement.claims import allocate_claim
from numapin.placement.model import Allocation, ContainerRequest, Trigger
from numapin.placement.node import NodeState

__all__ = [
    "Allocation",
    "ContainerRequest",
    "NodeState",
    "Reason",
    "Refused",
    "Trigger",
    "Why",
    "allocate",
    "allocate_claim",
]
