"""How addresses are written."""

LOOPBACK = "127.0.0.1"


def in_url(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def join_host_port(host: str, port: int) -> str:
    return f"{in_url(host)}:{port}"


def split_host_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def lighthouse_url(address: str) -> str:
    """A run's own lighthouse is behind TLS, unless the run keeps to one machine."""
    return f"{'http' if split_host_port(address)[0] == LOOPBACK else 'https'}://{address}"
