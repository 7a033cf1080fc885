"""Showing each claim's CPUs in its status, after the prepare has been answered."""

import asyncio
import logging
from functools import partial
from http import HTTPStatus

from numapin.backoff import Backoff
from numapin.dra.claims import Allocation, allocations, claim_path
from numapin.kube.client import ApiError, Json, KubeClient
from numapin.kube.fields import section, sections
from numapin.kube.threads import in_thread
from numapin.manager.manager import ResourceManager
from numapin.policy.devices import DRIVERS
from numapin.policy.ledger import ClaimGrant
from numapin.topology.cpuset import format_cpulist

log = logging.getLogger(__name__)

_HOPELESS = (HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY)
_HEAD_START_SECONDS = 0.1  # for the kubelet's answer and the node's reports: a status is only for people to read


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
            await asyncio.sleep(_HEAD_START_SECONDS)
            self._woken.clear()
            claims = self._manager.ledger.claims
            self._shown = {uid: grant for uid, grant in self._shown.items() if claims.get(uid) is grant}
            for grant in [grant for uid, grant in claims.items() if uid not in self._shown]:
                try:
                    await in_thread(partial(_show, self._client, grant))
                except Exception as error:
                    if isinstance(error, ApiError) and error.status not in _HOPELESS:
                        await asyncio.sleep(error.retry_after + backoff.delay())
                        self.wake()
                        continue
                    log.warning("cannot show a claim's CPUs in its status", extra={"error": repr(error)})
                backoff.reset()
                self._shown[grant.uid] = grant


def _show(client: KubeClient, grant: ClaimGrant) -> None:
    """Other drivers share the list, so it is replaced only at the resourceVersion that was read."""
    path = claim_path(grant.namespace, grant.name)
    claim = client.find(path)
    if claim is None or claim["metadata"]["uid"] != grant.uid:
        return
    data = {"cpuset": format_cpulist(grant.usable)}
    own = [each for each in allocations(claim, *DRIVERS) if each.device in grant.devices and not each.admin_access]
    entries = sections(section(claim, "status"), "devices")
    others = [entry for entry in entries if entry["driver"] not in DRIVERS]
    if [entry.get("data") for entry in entries if entry not in others] != [data] * len(own):
        metadata = {"resourceVersion": claim["metadata"]["resourceVersion"]}
        status = {"devices": others + [_entry(allocation, data) for allocation in own]}
        client.patch(f"{path}/status", {"metadata": metadata, "status": status})


def _entry(allocation: Allocation, data: Json) -> Json:
    entry = {"driver": allocation.driver, "pool": allocation.pool, "device": allocation.device, "data": data}
    return entry | ({"shareID": allocation.share_id} if allocation.share_id else {})
