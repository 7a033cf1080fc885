"""The watches that keep the view current."""

import asyncio
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from numapin.kube.client import Json, KubeClient
from numapin.kube.watch import Watch
from numapin.scheduler import pods
from numapin.scheduler.claims import CLAIMS, read_cluster_claim
from numapin.scheduler.view import ClusterView
from numapin.scheduler.wire import TOPOLOGIES, read_report

T = TypeVar("T")

_UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"
_PAGE_SIZE = 250
_OPTIONAL = "resourceclaims"  # a cluster may not serve them


class Sources:
    def __init__(self, client: KubeClient, view: ClusterView) -> None:
        self.watches: dict[str, Watch[Any]] = {}
        self._client = client
        self._listed: set[str] = set()
        self._follow(
            TOPOLOGIES, "", ("zones",), read_report, view.reports_listed, view.report_changed, view.report_deleted
        )
        self._follow(
            "/api/v1/pods",
            _UNFINISHED,
            pods.UNREAD,
            pods.read_cluster_pod,
            view.pods_listed,
            view.pod_changed,
            view.pod_deleted,
        )
        self._follow(CLAIMS, "", (), read_cluster_claim, view.claims_listed, view.claim_changed, view.claim_deleted)

    @property
    def are_listed(self) -> bool:
        """A watch that breaks later leaves the last view in use, which is better than none."""
        return all(kind in self._listed or (kind == _OPTIONAL and each.trouble) for kind, each in self.watches.items())

    @property
    def are_blocked(self) -> bool:
        return any(each.trouble for kind, each in self.watches.items() if kind != _OPTIONAL)

    def trouble(self, kind: str) -> str | None:
        return self.watches[kind].trouble or (None if kind in self._listed else "not listed yet")

    async def run(self) -> None:
        await asyncio.gather(*(watch.run() for watch in self.watches.values()))

    def _follow(
        self,
        path: str,
        selector: str,
        unread: Collection[str],
        read: Callable[[Json], T],
        on_list: Callable[[list[T]], None],
        on_change: Callable[[T], None],
        on_delete: Callable[[T], None],
    ) -> None:
        kind = path.rpartition("/")[2]

        def listed(items: list[T]) -> None:
            on_list(items)
            self._listed.add(kind)

        self.watches[kind] = Watch(
            self._client,
            path,
            selector,
            read=read,
            on_list=listed,
            on_change=on_change,
            on_delete=on_delete,
            unread=unread,
            page_size=_PAGE_SIZE,
        )
