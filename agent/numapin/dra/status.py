"""Showing each claim's CPUs in its status, after the prepare has been answered."""

import asyncio
import logging
from functools import partial
from http import HTTPStatus

from numapin.backoff import Backoff
from numapin.dra.claims import allocations, claim_path
from numapin.kube.client import ApiError, Json, KubeClient
from numapin.kube.fields import section, sections
from numapin.kube.threads import in_thread
from numapin.manager.manager import ResourceManager
from numapin.policy.devices import devices_by_name, drivers
from numapin.policy.ledger import ClaimGrant
from numapin.policy.plan import Plan
from numapin.topology.cpuset import format_cpulist

log = logging.getLogger(__name__)

_HOPELESS = (HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY)


class StatusWriter:
    def __init__(self, manager: ResourceManager, client: KubeClient) -> None:
        self._manager = manager
        self._client = client
        self._shown: dict[str, ClaimGrant] = {}
        self._woken = asyncio.Event()

    def wake(self) -> None:
        self._woken.set()

    async def run(self) -> None:
        backoff = Backoff(0.2, 10.0)
        while True:
            await self._woken.wait()
            self._woken.clear()
            claims = self._manager.ledger.claims
            self._shown = {uid: grant for uid, grant in self._shown.items() if claims.get(uid) is grant}
            for grant in (grant for uid, grant in claims.items() if uid not in self._shown):
                try:
                    await in_thread(partial(show, self._client, self._manager.plan, grant))
                except ApiError as error:
                    if error.status not in _HOPELESS:
                        await asyncio.sleep(error.retry_after + backoff.delay())
                        self.wake()
                        continue
                    log.warning("cannot show a claim's CPUs in its status", extra={"error": str(error)})
                backoff.reset()
                self._shown[grant.uid] = grant


def show(client: KubeClient, plan: Plan, grant: ClaimGrant) -> None:
    """Other drivers share the list, so it is replaced only at the resourceVersion that was read."""
    path = claim_path(grant.namespace, grant.name)
    claim = client.find(path)
    if claim is None or claim["metadata"]["uid"] != grant.uid:
        return
    entries = sections(section(claim, "status"), "devices")
    own = [entry for driver in drivers(plan.config) for entry in _entries(claim, driver, plan, grant)]
    if any(entry["data"] != _data_of(entry, entries) for entry in own):
        others = [entry for entry in entries if entry["driver"] not in drivers(plan.config)]
        metadata = {"resourceVersion": claim["metadata"]["resourceVersion"]}
        client.patch(f"{path}/status", {"metadata": metadata, "status": {"devices": others + own}})


def _entries(claim: Json, driver: str, plan: Plan, grant: ClaimGrant) -> list[Json]:
    known = devices_by_name(plan, driver)
    entries = []
    for allocation in allocations(claim, driver):
        device = known.get(allocation.device)
        if device and device.name in grant.devices and not allocation.admin_access:
            data = {"cpuset": format_cpulist(grant.usable & device.cpus)}
            entry = {"driver": driver, "pool": allocation.pool, "device": device.name, "data": data}
            entries.append(entry | ({"shareID": allocation.share_id} if allocation.share_id else {}))
    return entries


def _data_of(wanted: Json, entries: list[Json]) -> object:
    keys = ("driver", "pool", "device", "shareID")
    return next((each.get("data") for each in entries if all(each.get(key) == wanted.get(key) for key in keys)), None)
