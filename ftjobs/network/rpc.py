"""The runner's gRPC service: JSON bodies, and the run's token on every call."""

from collections.abc import Callable
from typing import Any

import grpc

from ftjobs import PROTOCOL
from ftjobs.model.client_messages import Reply, Request
from ftjobs.model.config import RunConfig
from ftjobs.model.errors import UnreachableError, UsageError
from ftjobs.network import addresses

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
    ("grpc.min_reconnect_backoff_ms", 3000),  # in effect, the connect timeout
]
_SERVER_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or two runs could share one port
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
]


def make_server(service: str, **methods: Callable[..., Any]) -> Any:
    """Each method takes one message and returns one, but for `Attach`, which is a stream."""
    stream, unary = grpc.stream_stream_rpc_method_handler, grpc.unary_unary_rpc_method_handler
    handlers = {name: (stream if name == "Attach" else unary)(m) for name, m in methods.items()}
    generic = grpc.method_handlers_generic_handler(service, handlers)
    return grpc.aio.server(handlers=[generic], options=_SERVER_OPTIONS)


def listen(server: Any, config: RunConfig) -> str:
    """Returns the address at which others reach it."""
    host, bind = addresses.in_url(addresses.bind_host(config)), server.add_insecure_port
    port = addresses.on_a_free_port(config.network.ports, lambda port: bind(f"{host}:{port}"))
    return addresses.join_host_port(addresses.advertised_host(config), port)


def call_runner(address: str, token: str, request: Request, timeout_secs: float = 10) -> Reply:
    with grpc.insecure_channel(address, options=CHANNEL_OPTIONS) as channel:
        try:
            call, body = channel.unary_unary(CALL), request.model_dump_json().encode()
            body = call(body, timeout_secs, [(TOKEN_KEY, token), (PROTOCOL_KEY, str(PROTOCOL))])
        except grpc.RpcError as error:
            message = f"the runner at {address} does not answer ({error.code().name})"
            raise UnreachableError(message) from None
    reply = Reply.model_validate_json(body)
    if reply.error:
        raise UsageError(reply.error)
    return reply
