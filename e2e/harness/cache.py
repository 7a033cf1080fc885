"""Where slow things are kept between runs."""

import hashlib
import os
import shutil
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("NUMAPIN_E2E_DIR") or CHECKOUT / ".cache" / "e2e").resolve()


def cached(name, build, *sources):
    """A directory filled by `build(directory)`, and filled anew once any of the source files changes."""
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
    directory = CACHE / name
    receipt = directory / "sources.sha256"  # written last, so that an interrupted build is done again
    if not receipt.exists() or receipt.read_text() != digest:
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        build(directory)
        receipt.write_text(digest)
    return directory
