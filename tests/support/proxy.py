"""An HTTP proxy on loopback in front of the test API server, which fails, refuses and delays requests on demand."""

import contextlib
import http.client
import json
import socket
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from tests.support.control_plane import write_kubeconfig


class Request(NamedTuple):
    method: str
    path: str
    body: bytes
    content_type: str
    time: float
    accept: str = "application/json"

    @property
    def is_write(self):
        return self.method != "GET" and "dryRun" not in self.path

    @property
    def is_watch(self):
        return "watch=true" in self.path


class Answer(NamedTuple):
    status: int
    retry_after: int = 0


HOLD = "hold"  # no answer; `deliver` passes it on later
HANG_UP = "hang up"


class Proxy:
    """`interfere(request)` returns None to pass a request on, or an Answer, HOLD or HANG_UP."""

    def __init__(self, control_plane, directory):
        self.interfere = lambda request: None
        self.requests = []
        self.held = []
        self._control_plane = control_plane
        self.upstream_token = control_plane.token
        self._tls = ssl.create_default_context(cafile=control_plane.certificate)
        self._connections = set()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.proxy = self
        self._token_file = directory / "token"
        self.rotate_token("first")
        cluster = {"server": f"http://127.0.0.1:{self._server.server_port}"}
        self.kubeconfig = write_kubeconfig(directory / "proxied", cluster, {"tokenFile": str(self._token_file)})

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        self.cut_connections()

    def rotate_token(self, token):
        self._token_file.write_text(f"{token}\n")
        self.token = token

    def go_down(self, how=HANG_UP):
        self.interfere = lambda request: how
        self.cut_connections()

    def come_back(self):
        self.interfere = lambda request: None

    def cut_connections(self):
        for connection in list(self._connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def deliver(self):
        """Pass on the held writes, and return the statuses that they get."""
        held, self.held = self.held, []
        statuses = []
        for request in filter(lambda request: request.is_write, held):
            with contextlib.closing(self.forward(request)) as upstream:
                statuses.append(upstream.getresponse().status)
        return statuses

    def writes(self, kind=""):
        return [request for request in self.requests if request.is_write and request.path.startswith(kind)]

    def forward(self, request):
        upstream = http.client.HTTPSConnection("127.0.0.1", self._control_plane.port, context=self._tls)
        headers = {"Authorization": f"Bearer {self.upstream_token}", "Content-Type": request.content_type}
        upstream.request(request.method, request.path, request.body or None, headers | {"Accept": request.accept})
        return upstream

    @contextlib.contextmanager
    def tracking(self, connection):
        self._connections.add(connection)
        try:
            yield
        finally:
            self._connections.discard(connection)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with self.server.proxy.tracking(self.connection), contextlib.suppress(OSError, http.client.HTTPException):
            super().handle()

    def _serve(self):
        proxy = self.server.proxy
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        accept = self.headers.get("Accept", "application/json")
        request = Request(self.command, self.path, body, self.headers["Content-Type"], time.monotonic(), accept)
        proxy.requests.append(request)
        known = self.headers["Authorization"] == f"Bearer {proxy.token}"
        action = proxy.interfere(request) if known else Answer(401)
        if action is None:
            self._relay(request)
        elif isinstance(action, Answer):
            self._refuse(action)
        else:
            self.close_connection = True
            if action == HOLD:
                proxy.held.append(request)
                self.rfile.read(1)  # until the client gives up

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _serve  # noqa: N815

    def _relay(self, request):
        proxy = self.server.proxy
        with contextlib.closing(proxy.forward(request)) as upstream, proxy.tracking(upstream.sock):
            response = upstream.getresponse()
            self.send_response(response.status)
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            while data := response.read1():
                self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
            self.wfile.write(b"0\r\n\r\n")

    def _refuse(self, answer):
        body = json.dumps({"kind": "Status", "code": answer.status, "message": "the proxy says so"}).encode()
        self.send_response(answer.status)
        self.send_header("Content-Length", str(len(body)))
        if answer.retry_after:
            self.send_header("Retry-After", str(answer.retry_after))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
