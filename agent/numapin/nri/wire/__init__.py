"""Modules that proto/generate.py makes from proto/."""
