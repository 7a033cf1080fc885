"""The annotations of CRI-O's high-performance hooks, so that manifests for OpenShift work unchanged on containerd."""

from collections.abc import Mapping

from numapin.config.options import NEVER_SLEEP, NO_LATENCY_LIMIT, Reader, Settings, microseconds, one_of, picks
from numapin.errors import InputError
from numapin.text import quoted

CRIO_DOMAIN = "crio.io"

_ENABLED = {"disable": False, "true": False, "enable": True, "false": True}
_INTERRUPTS = {word: "keep" if on else "away" for word, on in _ENABLED.items()} | {"housekeeping": "housekeeping"}


def _c_states(text: str) -> Settings:
    """CRI-O fails the start for a value that it cannot read, so the error is kept for a refusal."""
    name, _, limit = text.lower().partition(":")
    try:
        if name == "max_latency":
            latency = microseconds(limit.strip())
        else:
            latency = one_of(text, {"enable": NO_LATENCY_LIMIT, "disable": NEVER_SLEEP})
    except InputError:
        error = f"cpu-c-states.crio.io is {quoted(text)}; use enable, disable or max_latency:<microseconds above 0>"
        return {"resume_latency": "", "resume_latency_required": True, "resume_latency_error": error}
    return {"resume_latency": latency, "resume_latency_required": True, "resume_latency_error": ""}


CRIO_READERS: Mapping[str, Reader] = {
    "irq-load-balancing": picks("interrupts", _INTERRUPTS),
    "cpu-load-balancing": picks("load_balancing", _ENABLED),
    "cpu-quota": picks("lift_quota", {word: not on for word, on in _ENABLED.items()}),
    "cpu-c-states": lambda text: _c_states(text) if text else {},
    "cpu-freq-governor": lambda text: {"governor": text.lower(), "governor_required": bool(text)},
}
