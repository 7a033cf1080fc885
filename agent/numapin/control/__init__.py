"""What a running agent shows and is asked: the control API, its views, problems, metrics and probes."""
