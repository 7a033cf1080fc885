"""The immutable machine and its CPU sets."""
