"""Noticing that the API server answers again, so that long waits between retries do not outlast an outage."""

from collections.abc import Callable

LONGEST_BACKOFF_SECONDS = 30.0  # as client-go: every node retries against a server that is trying to recover


class Outage:
    """Hears how each request of one client ends, on any thread."""

    def __init__(self) -> None:
        self._is_on = False
        self._listeners: list[Callable[[], object]] = []

    def on_end(self, listener: Callable[[], object]) -> None:
        self._listeners.append(listener)

    def request_failed(self) -> None:
        self._is_on = True

    def request_succeeded(self) -> None:
        if self._is_on:
            self._is_on = False
            for listener in self._listeners:
                listener()
