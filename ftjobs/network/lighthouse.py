"""The fields of torchft's lighthouse protocol that the relay reads.

Protobuf keeps fields that a message does not declare, so all others pass through untouched.
"""

from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from ftjobs.network.rpc import CHANNEL_OPTIONS

SERVICE = "torchft.LighthouseService"
QUORUM = f"/{SERVICE}/Quorum"
HEARTBEAT = f"/{SERVICE}/Heartbeat"

_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {"string": _Field.TYPE_STRING, "int64": _Field.TYPE_INT64}
_MESSAGES = {
    "Member": [
        (1, "string", "replica_id"),
        (3, "string", "store_address"),
        (4, "int64", "step"),
        (7, "string", "data"),
        (8, "int64", "commit_failures"),
    ],
    "Quorum": [(1, "int64", "quorum_id"), (2, "Member[]", "participants")],
    "QuorumRequest": [(1, "Member", "requester")],
    "QuorumResponse": [(1, "Quorum", "quorum")],
    "HeartbeatRequest": [(1, "string", "replica_id")],
}


def _build_messages() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="lighthouse.proto", syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, kind, name in fields:
            label = _Field.LABEL_REPEATED if kind.endswith("[]") else _Field.LABEL_OPTIONAL
            field = message.field.add(name=name, number=number, label=label)
            field.type = _SCALARS.get(kind, _Field.TYPE_MESSAGE)
            if kind not in _SCALARS:
                field.type_name = f".{kind.removesuffix('[]')}"
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


_CLASSES = _build_messages()
QuorumRequest = _CLASSES["QuorumRequest"]
QuorumResponse = _CLASSES["QuorumResponse"]
HeartbeatRequest = _CLASSES["HeartbeatRequest"]


def grpc_target(url: str) -> str:
    return url.rpartition("://")[2]


def lighthouse_answers(url: str, timeout_secs: float = 5) -> bool:
    """Sends an empty request. A lighthouse refuses it, and does not count us as a member."""
    with grpc.insecure_channel(grpc_target(url), options=CHANNEL_OPTIONS) as channel:
        try:
            channel.unary_unary(QUORUM)(b"", timeout=timeout_secs)
        except grpc.RpcError as error:
            return bool(error.code() == grpc.StatusCode.INVALID_ARGUMENT)
    return False
