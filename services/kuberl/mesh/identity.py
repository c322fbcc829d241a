"""A job's certificate authority, and the certificate that proves each role."""

import datetime
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

# The role of whoever watches a job from outside: the launcher or the operator.
OBSERVER = "observer"


@dataclass(frozen=True)
class Identity:
    """PEM text, named as in a Kubernetes TLS Secret."""

    authority: bytes
    certificate: bytes
    key: bytes

    @classmethod
    def read(cls, folder: Path) -> "Identity":
        # The kubelet renews all three by swapping one link, so that link is followed once.
        folder = (folder / "tls.crt").resolve().parent
        return cls(*((folder / name).read_bytes() for name in ("ca.crt", "tls.crt", "tls.key")))

    def files(self) -> dict[str, bytes]:
        return {"ca.crt": self.authority, "tls.crt": self.certificate, "tls.key": self.key}

    def expiry(self) -> datetime.datetime:
        return x509.load_pem_x509_certificate(self.certificate).not_valid_after_utc

    def write(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True)
        for name, content in self.files().items():
            (folder / name).write_bytes(content)


def server_name(role: str) -> str:
    """Clients check this name instead of a host's, so a server must prove its role wherever it runs."""
    return f"{role}.kuberl.internal"


def new_authority(now: datetime.datetime) -> Identity:
    key = ec.generate_private_key(ec.SECP256R1())
    name = _name("KubeRL job")
    certificate = (
        _builder(name, name, key.public_key(), now, datetime.timedelta(days=3650))
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .sign(key, hashes.SHA256())
        .public_bytes(serialization.Encoding.PEM)
    )
    return Identity(certificate, certificate, _pem(key))


def issue(authority: Identity, role: str, now: datetime.datetime, lifetime: datetime.timedelta) -> Identity:
    key = new_key()
    return Identity(authority.certificate, certify(authority, role, public_half(key), now, lifetime), key)


def new_key() -> bytes:
    return _pem(ec.generate_private_key(ec.SECP256R1()))


def public_half(key: bytes) -> bytes:
    public = serialization.load_pem_private_key(key, None).public_key()
    return public.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)


def certify(
    authority: Identity, role: str, public_key: bytes, now: datetime.datetime, lifetime: datetime.timedelta
) -> bytes:
    """A certificate for a key that may be kept elsewhere."""
    signer = serialization.load_pem_private_key(authority.key, None)
    key = serialization.load_pem_public_key(public_key)
    assert isinstance(signer, ec.EllipticCurvePrivateKey) and isinstance(key, ec.EllipticCurvePublicKey)
    # The model's code runs next to the sandbox's key, so that key cannot authenticate a client.
    usages = [ExtendedKeyUsageOID.SERVER_AUTH, *([ExtendedKeyUsageOID.CLIENT_AUTH] if role != "sandbox" else [])]
    certificate = (
        _builder(_name(role), x509.load_pem_x509_certificate(authority.certificate).subject, key, now, lifetime)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(server_name(role))]), critical=False)
        .add_extension(x509.ExtendedKeyUsage(usages), critical=False)
        .sign(signer, hashes.SHA256())
    )
    return certificate.public_bytes(serialization.Encoding.PEM)


def _builder(
    subject: x509.Name,
    issuer: x509.Name,
    key: ec.EllipticCurvePublicKey,
    now: datetime.datetime,
    lifetime: datetime.timedelta,
) -> x509.CertificateBuilder:
    return x509.CertificateBuilder(
        subject_name=subject,
        issuer_name=issuer,
        public_key=key,
        serial_number=x509.random_serial_number(),
        not_valid_before=now - datetime.timedelta(hours=1),  # nodes' clocks differ
        not_valid_after=now + lifetime,
    )


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
