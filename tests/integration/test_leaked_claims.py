from numapin.dra.claims import claim_path
from tests.support.agent import eventually


def test_a_deleted_claim_that_is_never_unprepared_is_freed(node):
    kept = node.claim("kept", {"numa-1": 2})
    node.start().kubelet.prepare(kept)
    node.kubelet.prepare(node.claim("leaked", {"numa-1": 4}))
    eventually(lambda: node.figures()[:2] == (2, 8))
    node.client.delete(claim_path(node.namespace, "leaked"))
    node.agent.kill()
    node.start()  # which looks for leaked claims at once
    eventually(lambda: node.figures()[:2] == (6, 12))
    assert [name for name in node.kubelet.cdi_devices() if kept["metadata"]["uid"] not in name] == []
