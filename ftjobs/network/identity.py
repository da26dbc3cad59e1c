"""The key and certificate by which a run's processes know each other, for mutual TLS.

Each of them derives the same pair from the run's token, so neither is stored or sent. The
certificate is the only one that they trust.
"""

import datetime
import functools

NAME = "ftjobs"


@functools.lru_cache(maxsize=16)
def derive(token: str) -> str:
    """Both, as PEM."""
    # Here, because workers need only the name, and most commands nothing.
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives import serialization as pem
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.kdf.hkdf import HKDF

    # FIPS 186-5, A.2.1: 64 more bits than the curve has, reduced to a private key.
    bits = HKDF(hashes.SHA256(), 40, salt=None, info=b"ftjobs tls").derive(token.strip().encode())
    curve = ec.SECP256R1()
    key = ec.derive_private_key(int.from_bytes(bits, "big") % (curve.group_order - 1) + 1, curve)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, NAME)])
    # Always valid, so that no node's clock matters.
    since, until = datetime.datetime(1970, 1, 1), datetime.datetime(9999, 12, 31)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, since, until)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName(NAME)]), False)
    certificate = builder.sign(key, hashes.SHA256(), ecdsa_deterministic=True)
    private = key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())
    return (certificate.public_bytes(pem.Encoding.PEM) + private).decode()
