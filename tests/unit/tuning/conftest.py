import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def root():
    """A host root that is short enough for the path of a socket."""
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory)
