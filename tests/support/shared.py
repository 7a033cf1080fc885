"""Reference data from other projects, which lies beside the checkout and is never copied into it."""

from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[2]
SHARED = CHECKOUT.parent / "shared"


def shared_path(relative):
    path = SHARED / relative
    if not path.exists():
        pytest.skip(f"../shared/{relative} is absent", allow_module_level=True)
    return path
