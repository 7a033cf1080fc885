"""The webhook's answers, the leader's lease, and the flags for both."""

import pytest
from click.testing import CliRunner

from numapin.cli.main import numapin
from numapin.errors import InputError
from numapin.extender.api import holder_of
from numapin.extender.webhook import Webhook, answer


@pytest.mark.parametrize(
    ("differences", "patched"),
    [({}, True), ({"operation": "UPDATE"}, False), ({"kind": {"kind": "Deployment"}}, False)],
)
def test_only_a_new_pod_is_changed_and_all_are_admitted(differences, patched):
    request = {"uid": "1", "kind": {"kind": "Pod"}, "operation": "CREATE", "object": {"spec": {}}} | differences
    response = answer({"request": request})
    assert (response["uid"], response["allowed"], "patch" in response) == ("1", True, patched)


@pytest.mark.parametrize(
    ("review", "cause"),
    [({}, "request.uid is missing"), ({"request": {"uid": "1", "object": []}}, "object: a mapping")],
)
def test_a_malformed_review_is_refused_with_the_cause(review, cause):
    with pytest.raises(InputError, match=cause):
        answer(review)


def test_a_directory_without_a_certificate_is_named(tmp_path):
    with pytest.raises(InputError, match=f"cannot load tls.crt and tls.key from {tmp_path}"):
        Webhook(("127.0.0.1", 0), tmp_path)


@pytest.mark.parametrize(
    ("holder", "now", "expected"), [("pod-1_5f2c", 14, "pod-1"), ("pod-1_5f2c", 16, None), ("", 1, None)]
)
def test_the_leader_is_the_host_that_has_lately_renewed_the_lease(holder, now, expected):
    spec = {"holderIdentity": holder, "renewTime": "1970-01-01T00:00:00.500000Z", "leaseDurationSeconds": 15}
    assert holder_of({"spec": spec}, now) == expected


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--lease=kube-scheduler", "NAMESPACE/NAME"),
        ("--make-room-after=-1", "--make-room-after"),
        ("--webhook-https=127.0.0.1:0", "go together"),
    ],
)
def test_a_bad_flag_is_refused_by_name(flag, cause, tmp_path):
    result = CliRunner().invoke(numapin, ["scheduler", f"--kubeconfig={tmp_path / 'none'}", flag])
    assert (result.exit_code, cause in result.output) == (2, True)
