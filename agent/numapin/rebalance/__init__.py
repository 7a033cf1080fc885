"""Evens out the measured load of the NUMA nodes. It chooses the moves, and the manager makes them."""
