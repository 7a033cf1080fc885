"""A node as it will be: what it last published, with the pods that are on their way to it."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from numapin.errors import Refusal
from numapin.placement.published import PublishedNode
from numapin.scheduler.claims import ClusterClaim
from numapin.scheduler.pods import Demand
from numapin.scheduler.verdicts import Prospect, dry_run


class Arrival(NamedTuple):
    """A pod that is bound or being bound, and that the node does not count in full yet."""

    uid: str
    """As the node knows it."""
    demand: Demand
    claims: tuple[ClusterClaim, ...]


class Replayed(NamedTuple):
    prospect: Prospect
    arrivals: tuple[Arrival, ...] = ()
    refused: frozenset[str] = frozenset()
    """The arrivals that do not fit. They take nothing, and get the room first once there is any."""


def replay(published: PublishedNode, arrivals: Sequence[Arrival], without: Collection[str] = ()) -> Replayed:
    """A pod that has started in part is taken out and placed whole. If it is refused, it keeps the part that it has."""
    begun = {each.uid for each in arrivals if published.counts_part_of(each.uid)}
    replayed = extended(Replayed(Prospect(published.without({*without, *begun}))), arrivals)
    if stuck := begun & replayed.refused:
        replayed = replay(published, [each for each in arrivals if each.uid not in stuck], without)
        return replayed._replace(arrivals=tuple(arrivals), refused=replayed.refused | stuck)
    return replayed


def extended(replayed: Replayed, arrivals: Sequence[Arrival]) -> Replayed:
    state, refused = replayed.prospect.state, set(replayed.refused)
    for uid, demand, claims in arrivals:
        try:
            state = dry_run(state, demand, claims, uid).node
        except Refusal:
            refused.add(uid)
    prospect = replayed.prospect if state is replayed.prospect.state else Prospect(state)
    return Replayed(prospect, (*replayed.arrivals, *arrivals), frozenset(refused))
