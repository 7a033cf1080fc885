"""The one loop for tasks that run for ever."""

import asyncio
import inspect
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

log = logging.getLogger(__name__)


async def periodic(
    step: Callable[[], object], seconds: float | Callable[[], float], wake: asyncio.Event | None = None
) -> NoReturn:
    """Calls `step`, which may be async, at once and then after each pause of `seconds`, until cancelled.

    Setting `wake` ends the pause, or skips the next one if a step is under way.
    An error does not end the loop, and is logged once for as long as it repeats.
    """
    wake, last_error = wake or asyncio.Event(), None
    while True:
        wake.clear()
        try:
            if inspect.isawaitable(result := step()):
                await result
            last_error = None
        except Exception as error:
            if repr(error) != last_error:
                log.exception("a periodic task failed; trying again")
            last_error = repr(error)
        if wake.is_set():
            await asyncio.sleep(0)  # a step that wakes itself must not hold the event loop
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds() if callable(seconds) else seconds):
                await wake.wait()
