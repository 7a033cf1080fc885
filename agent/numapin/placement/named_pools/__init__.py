"""Placement in the pools that the configuration names. `placement/pools.py` is about the shared CPUs instead.

An instance of a named pool is a grant of exclusive CPUs. Each member has a grant of its own, which holds its memory and
its CPU request and names the instance. So a member counts for as long as any container's grant would last.
"""
