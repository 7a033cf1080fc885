"""Preparing and unpreparing claims.

A call changes the ledger and the CDI file with no await between them, so calls need no lock, and one that the kubelet
gives up on has done everything or nothing. Only then does it wait for the disk, while the loop goes on.
"""

import asyncio
import contextlib
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial
from http import HTTPStatus

from numapin.backoff import Backoff
from numapin.dra.cdi import CdiDirectory, CdiError, device_id
from numapin.dra.claims import AllocatedDevice, allocations, claim_path, read_claim
from numapin.dra.wire import dra_pb2 as wire
from numapin.errors import NumapinError, Refusal, StoreError
from numapin.kube.client import ApiError, Json, KubeClient, in_thread
from numapin.kube.fields import section
from numapin.manager.manager import ResourceManager
from numapin.model.ledger import ClaimGrant
from numapin.placement.devices import ANY_DRIVER, DRIVERS, drivers
from numapin.text import printable, quoted

log = logging.getLogger(__name__)

# The kubelet allows 45 s, and waits a minute after a failure, so a short wait here is the quicker way.
_FETCH_ATTEMPTS = 3
_LONGEST_RETRY_SECONDS = 5.0
_SYNCHRONIZE_SECONDS = 10.0


class ClaimService:
    def __init__(
        self,
        manager: ResourceManager,
        client: KubeClient | None,
        cdi: CdiDirectory,
        node_name: str,
        synced: Callable[[], Awaitable[None]],
    ) -> None:
        self._manager = manager
        self._client = client
        self._cdi = cdi
        self._node_name = node_name
        self._synced = synced
        self._prepares = 0

    async def prepare(self, driver: str, request: wire.ClaimsRequest) -> wire.PrepareResponse:
        answers = await asyncio.gather(*(self._answer_prepare(driver, claim) for claim in request.claims))
        return wire.PrepareResponse(claims=dict(zip((claim.uid for claim in request.claims), answers, strict=True)))

    async def unprepare(self, request: wire.ClaimsRequest) -> wire.UnprepareResponse:
        answers = await asyncio.gather(*map(self._answer_unprepare, request.claims))
        return wire.UnprepareResponse(claims=dict(zip((claim.uid for claim in request.claims), answers, strict=True)))

    async def free_leaked(self) -> None:
        """Frees each claim that has no container and whose object is gone. A kubelet may never unprepare those."""
        if (client := self._client) is None:
            return
        for grant in self._unused():
            prepares = self._prepares
            try:
                document = await in_thread(partial(client.find, claim_path(grant.namespace, grant.name)))
                # A prepare in the meantime may have seen a newer object.
                if prepares == self._prepares and not self._is_live(grant, document) and grant in self._unused():
                    self._free(grant)
            except NumapinError as error:
                log.debug("cannot check a claim for now", extra={"claim": str(grant), "error": str(error)})

    async def _answer_prepare(self, driver: str, claim: wire.ClaimReference) -> wire.Prepared:
        try:
            document = await self._fetch(claim)
            await self._wait_for_runtime()
            allocated = self._allocated_here(driver, claim, document)
            reserves = not all(each.admin_access for each in allocated)
            grant = await self._durable_grant(driver, claim, document) if reserves else None
        except Exception as error:
            return wire.Prepared(error=_explained("prepare", claim, error))
        return wire.Prepared(devices=[_device(each, grant) for each in allocated])

    async def _answer_unprepare(self, claim: wire.ClaimReference) -> wire.Unprepared:
        """Needs no API object, and succeeds for a claim that was never prepared."""
        was_held = claim.uid in self._manager.ledger.claims
        try:
            self._release(claim.uid)
            if was_held:
                await self._synced()
        except Exception as error:
            return wire.Unprepared(error=_explained("unprepare", claim, error))
        return wire.Unprepared()

    def _release(self, uid: str) -> None:
        grant = self._manager.ledger.claims.get(uid)
        try:
            # The file goes first: left behind by a crash, it could bring the claim back into a lost store.
            self._cdi.remove(uid)
            self._manager.claim_released(uid)
        except Exception:
            if grant:
                with contextlib.suppress(CdiError):
                    self._cdi.write(grant)
            raise

    def _free(self, grant: ClaimGrant) -> None:
        self._release(grant.uid)
        log.warning("freed a claim that is gone but was never unprepared", extra={"claim": str(grant)})

    def _unused(self) -> list[ClaimGrant]:
        manager = self._manager
        if not (manager.synchronized and manager.ledger.claims):
            return []
        shown: dict[str, set[str]] = defaultdict(set)
        for entry in manager.containers():
            shown[entry.sandbox.namespace].update(entry.container.claim_tokens)
        return [grant for grant in manager.ledger.claims.values() if not grant.requests_for(shown[grant.namespace])]

    def _is_live(self, grant: ClaimGrant, document: Json | None) -> bool:
        if document is None or section(document, "metadata").get("uid") != grant.uid:
            return False
        return any(each.pool == self._node_name for each in allocations(document, *DRIVERS))

    async def _durable_grant(self, driver: str, claim: wire.ClaimReference, document: Json) -> ClaimGrant:
        self._prepares += 1
        is_new = claim.uid not in self._manager.ledger.claims
        for earlier in self._unused() if is_new else ():
            if (earlier.namespace, earlier.name) == (claim.namespace, claim.name):
                self._free(earlier)  # its name has gone to this claim
        grant = self._grant(driver, claim.uid, document)
        try:
            await self._synced()
        except StoreError:
            if is_new and self._holds(grant):
                with contextlib.suppress(NumapinError):  # the unprepare finishes it
                    self._release(claim.uid)
            raise
        if not self._holds(grant):
            raise Refusal("it was released while it was being written to the disk")
        return grant

    def _holds(self, grant: ClaimGrant) -> bool:
        held = self._manager.ledger.claims.get(grant.uid)
        return held is not None and held.token == grant.token

    def _grant(self, driver: str, uid: str, document: Json) -> ClaimGrant:
        if grant := self._manager.ledger.claims.get(uid):
            self._cdi.write(grant)  # no rollback: containers may be running on it
            return grant
        if driver not in drivers(self._manager.plan.config):
            key = "extendedResource" if driver == ANY_DRIVER else "draCPUCompatibility"
            raise Refusal(f"this node no longer serves {driver}; turn dra.{key} on, or use another class")
        claim = read_claim(document, self._manager.plan, self._manager.ledger.exclusive)
        try:
            grant = self._manager.claim_allocated(claim)
            self._cdi.write(grant)
        except Exception:
            try:
                self._manager.claim_released(uid)
            except StoreError as error:
                log.warning("a failed claim keeps its CPUs until it is unprepared", extra={"error": str(error)})
            raise
        return grant

    def _allocated_here(self, driver: str, claim: wire.ClaimReference, document: Json) -> list[AllocatedDevice]:
        if document["metadata"]["uid"] != claim.uid:
            raise Refusal("it has been replaced by another claim of the same name")
        allocated = list(allocations(document, driver))
        if not allocated:
            raise Refusal(f"the scheduler has allocated it no device of {driver}")
        for each in allocated:
            if each.pool != self._node_name:
                raise Refusal(f"its device is on node {quoted(each.pool)}, and this is {quoted(self._node_name)}")
        return allocated

    async def _fetch(self, claim: wire.ClaimReference) -> Json:
        client, path = self._client, claim_path(claim.namespace, claim.name)
        if client is None:
            raise Refusal("the agent runs with --standalone, and only the API server knows what a claim asks for")
        backoff = Backoff(0.4, _LONGEST_RETRY_SECONDS)
        for _ in range(_FETCH_ATTEMPTS - 1):
            try:
                return await in_thread(lambda: client.get(path))
            except ApiError as error:
                passing = error.outcome_unknown or error.status == HTTPStatus.TOO_MANY_REQUESTS
                if not passing or error.retry_after > _LONGEST_RETRY_SECONDS:
                    raise
                await asyncio.sleep(error.retry_after + backoff.delay())
        return await in_thread(lambda: client.get(path))

    async def _wait_for_runtime(self) -> None:
        """The manager grants nothing before it knows what is running, and says so if this wait is too short."""
        deadline = asyncio.get_running_loop().time() + _SYNCHRONIZE_SECONDS
        while not self._manager.synchronized and asyncio.get_running_loop().time() < deadline:
            await asyncio.sleep(0.05)


def _device(allocation: AllocatedDevice, grant: ClaimGrant | None) -> wire.Device:
    return wire.Device(
        request_names=[allocation.main_request],
        pool_name=allocation.pool,
        device_name=allocation.device,
        cdi_device_ids=[device_id(grant, allocation.main_request)] if grant and not allocation.admin_access else [],
        share_id=allocation.share_id or None,
    )


def _explained(action: str, claim: wire.ClaimReference, error: Exception) -> str:
    expected = isinstance(error, NumapinError)
    name = printable(f"{claim.namespace}/{claim.name}")
    cause = str(error) if expected else f"a fault in numapin ({type(error).__name__}); see its log"
    log.warning("cannot %s a claim", action, extra={"claim": name, "error": cause}, exc_info=not expected)
    return f"cannot {action} claim {name}: {cause}"
