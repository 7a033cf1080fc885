"""Coverage-guided fuzzing of numapin's own parsers: `python -m fuzz [--seconds N] [TARGET...]`."""
