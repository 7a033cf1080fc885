import threading

import pytest

from numapin.kube.client import in_thread


async def test_work_runs_on_a_thread_that_the_process_does_not_wait_for():
    assert await in_thread(lambda: threading.current_thread().daemon)


async def test_an_error_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        await in_thread(lambda: 1 / 0)
