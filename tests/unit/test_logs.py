import json
import logging
from pathlib import Path

from numapin.logs import JsonFormatter


def formatted(message, *, extra=None, exc_info=None):
    record = logging.getLogger().makeRecord("numapin.x", logging.WARNING, "", 0, message, (), exc_info, extra=extra)
    record.created, record.msecs = 86400.007, 7
    return JsonFormatter().format(record)


def test_extras_become_fields_and_replace_none_of_the_fixed_ones():
    assert json.loads(formatted("pinned", extra={"cpus": "1,9", "path": Path("/sys"), "level": "forged"})) == {
        "time": "1970-01-02T00:00:00.007Z",
        "level": "warning",
        "logger": "numapin.x",
        "message": "pinned",
        "cpus": "1,9",
        "path": "/sys",
    }


def test_users_text_and_tracebacks_stay_on_one_inert_line():
    line = formatted("a\nb\x1b[2J\x9b", exc_info=(ValueError, ValueError("bad"), None))
    assert line.isprintable()
    assert json.loads(line)["exception"] == "ValueError: bad"
