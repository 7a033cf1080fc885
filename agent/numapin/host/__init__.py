"""Access to this machine: sysfs, cgroups and the kubelet's files."""
