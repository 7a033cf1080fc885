"""NUMA-aligned CPUs and memory for Kubernetes pods and claims."""

__version__ = "0.1.0"
