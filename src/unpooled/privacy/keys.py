"""A party's keys: Ed25519 for signatures, and X25519 (Diffie-Hellman) for a secret shared with each peer."""

import base64
import os
from pathlib import Path

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from unpooled.errors import InputError

PUBLIC_KEY = r"^[A-Za-z0-9_-]{86}$"
_HEADER = b"unpooled private key 1\n"


class PrivateKey:
    """A party's secret key, which stays on the machine that made it. `public` is the key for the roster."""

    def __init__(self, secret: bytes) -> None:
        self._signing = Ed25519PrivateKey.from_private_bytes(secret[:32])
        self._agreeing = X25519PrivateKey.from_private_bytes(secret[32:])
        halves = (key.public_key().public_bytes_raw() for key in (self._signing, self._agreeing))
        self.public = base64.urlsafe_b64encode(b"".join(halves)).decode().rstrip("=")
        self._secrets: dict[str, bytes] = {}

    @classmethod
    def create(cls, path: Path) -> "PrivateKey":
        """Make a key, and save it in a new file that only its owner can read."""
        secret = os.urandom(64)
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(_HEADER + secret.hex().encode() + b"\n")
        return cls(secret)

    @classmethod
    def load(cls, path: Path) -> "PrivateKey":
        try:
            return cls(bytes.fromhex(path.read_bytes().removeprefix(_HEADER).decode()))
        except OSError as error:
            raise InputError(f"Can't read the key {str(path)!r}: {error.strerror}.") from None
        except ValueError:
            raise InputError(f"{str(path)!r} is not a private key that this version can read.") from None

    def sign(self, content: bytes) -> bytes:
        return self._signing.sign(content)

    def shared(self, peer: str, purpose: bytes) -> bytes:
        """A key for one purpose, which only this party and the holder of the public key `peer` can derive."""
        if peer not in self._secrets:
            self._secrets[peer] = self._agreeing.exchange(X25519PublicKey.from_public_bytes(_raw(peer)[32:]))
        pair = "".join(sorted([self.public, peer])).encode()
        return HKDF(SHA256(), 32, salt=pair, info=purpose).derive(self._secrets[peer])


def is_signed(public: str, content: bytes, signature: bytes) -> bool:
    """Whether the holder of this public key signed exactly this content."""
    try:
        Ed25519PublicKey.from_public_bytes(_raw(public)[:32]).verify(signature, content)
    except InvalidSignature:
        return False
    return True


def _raw(public: str) -> bytes:
    return base64.urlsafe_b64decode(public + "==")
