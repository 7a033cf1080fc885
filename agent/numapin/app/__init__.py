"""The daemon: wiring, start-up and shutdown."""
