"""Fingerprints travel as compressed text, so that the runner need not open those that are equal."""

import base64
import json
import zlib
from typing import Any


def pack(value: Any) -> str:
    text = json.dumps(value, separators=(",", ":"))
    return base64.b64encode(zlib.compress(text.encode(), level=1)).decode()


def unpack(packed: str) -> Any:
    return json.loads(zlib.decompress(base64.b64decode(packed)))
