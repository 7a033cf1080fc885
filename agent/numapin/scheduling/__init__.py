"""Zones and workloads."""
