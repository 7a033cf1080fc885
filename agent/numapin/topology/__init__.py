"""The immutable machine and its CPU sets."""

from numapin.topology.reported import Topology

__all__ = ["Topology"]
