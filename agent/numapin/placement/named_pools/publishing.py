"""Instances as a published node carries them, so that `allocate` can join, grow and free them elsewhere."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from pydantic import NonNegativeInt

from numapin.model.ledger import ContainerGrant, Decision, Grant, InstanceGrant, InstanceId, Ledger, Owner
from numapin.model.reasons import Why
from numapin.topology.cpuset import format_cpulist, parse_cpulist

_UNKNOWN = Decision(Why.NOT_PLACED())


class PublishedInstance(NamedTuple):
    pool: str
    per: str
    key: str
    """A number where it would name a pod."""
    portions: tuple[str, ...]
    siblings: str
    requests: dict[str, NonNegativeInt]
    """Its members' millicores, by the digest of their pod's uid."""

    def summed(self) -> "PublishedInstance":
        return self._replace(requests={"": sum(self.requests.values())}) if self.requests else self


def published_instances(ledger: Ledger, digest: Callable[[str], str]) -> Iterator[PublishedInstance]:
    """By their CPUs, so that the text changes only when they do."""
    for number, instance in enumerate(sorted(ledger.instances.values(), key=lambda each: each.cpus)):
        (pool, per, key), requests = instance.id, Counter[str]()
        for member in ledger.members_of(instance.id):
            requests[digest(member.owner.pod_uid)] += member.request
        name = str(number) if per in ("container", "pod") else key
        portions = tuple(map(format_cpulist, instance.portions))
        yield PublishedInstance(pool, per, name, portions, instance.siblings, dict(sorted(requests.items())))


def grants_of(instances: Iterable[PublishedInstance], exclusive: int) -> Iterator[Grant]:
    """Each instance and its members, whose pods go by their digests. Raises ValueError."""
    for number, each in enumerate(instances):
        its_id = InstanceId(each.pool, each.per, each.key)
        instance = InstanceGrant(its_id, tuple(map(parse_cpulist, each.portions)), each.siblings, _UNKNOWN)
        if instance.cpus & ~exclusive:
            raise ValueError("an instance has CPUs that are not its own")
        exclusive &= ~instance.cpus
        yield instance
        for pod, request in each.requests.items():
            yield ContainerGrant(Owner(pod, str(number)), "", "", "", request, (), 0, (), _UNKNOWN, instance=its_id)
