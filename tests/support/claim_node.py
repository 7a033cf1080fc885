"""The real manager and claim service in one process, with the API server's claims and the kubelet played."""

import asyncio

from numapin.dra.cdi import CdiDirectory
from numapin.dra.service import ClaimService
from numapin.dra.wire.dra_pb2 import ClaimsRequest
from numapin.model.workloads import CLAIM_VARIABLE
from tests.support.builders import Node
from tests.support.kubelet import ClaimFailed, FakeKubelet, device_ids


class ClaimNode(Node):
    def __init__(self, root, topology=None, **config):
        self.runtime_view = FakeKubelet(root)
        self.cdi = CdiDirectory(self.runtime_view.paths.cdi_dir)
        self.documents = {}
        super().__init__(topology, **config)

    def get(self, path):
        return self.documents[path.rpartition("/")[2]]

    def find(self, path):
        return self.documents.get(path.rpartition("/")[2])

    def prepare(self, claim):
        """Returns the answer to the kubelet."""
        self.documents[claim["metadata"]["name"]] = claim
        driver = claim["status"]["allocation"]["devices"]["results"][0]["driver"]
        (answer,) = self._call(lambda service: service.prepare(driver, _references(claim))).claims.values()
        if answer.error:
            raise ClaimFailed(answer.error)
        return answer

    def unprepare(self, claim):
        self._call(lambda service: service.unprepare(_references(claim)))

    def free_leaked(self):
        self._call(ClaimService.free_leaked)

    def tokens(self, ids):
        """What the runtime's CDI and numapin's reading of the environment make of these ids."""
        variables = dict(variable.split("=") for variable in self.runtime_view.environment(ids))
        return tuple(value for name, value in variables.items() if name.startswith(CLAIM_VARIABLE))

    def run_on(self, claim, request=None, **details):
        return self.burstable(claim_tokens=self.tokens(device_ids(self.prepare(claim), request)), **details)

    def _call(self, method):
        service = ClaimService(self.manager, self, self.cdi, "node1", lambda: asyncio.sleep(0))
        answer = asyncio.run(method(service))
        self.deliver()
        return answer


def _references(claim):
    return ClaimsRequest(claims=[{key: claim["metadata"][key] for key in ("namespace", "uid", "name")}])
