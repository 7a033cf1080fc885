import json
from dataclasses import replace

import pytest

from numapin.dra.cdi import CdiDirectory, device_id, recover_claims
from numapin.model.ledger import RequestGrant
from tests.support.snapshots import claimed

GRANT = claimed("db", "4,12", "numa-1")


def test_the_file_is_private_and_old_runtimes_can_read_it(tmp_path):
    CdiDirectory(tmp_path).write(GRANT)
    (path,) = tmp_path.iterdir()
    specification = json.loads(path.read_text())
    (device,) = specification["devices"]
    assert (path.suffix, path.stat().st_mode & 0o777, specification["cdiVersion"]) == (".json", 0o600, "0.6.0")
    assert device_id(GRANT) == f"{specification['kind']}={device['name']}"
    assert device["containerEdits"] == {"env": ["NUMAPIN_CLAIM_uid_db=token-db"]}


def test_a_compatible_claim_also_gets_the_variable_that_its_workload_expects(tmp_path):
    CdiDirectory(tmp_path).write(claimed("db", "4,12", "cpudevnuma001"))
    assert "DRA_CPUSET_uid-db=4,12" in next(tmp_path.iterdir()).read_text()


def test_a_device_id_depends_only_on_the_claims_uid_and_the_request():
    grant = replace(GRANT, by_request={"cpus": RequestGrant(GRANT.cpus)})
    assert device_id(grant, "cpus") == device_id(replace(grant, token="another"), "cpus")
    assert device_id(grant, "cpus") == "cpu.numapin.dev/claim=uid-db_cpus"


@pytest.mark.parametrize(
    "damage", [b"", b"[]", b"\xff", b"[" * 100_000, b'{"annotations": {"numapin.dev/grant": "7"}}']
)
def test_claims_are_recovered_past_a_damaged_file(tmp_path, damage):
    CdiDirectory(tmp_path).write(GRANT)
    (tmp_path / "numapin-claim-damaged.json").write_bytes(damage)
    assert recover_claims(tmp_path) == [GRANT]


def test_matching_rewrites_what_changed_removes_what_is_stale_and_spares_other_files(tmp_path):
    directory, moved = CdiDirectory(tmp_path), claimed("db", "5,13", "numa-1")
    directory.write(GRANT)
    directory.write(claimed("stale", "1", "numa-0"))
    (tmp_path / "gpu.json").write_text("{}")
    directory.match({moved.uid: moved})
    assert recover_claims(tmp_path) == [moved]
    assert (tmp_path / "gpu.json").exists()
