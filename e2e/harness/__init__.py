"""A Kubernetes cluster on this machine, whose one node is a virtual machine with four NUMA nodes."""
