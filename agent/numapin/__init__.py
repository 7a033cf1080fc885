"""NUMA-aligned CPUs and memory for Kubernetes pods and claims."""

__version__ = "0.2.0"
