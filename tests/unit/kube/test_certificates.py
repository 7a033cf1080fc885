"""The client accepts the certificates that kubectl accepts, and no others."""

import contextlib
import ssl
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from numapin.kube.client import ApiError, connect
from tests.support.control_plane import write_kubeconfig

NEW_KEY = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes")


@pytest.fixture(autouse=True)
def strict_defaults(monkeypatch):
    """urllib3 goes by Python's version, so this shows on any Python what happens from 3.13."""
    monkeypatch.setattr("urllib3.util.ssl_.sys", SimpleNamespace(**vars(sys) | {"version_info": (3, 13)}))


def certificate(directory, name, *extensions, signer=None):
    """With only these extensions: no key usage, and no key identifiers."""
    lines = [*extensions, "subjectKeyIdentifier=none", "authorityKeyIdentifier=none"]
    (directory / "openssl.cnf").write_text("[req]\ndistinguished_name=dn\n[dn]\n[extensions]\n" + "\n".join(lines))
    command = ["openssl", "req", "-x509", *NEW_KEY, "-config", "openssl.cnf", "-extensions", "extensions"]
    command += ["-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.crt"]
    command += ["-CA", f"{signer}.crt", "-CAkey", f"{signer}.key"] if signer else []
    subprocess.run(command, cwd=directory, check=True, capture_output=True)


class Answer(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"major": "1"}')


@contextlib.contextmanager
def old_cluster(directory, address="127.0.0.1"):
    for name in ("ca", "other"):
        certificate(directory, name, "basicConstraints=CA:TRUE")
    certificate(directory, "server", f"subjectAltName=IP:{address}", signer="ca")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(directory / "server.crt", directory / "server.key")
    with HTTPServer(("127.0.0.1", 0), Answer) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            url = f"https://127.0.0.1:{server.server_port}"
            yield lambda cluster: connect(
                write_kubeconfig(directory / "config", {"server": url} | cluster, {}), None, 30
            )
        finally:
            server.shutdown()


@pytest.mark.parametrize("cluster", [{"certificate-authority": "ca.crt"}, {"insecure-skip-tls-verify": True}])
@pytest.mark.filterwarnings("ignore:Unverified HTTPS")
def test_certificates_without_the_newer_extensions_are_accepted(tmp_path, cluster):
    with old_cluster(tmp_path) as client_with:
        assert client_with(cluster).get("/version") == {"major": "1"}


@pytest.mark.parametrize(
    ("address", "cluster", "cause"),
    [
        ("127.0.0.1", {"certificate-authority": "other.crt"}, "unable to get local issuer"),
        ("127.0.0.1", {}, "unable to get local issuer"),
        ("127.0.0.2", {"certificate-authority": "ca.crt"}, "mismatch"),
    ],
)
def test_the_chain_and_the_host_name_are_still_checked(tmp_path, address, cluster, cause):
    with old_cluster(tmp_path, address) as client_with, pytest.raises(ApiError, match=cause):
        client_with(cluster).get("/version")


def test_a_rotated_ca_is_followed(tmp_path):
    with old_cluster(tmp_path) as client_with:
        client = client_with({"certificate-authority": "other.crt"})
        with pytest.raises(ApiError):
            client.get("/version")
        (tmp_path / "ca.crt").replace(tmp_path / "other.crt")
        assert client.get("/version") == {"major": "1"}
