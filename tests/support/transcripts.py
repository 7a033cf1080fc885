"""The commands that a page of the manual shows, each with the output that it shows."""

import doctest
import re
from typing import NamedTuple


class Step(NamedTuple):
    command: str
    shown: str | None
    """None for a command of an `sh` block, which only has to succeed."""

    def agrees_with(self, printed):
        """`...` stands for any text. Spacing and the ages of Events do not count."""
        flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        return self.shown is None or doctest.OutputChecker().check_output(
            _ageless(self.shown), _ageless(printed), flags
        )


def steps_of(page):
    for language, block in re.findall(r"^```(sh|console)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL):
        block = block.replace("\\\n", "")
        if language == "sh":
            yield from (Step(line, None) for line in block.splitlines())
        else:
            yield from (Step(*part.split("\n", 1)) for part in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:])


def _ageless(text):
    return re.sub(r"^\d+[sm] ", "0s ", text, flags=re.MULTILINE)
