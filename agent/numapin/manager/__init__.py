"""The one place where state changes. `manager` is the way in; the other modules are its steps."""

from numapin.manager.manager import Adjustment, ResourceManager

__all__ = ["Adjustment", "ResourceManager"]
