"""The runner's gRPC service: JSON bodies, and the run's token on every call."""

import grpc

from ftjobs import PROTOCOL
from ftjobs.model.client_messages import Reply, Request
from ftjobs.model.errors import UnreachableError, UsageError

SERVICE = "ftjobs.Runner"
ATTACH = f"/{SERVICE}/Attach"
CALL = f"/{SERVICE}/Call"
TOKEN_KEY = "ftjobs-token"
PROTOCOL_KEY = "ftjobs-protocol"
MAX_MESSAGE_BYTES = 16 << 20

CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),  # clusters often set http_proxy for downloads
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.dns_enable_srv_queries", 0),
    ("grpc.service_config_disable_resolution", 1),
]
# A node that loses power sends no RST, so only pings end a stream to it.
KEEPALIVE_OPTIONS = [
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.http2.ping_timeout_ms", 5000),
    ("grpc.http2.max_pings_without_data", 0),
]
SERVER_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or two runs could share one port
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
]


def call_runner(address: str, token: str, request: Request, timeout_secs: float = 10) -> Reply:
    with grpc.insecure_channel(address, options=CHANNEL_OPTIONS) as channel:
        try:
            body = channel.unary_unary(CALL)(
                request.model_dump_json().encode(),
                timeout=timeout_secs,
                metadata=[(TOKEN_KEY, token), (PROTOCOL_KEY, str(PROTOCOL))],
            )
        except grpc.RpcError as error:
            raise UnreachableError(
                f"the runner at {address} does not answer ({error.code().name})"
            ) from None
    reply = Reply.model_validate_json(body)
    if reply.error:
        raise UsageError(reply.error)
    return reply
