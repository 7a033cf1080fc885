"""gRPC to the kubelet's and the runtime's sockets."""

from pathlib import Path

import grpc

_OPTIONS = (
    ("grpc.default_authority", "localhost"),  # the default is the socket's path, which Go's server can refuse
    ("grpc.max_receive_message_length", 16 << 20),
    ("grpc.use_local_subchannel_pool", 1),  # or a new channel would inherit the last one's back-off
)


def unix_channel(socket: Path) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(f"unix:{socket}", _OPTIONS)
