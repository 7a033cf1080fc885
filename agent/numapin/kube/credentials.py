"""Finding the cluster: the file given, else $KUBECONFIG, else the pod's service account, else ~/.kube/config.

The `kubernetes` package is slow and large to import, so that waits until a cluster is needed.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from numapin.errors import InputError
from numapin.text import printable

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_POOLED_CONNECTIONS = 12  # every watch holds one
_LONGEST_CAUSE = 200


def load_api(kubeconfig: Path | None, context: str | None) -> Any:
    """A `kubernetes.client.ApiClient`."""
    from kubernetes import config
    from kubernetes.client import ApiClient, Configuration
    from kubernetes.utils.keepalive import tcp_keepalive_socket_options

    settings = Configuration()
    with _kubeconfig(kubeconfig, context) as files:
        if files:
            config.load_kube_config(files, context, settings, persist_config=False)
        else:
            config.load_incluster_config(settings)
    settings.retries = False  # urllib3 would silently send a write again
    settings.socket_options = tcp_keepalive_socket_options(idle=10, interval=5, count=3)  # a dead watch is silent
    settings.connection_pool_maxsize = _POOLED_CONNECTIONS
    api = ApiClient(settings)
    _verify_like_kubectl(api.rest_client.pool_manager)
    return api


def _verify_like_kubectl(pools: Any) -> None:
    """From Python 3.13, urllib3 demands certificate extensions that the CAs of older clusters lack.

    The chain and the host name are still checked. Each connection has its own context, into which urllib3 loads the
    files, so a rotated CA is followed.
    """
    import ssl

    from urllib3.util import create_urllib3_context, resolve_cert_reqs

    usual_pool = pools.pool_classes_by_scheme["https"]

    class Connection(usual_pool.ConnectionCls):  # type: ignore[misc,name-defined]
        def connect(self) -> None:
            self.ssl_context = context = create_urllib3_context(cert_reqs=resolve_cert_reqs(self.cert_reqs))
            context.verify_flags = context.verify_flags & ~ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
            if not (self.ca_certs or self.ca_cert_data):
                context.load_default_certs()
            super().connect()

    pool = type(usual_pool.__name__, (usual_pool,), {"ConnectionCls": Connection})
    pools.pool_classes_by_scheme = pools.pool_classes_by_scheme | {"https": pool}


def default_namespace(kubeconfig: Path | None, context: str | None) -> str:
    """The one that kubectl would use without -n."""
    from kubernetes import config

    with _kubeconfig(kubeconfig, context) as files:
        if not files:
            return _OWN_NAMESPACE.read_text().strip()
        merged = config.kube_config.KubeConfigMerger(files).config
        chosen = config.kube_config.KubeConfigLoader(merged, active_context=context).current_context
        return str(chosen["context"].get("namespace") or "default")


@contextmanager
def _kubeconfig(kubeconfig: Path | None, context: str | None) -> Iterator[str | None]:
    """Yields the kubeconfig's paths, or None in a pod, and explains a failure to read them."""
    files = str(kubeconfig or os.environ.get("KUBECONFIG", "")) or None
    if not files and (context or "KUBERNETES_SERVICE_HOST" not in os.environ):
        files = "~/.kube/config"
    try:
        if files and not any(os.path.exists(os.path.expanduser(path)) for path in files.split(os.pathsep)):
            raise FileNotFoundError("there is no such file")
        yield files
    except Exception as error:  # the loader checks little, so a malformed file can raise nearly anything
        source = printable(files or "the pod's service account")
        cause = printable(str(error).partition("\n")[0])[:_LONGEST_CAUSE].removesuffix(
            "."
        )  # later lines quote the file
        raise InputError(f"cannot find a cluster in {source}: {cause}. Give --kubeconfig a working file") from error
