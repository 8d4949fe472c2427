"""Requests and replies, and the envelope that signs and encrypts them."""

import hashlib
import os
import re
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal, Union

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from unpooled.engine.encoding import decode, encode
from unpooled.engine.rounds import Query
from unpooled.engine.shapes import Shape
from unpooled.errors import TransportError
from unpooled.privacy.keys import PrivateKey, is_signed
from unpooled.queries.closed_list import QUERIES
from unpooled.queries.scope import Scope
from unpooled.transports.carrier import MAX_MESSAGE

# A site of format 1 would ignore a field that it does not know. Its messages still read.
VERSION = 2
MAX_QUERIES = 10_000
MAX_TITLE = 300
_READABLE = [b"unpooled message %d\n" % version for version in range(1, VERSION + 1)]
_HEADER = _READABLE[-1]

if TYPE_CHECKING:
    AnyQuery = Query[Any]
else:
    AnyQuery = Union[QUERIES]  # noqa: UP007


class PlanLabel(msgspec.Struct, frozen=True):
    """The plan that a run is part of, as its analyst states it. It only groups scopes for an operator."""

    title: Annotated[str, msgspec.Meta(max_length=MAX_TITLE)]
    digest: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
    scopes: int


class Request(msgspec.Struct, frozen=True):
    """One round of one run of an analysis."""

    run: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]
    number: Annotated[int, msgspec.Meta(ge=1, le=1_000_000)]
    scope: Scope
    queries: Annotated[tuple[AnyQuery, ...], msgspec.Meta(max_length=MAX_QUERIES)]
    plan: PlanLabel | None = None


class Heading(msgspec.Struct, frozen=True):
    """A stored request without its queries, which may be of kinds that have since been retired."""

    scope: Scope
    plan: PlanLabel | None = None


class Refusal(msgspec.Struct, frozen=True):
    """Why a site gives no answer. After "changed" the run can never go on."""

    cause: Literal["policy", "approval", "data", "changed", "message", "fault"]
    text: str


class Reply(msgspec.Struct, frozen=True):
    """`request` is the digest of the message answered. Each query that covers the site has a shape."""

    request: bytes
    shapes: tuple[Shape, ...] = ()
    masked: bytes = b""
    refusal: Refusal | None = None


class Envelope(msgspec.Struct, frozen=True):
    """`keys` holds the content's key, encrypted for each recipient. Without any, the content is plain."""

    sender: str
    roster: str
    keys: dict[str, bytes]
    content: bytes


class Message:
    """Bytes in transit: a line with the version, a signature, and an envelope."""

    def __init__(self, raw: bytes) -> None:
        self.raw = raw

    @classmethod
    def seal(cls, body: bytes, sender: str, key: PrivateKey, roster: str, to: Mapping[str, str]) -> "Message":
        secret = os.urandom(32)
        keys = {name: _encrypt(key.shared(public, b"envelope"), secret) for name, public in to.items()}
        envelope = encode(Envelope(sender, roster, keys, _encrypt(secret, body) if keys else body))
        return cls(_HEADER + key.sign(_HEADER + envelope) + envelope).checked()

    def checked(self) -> "Message":
        if len(self.raw) > MAX_MESSAGE:
            raise TransportError(
                f"The message is over the limit of {MAX_MESSAGE >> 20} MiB. Use fewer terms."
            )
        return self

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.raw).digest()

    @cached_property
    def envelope(self) -> Envelope:
        """What the message claims, before its signature is checked."""
        header = re.match(rb"unpooled message (\d{1,6})\n", self.checked().raw)
        if header and header[0] not in _READABLE:
            raise TransportError(
                f"The message has format {int(header[1])}, and this unpooled reads format {VERSION}. "
                "Every party needs a version with the same format."
            )
        try:
            return decode(self.raw[len(_HEADER) + 64 :] if header else b"", Envelope)
        except ValueError:
            raise TransportError("The message is cut short or damaged, or is not from unpooled.") from None

    def open(self, senders: Mapping[str, str], roster: str, name: str, key: PrivateKey) -> bytes:
        """The body, if one of the `senders` signed it under this roster."""
        envelope, start = self.envelope, len(_HEADER)
        public = senders.get(envelope.sender)
        if not public or not is_signed(
            public, self.raw[:start] + self.raw[start + 64 :], self.raw[start : start + 64]
        ):
            raise TransportError("The message was altered, or signed with a key that the roster lacks.")
        if envelope.roster != roster:
            raise TransportError("The two parties hold different rosters. Compare their fingerprints.")
        if not envelope.keys:
            return envelope.content
        try:
            return _decrypt(_decrypt(key.shared(public, b"envelope"), envelope.keys[name]), envelope.content)
        except (KeyError, InvalidTag, ValueError):
            raise TransportError(f"The message is not addressed to {name!r}.") from None


def _encrypt(key: bytes, content: bytes) -> bytes:
    nonce = os.urandom(12)
    return nonce + ChaCha20Poly1305(key).encrypt(nonce, content, None)


def _decrypt(key: bytes, content: bytes) -> bytes:
    return ChaCha20Poly1305(key).decrypt(content[:12], content[12:], None)
