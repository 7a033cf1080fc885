"""Hands the node back, and waits until that has taken effect: the agent may be deleted as soon as it answers."""

import asyncio

from numapin.app.describing import claims_of
from numapin.app.parts import Parts
from numapin.app.views import RELEASE_SECONDS, Released, Settings
from numapin.errors import Refusal
from numapin.host.cgroups import Cgroups
from numapin.kube.threads import in_thread
from numapin.text import counted

_CHECK_SECONDS = 0.1


async def release(parts: Parts, *, force: bool) -> Released:
    manager = parts.manager
    if not force and (claims := claims_of(manager)):
        raise Refusal("; ".join(claim.holding for claim in claims))
    manager.release()
    unpinned = sum(entry.pending for entry in manager.containers()) if manager.pinning_enabled else 0
    problems = await asyncio.gather(_unpin(parts), _withdraw(parts))
    return Released(parts.node_name, unpinned, tuple(problem for found in problems for problem in found))


async def _unpin(parts: Parts) -> list[str]:
    deadline = asyncio.get_running_loop().time() + RELEASE_SECONDS
    while True:
        await asyncio.sleep(_CHECK_SECONDS)
        problem = parts.nri.trouble or await _still_pinned(parts)
        if not problem or asyncio.get_running_loop().time() > deadline:
            return [*filter(None, [problem]), *await parts.monitor.restore_quotas()]


async def _still_pinned(parts: Parts) -> str | None:
    """Sent is not applied, so the cgroups have the last word wherever they can be read."""
    if not parts.manager.pinning_enabled:
        return None
    entries, cgroups = list(parts.manager.containers()), Cgroups(parts.paths.cgroups)
    found = await in_thread(lambda: [cgroups.pinning(entry.container.cgroups_path) for entry in entries])
    count = sum(
        entry.pending or (actual is not None and not Settings(*entry.wanted).is_met_by(Settings(*actual)))
        for entry, actual in zip(entries, found, strict=True)
    )
    return f"the runtime has not unpinned {counted(count, 'container')}" if count else None


async def _withdraw(parts: Parts) -> list[str]:
    if parts.reporter is None:
        return []
    try:
        await asyncio.wait_for(parts.reporter.flush(), RELEASE_SECONDS)
    except TimeoutError:
        troubles = parts.reporter.troubles or {"reports": "the API server has not answered"}
        return [f"{name} not withdrawn: {trouble}" for name, trouble in troubles.items()]
    return []
