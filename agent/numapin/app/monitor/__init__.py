"""Watches what really happens on the node, and tells the manager.

Files are read in a thread, so no NRI reply waits for them. Each part copies what it needs from the manager first, and
allows for the manager having moved on by the time the reading is back.
"""

from numapin.app.monitor.rounds import Monitor

__all__ = ["Monitor"]
