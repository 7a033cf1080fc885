"""Covering a need with as few zones as possible, without trying subsets."""

from collections.abc import Iterable, Mapping


def fewest(room: Mapping[int, int], need: int) -> list[int]:
    """The roomiest zones, roomiest first, until they cover the need. Empty if all together do not."""
    zones = []
    for zone in sorted(room, key=room.__getitem__, reverse=True):
        zones.append(zone)
        need -= room[zone]
        if need <= 0:
            return zones
    return []


def preferring(order: Iterable[int], roomiest: list[int], room: Mapping[int, int], need: int) -> list[int]:
    """As many zones as `roomiest` that also cover the need, and come as early in `order` as they can."""
    unsettled = roomiest.copy()
    slack = sum(room[zone] for zone in roomiest) - need
    chosen = []
    for zone in order:
        if not unsettled:
            break
        if zone in unsettled:
            unsettled.remove(zone)
            chosen.append(zone)
        elif room[unsettled[-1]] - room[zone] <= slack:
            slack -= room[unsettled.pop()] - room[zone]
            chosen.append(zone)
    return chosen
