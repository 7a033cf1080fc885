"""What the host's settings were before numapin changed them."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol


class Original(NamedTuple):
    """The names of its fields are the keys in the store."""

    value: str
    ours: tuple[str, ...]
    """The values that numapin may have left there. A crash can come before or after a write, so both sides count."""
    subject: str
    """Names the setting in a message, as in "the CFS quota of the pod default/db"."""
    pod_uid: str = ""
    """Empty for a setting of the whole node."""
    guessed: bool = False
    """The value was not read from the host."""


Originals = Mapping[str, Mapping[str, Original]]
"""By driver and key."""


class OriginalsStore(Protocol):
    def load_originals(self) -> Originals:
        """Those saved since the node booted."""

    def save_originals(self, originals: Originals) -> None:
        """Replace them all, or none. Raises StoreError."""
