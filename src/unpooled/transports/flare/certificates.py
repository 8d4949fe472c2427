"""A certificate authority that lasts for one provisioning. Its private key is never written down."""

from datetime import UTC, datetime, timedelta
from ipaddress import IPv4Address

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

LIFETIME = timedelta(days=730)
# A kit must work at once on a machine whose clock is behind.
_CLOCK_SKEW = timedelta(days=1)


def _new_key() -> rsa.RSAPrivateKey:
    # nvflare signs with RSA-PSS, and verifies a token on every message.
    return rsa.generate_private_key(public_exponent=65537, key_size=2048)


def _address(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(IPv4Address(host))
    except ValueError:
        return x509.DNSName(host)


class Authority:
    def __init__(self, project: str) -> None:
        self._key = _new_key()
        self._now = datetime.now(UTC)
        self._name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"{project} authority")])
        signs_certificates = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
        self.certificate = self._sign(
            self._draft(self._name, self._key)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(signs_certificates, critical=True)
        )

    def issue(self, name: str, org: str, role: str | None, host: str | None) -> tuple[bytes, bytes]:
        """Make a party's certificate and private key, as PEM. Only one with a host can act as the server."""
        key = _new_key()
        fields = {NameOID.COMMON_NAME: name, NameOID.ORGANIZATION_NAME: org, NameOID.UNSTRUCTURED_NAME: role}
        subject = x509.Name([x509.NameAttribute(field, text) for field, text in fields.items() if text])
        use = ExtendedKeyUsageOID.SERVER_AUTH if host else ExtendedKeyUsageOID.CLIENT_AUTH
        certificate = self._sign(
            self._draft(subject, key)
            .add_extension(x509.ExtendedKeyUsage([use]), critical=False)
            .add_extension(x509.SubjectAlternativeName([_address(host or name)]), critical=False)
        )
        return certificate, key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())

    def _draft(self, subject: x509.Name, key: rsa.RSAPrivateKey) -> x509.CertificateBuilder:
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        return (
            x509.CertificateBuilder()
            .subject_name(subject)
            .issuer_name(self._name)
            .public_key(key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(self._now - _CLOCK_SKEW)
            .not_valid_after(self._now + LIFETIME)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
            .add_extension(issuer, critical=False)
        )

    def _sign(self, draft: x509.CertificateBuilder) -> bytes:
        return draft.sign(self._key, hashes.SHA256()).public_bytes(Encoding.PEM)


def fault(certificate: bytes, authority: bytes) -> str | None:
    """Say why the other parties would reject a certificate, which TLS itself tells nobody."""
    try:
        own = x509.load_pem_x509_certificate(certificate)
        own.verify_directly_issued_by(x509.load_pem_x509_certificate(authority))
    except (ValueError, TypeError, InvalidSignature):
        return "is damaged, or from another provisioning"
    if not own.not_valid_before_utc <= datetime.now(UTC) <= own.not_valid_after_utc:
        return f"is valid only from {own.not_valid_before_utc:%Y-%m-%d} to {own.not_valid_after_utc:%Y-%m-%d}"
    return None
