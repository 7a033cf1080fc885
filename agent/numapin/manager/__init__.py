"""Hears what happens on the node, asks `placement` what to do, and applies the answer. Start at `manager`."""

from numapin.manager.manager import Adjustment, ResourceManager

__all__ = ["Adjustment", "ResourceManager"]
