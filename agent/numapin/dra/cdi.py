"""CDI files, which put the token of a claim's request into the containers that name it.

Each also holds the claim's record, so that a lost store loses no claim.
"""

import contextlib
import hashlib
import json
import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path

from numapin.errors import NumapinError
from numapin.model.ledger import ClaimGrant
from numapin.model.records import from_record, to_record
from numapin.model.workloads import CLAIM_VARIABLE
from numapin.placement.devices import DRIVER, is_compatible
from numapin.topology.cpuset import format_cpulist

log = logging.getLogger(__name__)

_VERSION = "0.6.0"  # the lowest with annotations; containerd 1.7 reads up to 0.7.0
_KIND = f"{DRIVER}/claim"
_RECORD = "numapin.dev/grant"
_FILE_NAME = re.compile(r"numapin-claim-([\w-]+)\.json")
_LARGEST_FILE = 1 << 20


class CdiError(NumapinError):
    pass


class CdiDirectory:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._written: dict[str, ClaimGrant] = {}

    def write(self, grant: ClaimGrant) -> None:
        """The runtime sees the whole file or none of it."""
        target = self._file(grant.uid)
        draft = target.with_suffix(".draft")
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            with open(draft, "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                json.dump(_specification(grant), file)
            draft.replace(target)
        except OSError as error:
            with contextlib.suppress(OSError):
                draft.unlink()
            raise self._failure("write", error) from error
        self._written[grant.uid] = grant

    def remove(self, uid: str) -> None:
        try:
            if uid in _files(self._path):  # a read-only disk refuses even to remove what is not there
                self._file(uid).unlink()
        except OSError as error:
            raise self._failure("remove", error) from error
        self._written.pop(uid, None)

    def match(self, claims: Mapping[str, ClaimGrant]) -> None:
        """Leave exactly the files of these claims. A reboot empties the directory, and nobody prepares again."""
        present = _files(self._path)
        for uid, grant in claims.items():
            if uid not in present or self._written.get(uid) is not grant:
                self.write(grant)
        for uid in present.keys() - claims.keys():
            self.remove(uid)

    def _file(self, uid: str) -> Path:
        return self._path / f"numapin-claim-{uid}.json"

    def _failure(self, action: str, error: OSError) -> CdiError:
        return CdiError(
            f"cannot {action} a CDI file in {self._path}: {error.strerror}; it must be writable and have room"
        )


def device_id(grant: ClaimGrant, request: str = "") -> str:
    return f"{_KIND}={_device_name(grant, request)}"


def recover_claims(cdi_dir: Path) -> list[ClaimGrant]:
    """The claims that the files describe. A damaged file is reported and passed over."""
    grants = []
    for uid, path in sorted(_files(cdi_dir).items()):
        try:
            with path.open("rb") as file:
                grant = from_record(json.loads(json.loads(file.read(_LARGEST_FILE))["annotations"][_RECORD]))
            if not isinstance(grant, ClaimGrant) or grant.uid != uid:
                raise ValueError("it holds the record of something else")
        except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
            log.warning("cannot recover a claim from its CDI file", extra={"file": str(path), "error": repr(error)})
        else:
            grants.append(grant)
    return grants


def _files(directory: Path) -> dict[str, Path]:
    try:
        names = os.listdir(directory)
    except OSError:
        return {}
    return {match[1]: directory / name for name in names if (match := _FILE_NAME.fullmatch(name))}


def _device_name(grant: ClaimGrant, request: str) -> str:
    """Most kubelets keep every id that a claim was ever given, so it depends on nothing that a lost store changes."""
    if grant.by_request:
        return f"{grant.uid}_{request}"
    return f"{grant.uid}-{hashlib.sha256(grant.token.encode()).hexdigest()[:8]}"  # as release 0.1.0 named it


def _device(grant: ClaimGrant, request: str, number: int) -> dict[str, object]:
    """A container may name several requests, so each has a variable of its own."""
    suffix = f"_{number}" if number else ""
    variables = [f"{CLAIM_VARIABLE}{grant.uid.replace('-', '_')}{suffix}={grant.token_of(request)}"]
    if any(map(is_compatible, grant.devices)):
        variables.append(f"DRA_CPUSET_{grant.uid}={format_cpulist(grant.usable)}")
    return {"name": _device_name(grant, request), "containerEdits": {"env": variables}}


def _specification(grant: ClaimGrant) -> dict[str, object]:
    return {
        "cdiVersion": _VERSION,
        "kind": _KIND,
        "annotations": {_RECORD: json.dumps(to_record(grant))},
        "devices": [_device(grant, request, number) for number, request in enumerate(grant.by_request or [""])],
    }
