"""etcd, the API server, the scheduler and the controllers, running on this machine."""

import base64
import json
import secrets

from e2e.harness.network import HOST_ADDRESS, SERVICE_RANGE
from e2e.harness.shell import eventually, run
from tests.support.tools import tool

COMPONENTS = ("kube-scheduler", "kube-controller-manager", "kube-apiserver")


class ControlPlane:
    def __init__(self, network):
        self._network = network
        self.kubeconfig = network.directory / "admin.kubeconfig"
        self._certificate = network.directory / "server.crt"
        self._key = network.directory / "server.key"
        self._tokens = network.directory / "tokens.csv"

    @property
    def is_up(self):
        return all(map(self._network.pid_of, ("etcd", *COMPONENTS)))

    def start(self, gates):
        self._make_credentials()
        self._network.start("etcd", tool("etcd"), f"--data-dir={self._network.directory / 'etcd'}")
        self.restart(gates)

    def restart(self, gates):
        for name in COMPONENTS:
            self._network.stop(name)
        self._start(
            "kube-apiserver",
            gates,
            "--etcd-servers=http://127.0.0.1:2379",
            f"--advertise-address={HOST_ADDRESS}",
            "--secure-port=443",
            f"--service-cluster-ip-range={SERVICE_RANGE}",
            f"--tls-cert-file={self._certificate}",
            f"--tls-private-key-file={self._key}",
            f"--token-auth-file={self._tokens}",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={self._key}",
            f"--service-account-signing-key-file={self._key}",
            "--kubelet-preferred-address-types=InternalIP",
            "--enable-aggregator-routing",  # webhooks are called at their pods, since no kube-proxy runs
        )
        for attempt in eventually():
            with attempt:
                self._network.run(tool("kubectl"), "--kubeconfig", self.kubeconfig, "get", "--raw=/readyz")
        as_client = (f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", "--secure-port=0")
        self._start("kube-scheduler", gates, *as_client)
        self._start(
            "kube-controller-manager",
            gates,
            *as_client,
            f"--root-ca-file={self._certificate}",
            f"--service-account-private-key-file={self._key}",
            "--node-monitor-grace-period=1h",  # an emulated node misses heartbeats
        )

    def request(self, token, method, path, body):
        """One write with this token's rights alone. kubectl would read first."""
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        return self._network.run(
            *("curl", "--silent", "--fail-with-body", "--noproxy", "*", "--cacert", self._certificate),
            *("--oauth2-bearer", token, "--header", f"Content-Type: {content_type}"),
            *("--request", method, "--data", json.dumps(body), f"https://{HOST_ADDRESS}{path}"),
        )

    def _write_kubeconfig(self, token):
        authority = base64.b64encode(self._certificate.read_bytes()).decode()
        server = {"server": f"https://{HOST_ADDRESS}", "certificate-authority-data": authority}
        config = {
            "kind": "Config",
            "apiVersion": "v1",
            "clusters": [{"name": "e2e", "cluster": server}],
            "users": [{"name": "e2e", "user": {"token": token}}],
            "contexts": [{"name": "e2e", "context": {"cluster": "e2e", "user": "e2e"}}],
            "current-context": "e2e",
        }
        self.kubeconfig.write_text(json.dumps(config))

    def _start(self, name, gates, *options):
        self._network.start(name, tool(name), *(f"--feature-gates={gate}={on}" for gate, on in gates.items()), *options)

    def _make_credentials(self):
        run(
            *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-noenc", "-subj", "/CN=e2e"),
            *("-addext", f"subjectAltName=IP:{HOST_ADDRESS}", "-keyout", self._key, "-out", self._certificate),
        )
        token = secrets.token_hex()
        self._tokens.write_text(f"{token},admin,admin,system:masters\n")
        self._write_kubeconfig(token)
