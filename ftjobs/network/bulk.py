"""Sends gigabytes over a TLS connection, at the speed of the cipher.

Python's TLS makes a call for every 16 kB, which about halves that speed. So the sender gives
the receiver a new random key inside TLS, and both leave TLS. The rest is AES-GCM in large records
whose nonce is their number, as in RFC 5116. A record that was changed, dropped or moved fails.
"""

import os
import socket
import ssl
from collections.abc import Callable, Iterable, Iterator

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

# It stays in a core's cache between the cipher and the socket.
_RECORD_BYTES = 512 << 10
_KEY_BYTES, _NONCE_BYTES, _TAG_BYTES = 16, 12, 16


def send(connection: ssl.SSLSocket, pieces: Iterable[memoryview]) -> None:
    connection.sendall(key := os.urandom(_KEY_BYTES))
    plain, buffer = connection.unwrap(), memoryview(bytearray(_RECORD_BYTES + _TAG_BYTES))
    for number, record in enumerate(_records(pieces)):
        encryptor, size = _cipher(key, number).encryptor(), 0
        for part in record:
            size += encryptor.update_into(part, buffer[size:])
        encryptor.finalize()
        buffer[size : size + _TAG_BYTES] = encryptor.tag
        unsent = buffer[: size + _TAG_BYTES]
        while unsent:  # with sendall, the timeout would cover more than a stall
            unsent = unsent[plain.send(unsent) :]


def receive(
    connection: ssl.SSLSocket, rooms: Iterable[memoryview], count: Callable[[int], None]
) -> None:
    """Fills the rooms. If it raises, what they hold must not be used."""
    key = read(connection, _KEY_BYTES)
    plain, buffer = connection.unwrap(), memoryview(bytearray(_RECORD_BYTES + _TAG_BYTES))
    for number, record in enumerate(_records(rooms)):
        _fill(rest := buffer[: sum(map(len, record)) + _TAG_BYTES], plain)
        count(len(rest) - _TAG_BYTES)
        decryptor = _cipher(key, number).decryptor()
        for part in record:
            rest = rest[decryptor.update_into(rest[: len(part)], part) :]
        try:
            decryptor.finalize_with_tag(bytes(rest))
        except InvalidTag:
            raise ConnectionError("the state was changed on its way") from None


def read(connection: socket.socket, size_bytes: int) -> bytes:
    _fill(memoryview(content := bytearray(size_bytes)), connection)
    return bytes(content)


def _fill(room: memoryview, connection: socket.socket) -> None:
    while room:
        if not (size := connection.recv_into(room)):
            raise ConnectionError("the source closed the connection in the middle of the state")
        room = room[size:]


def _cipher(key: bytes, number: int) -> Cipher[modes.GCM]:
    return Cipher(algorithms.AES(key), modes.GCM(number.to_bytes(_NONCE_BYTES, "big")))


def _records(pieces: Iterable[memoryview]) -> Iterator[list[memoryview]]:
    """All but the last are full, so the two ends need not have cut their pieces alike."""
    record, free = list[memoryview](), _RECORD_BYTES
    for piece in pieces:
        while piece:
            record.append(part := piece[:free])
            piece, free = piece[free:], free - len(part)
            if not free:
                yield record
                record, free = [], _RECORD_BYTES
    if record:
        yield record
