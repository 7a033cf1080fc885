"""One exchange with a port on a pod's loopback address, through the API server's port-forward."""

import json
from http import HTTPStatus

from numapin.errors import NumapinError
from numapin.kube.client import KubeClient

_DATA, _ERROR = 0, 1  # every frame starts with its channel
_PORT_ANNOUNCEMENT = 2  # each channel starts with the port's number, in two bytes


def exchange(client: KubeClient, namespace: str, pod: str, port: int, request: bytes, timeout: float) -> bytes:
    """Sends the request, and returns what comes back until the other side closes."""
    import websocket
    from kubernetes.stream.ws_client import create_websocket, get_websocket_url

    settings = client.api.configuration
    url = f"{settings.host}/api/v1/namespaces/{namespace}/pods/{pod}/portforward"
    headers = {setting["key"].lower(): setting["value"].strip() for setting in settings.auth_settings().values()}
    headers["sec-websocket-protocol"] = "v4.channel.k8s.io"
    received = {_DATA: bytearray(), _ERROR: bytearray()}
    websocket.setdefaulttimeout(timeout)
    try:
        connection = create_websocket(settings, get_websocket_url(url, [("ports", port)]), headers)
        try:
            connection.send_binary(bytes([_DATA]) + request)
            while frame := connection.recv():
                received[frame[0]] += frame[1:]
        except websocket.WebSocketConnectionClosedException:
            pass  # some runtimes hang up without a closing frame
        finally:
            connection.shutdown()
    except websocket.WebSocketBadStatusException as error:
        raise NumapinError(_why_refused(namespace, pod, error.status_code, error.resp_body)) from None
    except (websocket.WebSocketException, OSError) as error:
        raise NumapinError(f"cannot forward a port to the pod {namespace}/{pod}: {error}") from None
    answer, problem = (bytes(received[channel][_PORT_ANNOUNCEMENT:]) for channel in (_DATA, _ERROR))
    if problem and not answer:
        raise NumapinError(f"the pod {namespace}/{pod} does not answer: {problem.decode(errors='replace')}")
    return answer


def _why_refused(namespace: str, pod: str, status: int, body: bytes | None) -> str:
    if status == HTTPStatus.FORBIDDEN:
        return f"you may not reach the agent; ask for get and create on pods/portforward in the namespace {namespace}"
    try:
        reason = json.loads(body or b"")["message"]
    except (ValueError, KeyError, TypeError):
        reason = (body or b"no reason given").decode(errors="replace").strip()
    return f"the API server answered {status} to a port-forward to the pod {namespace}/{pod}: {reason}"
