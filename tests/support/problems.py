def reported(part):
    """What a part says is wrong: its first message of each kind, by the kind's public name."""
    return {problem.kind.value: problem.message for problem in reversed(list(part.problems()))}
