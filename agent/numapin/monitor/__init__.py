"""Notices what no event announces, and tells the manager: drift, noise, load, hotplug and a new configuration."""
