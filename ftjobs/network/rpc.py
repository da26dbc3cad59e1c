"""gRPC between a run's processes: JSON bodies, over TLS with the run's identity at both ends."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import grpc

from ftjobs import PROTOCOL
from ftjobs.model import urls
from ftjobs.model.client_messages import Reply, Request
from ftjobs.model.config import RunConfig
from ftjobs.model.errors import UnreachableError, UsageError
from ftjobs.network import addresses, identity

# Or gRPC would log a line for every piece of junk that reaches a port.
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

SERVICE = "ftjobs.Runner"
ATTACH = f"/{SERVICE}/Attach"
CALL = f"/{SERVICE}/Call"
PROTOCOL_KEY = "ftjobs-protocol"
MAX_MESSAGE_BYTES = 16 << 20
_FIRST_WITH_TLS = 4

CHANNEL_OPTIONS = [
    ("grpc.enable_http_proxy", 0),  # clusters often set http_proxy for downloads
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.dns_enable_srv_queries", 0),
    ("grpc.service_config_disable_resolution", 1),
    ("grpc.ssl_target_name_override", identity.NAME),
]
# A node that loses power sends no RST, so only pings end a stream to it.
KEEPALIVE_OPTIONS = [
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.http2.ping_timeout_ms", 5000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.min_reconnect_backoff_ms", 3000),  # in effect, the connect timeout
]
_SERVER_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or two runs could share one port
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.server_handshake_timeout_ms", 10_000),
]


def make_server(service: str, **methods: Callable[..., Any]) -> Any:
    """Each method takes one message and returns one, but for `Attach`, which is a stream."""
    stream, unary = grpc.stream_stream_rpc_method_handler, grpc.unary_unary_rpc_method_handler
    handlers = {name: (stream if name == "Attach" else unary)(m) for name, m in methods.items()}
    generic = grpc.method_handlers_generic_handler(service, handlers)
    return grpc.aio.server(handlers=[generic], options=_SERVER_OPTIONS)


def listen(server: Any, config: RunConfig, token: str) -> str:
    """Returns its address."""
    pem, host = identity.derive(token).encode(), addresses.advertised_host(config)
    credentials = grpc.ssl_server_credentials([(pem, pem)], pem, require_client_auth=True)

    def bind(port: int) -> int:
        return int(server.add_secure_port(urls.join_host_port(host, port), credentials))

    return urls.join_host_port(host, addresses.on_a_free_port(config.network.ports, bind))


def credentials(token: str) -> Any:
    pem = identity.derive(token).encode()
    return grpc.ssl_channel_credentials(pem, pem, pem)


def dial(address: str, token: str, options: Sequence[tuple[str, int]] = ()) -> Any:
    return grpc.aio.secure_channel(address, credentials(token), [*CHANNEL_OPTIONS, *options])


def call_runner(
    address: str, token: str, request: Request, timeout_secs: float = 10, protocol: int = PROTOCOL
) -> Reply:
    """`protocol` is the run's. A stop must reach the runner of any."""
    metadata = [(PROTOCOL_KEY, str(PROTOCOL))]
    if protocol < _FIRST_WITH_TLS:
        channel = grpc.insecure_channel(address, CHANNEL_OPTIONS)
        metadata.append(("ftjobs-token", token))
    else:
        channel = grpc.secure_channel(address, credentials(token), CHANNEL_OPTIONS)
    with channel:
        try:
            call, body = channel.unary_unary(CALL), request.model_dump_json().encode()
            body = call(body, timeout_secs, metadata)
        except grpc.RpcError as error:
            message = f"the runner at {address} does not answer ({error.code().name})"
            raise UnreachableError(message) from None
    reply = Reply.model_validate_json(body)
    if reply.error:
        raise UsageError(reply.error)
    return reply
