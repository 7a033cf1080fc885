"""Turns the settings of nri-plugins or of the kubelet's managers into numapin's configuration."""
