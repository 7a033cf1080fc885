"""The file of `--from`."""

from pathlib import Path

from numapin.app.snapshot import NodeSnapshot
from numapin.documents import read_documents, source_name
from numapin.errors import InputError
from numapin.validation import validated


def read_snapshot(file: Path) -> NodeSnapshot:
    match read_documents(file):
        case [{"kind": "NodeSnapshot"} as document]:
            return validated(NodeSnapshot, document, source_name(file))
    raise InputError(f"{source_name(file)} is not a snapshot; make one with `numapin snapshot NODE`")
