"""The checks of `numapin doctor`. `cli/examination.py` gathers what they look at."""
