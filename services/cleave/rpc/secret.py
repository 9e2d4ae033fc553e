"""Keys for mutual TLS, derived from the cluster's one secret."""

import datetime
import functools
import hashlib
import hmac
from dataclasses import dataclass

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

# Every member's certificate bears this name: a peer is trusted for knowing the secret, wherever it runs.
MEMBER_NAME = "member.cleave.internal"


@dataclass(frozen=True)
class Identity:
    """PEM."""

    authority: bytes
    certificate: bytes
    key: bytes


@functools.cache
def _root(secret: str) -> bytes:
    # Anyone who reaches a port sees a certificate and can test guesses against it, so each guess is made costly.
    return hashlib.scrypt(secret.strip().encode(), salt=b"cleave cluster", n=1 << 14, r=8, p=1, dklen=32)


def _derive(secret: str, purpose: bytes) -> bytes:
    return hmac.digest(_root(secret), purpose, "sha256")


def secret_tag(secret: str | None) -> str:
    """Shows whether two members have one secret. It helps a guesser no more than their certificates do."""
    return "" if secret is None else _derive(secret, b"tag")[:8].hex()


@functools.cache
def tls_identity(secret: str) -> Identity:
    """A fresh key for this process, signed by the authority that every member derives alike."""
    authority_key = ec.derive_private_key(int.from_bytes(_derive(secret, b"authority")[:31]) + 1, ec.SECP256R1())
    key = ec.generate_private_key(ec.SECP256R1())

    def sign(name: str, subject: ec.EllipticCurvePrivateKey, extension: x509.ExtensionType) -> bytes:
        certificate = (
            x509.CertificateBuilder()
            .issuer_name(x509.Name.from_rfc4514_string("CN=Cleave cluster"))
            .subject_name(x509.Name.from_rfc4514_string(f"CN={name}"))
            .public_key(subject.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(datetime.datetime(2020, 1, 1))
            .not_valid_after(datetime.datetime(9999, 12, 31))
            .add_extension(extension, critical=True)
            .sign(authority_key, hashes.SHA256())
        )
        return certificate.public_bytes(serialization.Encoding.PEM)

    return Identity(
        authority=sign("Cleave cluster", authority_key, x509.BasicConstraints(ca=True, path_length=0)),
        certificate=sign(MEMBER_NAME, key, x509.SubjectAlternativeName([x509.DNSName(MEMBER_NAME)])),
        key=key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        ),
    )
