"""Secure aggregation for many units, of which some drop out (Bonawitz et al. 2017; Bell et al. 2020).

Each unit adds two kinds of random mask to its vector: pairwise masks with its neighbours, which cancel in the
total, and a self-mask. Beforehand it gives its neighbours Shamir shares of the keys to both. From those the
server rebuilds each survivor's self-mask and each drop-out's pairwise masks, and removes them from the total.
It never gets both keys of one unit, so it never sees one unit's vector.

This holds against an honest-but-curious server, which follows the protocol and reads all it can. One that
lies can unmask a unit: by swapping keys, or by telling some of its neighbours that it dropped out and others
that it survived.
"""

import math
import os
import secrets
from collections.abc import Collection, Mapping
from typing import TypeAlias, TypeVar

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from msgspec import DecodeError, msgpack

from unpooled.errors import DataError, InputError, TransportError
from unpooled.numerics.linalg import Floats, Mask
from unpooled.privacy import ring
from unpooled.privacy.keys import PrivateKey
from unpooled.privacy.masks import mask

NEIGHBOURS = 40
MAX_UNITS = 1 << 20
LIMIT = ring.LIMIT * ring.MAX_TERMS / MAX_UNITS
_PRIME, _SHARE_BYTES, _SECRET_BYTES = 2**521 - 1, 66, 64
_NONCE = bytes(12)  # Each key seals one message.

_Share: TypeAlias = tuple[int, bytes]
_Keys: TypeAlias = tuple[str, str, str]
"""Public keys for the pairwise masks (which also names the unit), for the self-mask, and for sealing."""
_T = TypeVar("_T")


def threshold(neighbours: int) -> int:
    """How many neighbours' shares rebuild a key.

    At 10 of 40, a round of 1,000 units that each drop out with probability 0.3 fails less than once in 10^6.
    """
    return max(2, math.ceil(neighbours / 4))


class Unit:
    """One unit in one round. It sends `keys`, then answers with `share`, `mask` and `reveal` in turn."""

    def __init__(self) -> None:
        self._secrets = os.urandom(_SECRET_BYTES), os.urandom(_SECRET_BYTES)
        self._pairing, self._own = map(PrivateKey, self._secrets)
        # A drop-out's pairing key is rebuilt, and must not open the shares that were sent to it.
        self._sealing = PrivateKey(os.urandom(_SECRET_BYTES))
        self.keys = msgpack.encode((self._pairing.public, self._own.public, self._sealing.public))
        self._peers: dict[str, str] = {}
        self._held: dict[str, tuple[_Share, _Share]] = {}
        self._survivors: set[str] | None = None

    def share(self, neighbours: bytes) -> bytes:
        """Split both secret keys into a share for each neighbour, encrypted so that only it can read them."""
        if self._peers:
            raise TransportError("A unit shares its secrets only once.")
        self._peers = {name: sealing for name, _, sealing in _read(neighbours, list[_Keys])}
        pairs = zip(*(_split(secret, len(self._peers)) for secret in self._secrets), strict=True)
        sealed = {
            name: self._cipher(name, self._pairing.public).encrypt(_NONCE, msgpack.encode(pair), None)
            for name, pair in zip(self._peers, pairs, strict=True)
        }
        return msgpack.encode(sealed)

    def mask(self, shares: bytes, vector: Floats) -> bytes:
        """Keep the neighbours' shares, and return the vector plus its pairwise masks and its self-mask."""
        if self._held:
            raise TransportError("A unit masks only one vector, since two would show their difference.")
        if not (np.abs(vector) < LIMIT).all():
            raise DataError(f"A masked sum takes only finite numbers below {LIMIT:.1e} in size.")
        try:
            self._held = {
                name: _read(self._cipher(name, name).decrypt(_NONCE, box, None), tuple[_Share, _Share])
                for name, box in _read(shares, dict[str, bytes]).items()
            }
        except (InvalidTag, KeyError):
            raise TransportError("A unit was sent shares that no neighbour sealed for it.") from None
        _require(len(self._held), len(self._peers))
        paired = _masked(vector, self._pairing, self._held)
        return ring.to_bytes(paired + _masked(np.zeros(len(vector)), self._own, [self._own.public]))

    def reveal(self, survivors: bytes) -> bytes:
        """A share of each survivor's self-mask key, and of each other neighbour's pairing key."""
        alive = _read(survivors, set[str]) & self._held.keys()
        if self._survivors not in (None, alive):
            raise TransportError("A unit never gives shares of both of a neighbour's secrets.")
        _require(len(alive), len(self._peers))
        self._survivors = alive
        return msgpack.encode({name: pair[name in alive] for name, pair in self._held.items()})

    def _cipher(self, peer: str, sender: str) -> ChaCha20Poly1305:
        return ChaCha20Poly1305(self._sealing.shared(self._peers[peer], b"shares " + sender.encode()))


class Server:
    """The aggregator in one round. It calls `introduce`, `forward`, `collect` and `unmask` in turn.

    Messages to and from units are keyed by the unit's number. A unit that has dropped out is absent.
    """

    def __init__(self, keys: Mapping[int, bytes], width: int) -> None:
        self._keys = {unit: _read(content, tuple[str, str, str]) for unit, content in keys.items()}
        self._names = {unit: public[0] for unit, public in self._keys.items()}
        # In a secret order, neither colluders nor units that fail together can gather round one unit.
        circle = secrets.SystemRandom().sample(list(keys), len(keys))
        reach = range(-(NEIGHBOURS // 2), NEIGHBOURS // 2 + 1)
        self._graph = {
            unit: {circle[(place + step) % len(circle)] for step in reach} - {unit}
            for place, unit in enumerate(circle)
        }
        self._total = ring.zeros(width)
        self._sharers: set[int] = set()
        self._survivors: set[int] = set()

    def introduce(self) -> dict[int, bytes]:
        """Send each unit its neighbours' public keys."""
        return {unit: msgpack.encode([self._keys[v] for v in near]) for unit, near in self._graph.items()}

    def forward(self, shares: Mapping[int, bytes]) -> dict[int, bytes]:
        """Pass each encrypted share to the neighbour that it is for."""
        self._sharers = set(shares)
        boxes: dict[str, dict[str, bytes]] = {name: {} for name in self._names.values()}
        for unit, content in shares.items():
            for name, box in _read(content, dict[str, bytes]).items():
                boxes.get(name, {})[self._names[unit]] = box
        return {unit: msgpack.encode(boxes[self._names[unit]]) for unit in shares}

    def collect(self, vectors: Mapping[int, bytes]) -> dict[int, bytes]:
        """Add the masked vectors, and tell each unit which of its neighbours survived."""
        if len(vectors) < 3:
            raise TransportError(f"Too many units dropped out: a masked sum needs 3, and has {len(vectors)}.")
        if any(len(content) != ring.BYTES * len(self._total) for content in vectors.values()):
            raise TransportError("A masked vector has the wrong length.")
        self._survivors = set(vectors)
        self._total = np.sum([ring.from_bytes(v) for v in vectors.values()], axis=0, dtype=np.int64)
        return {unit: msgpack.encode(self._alive_near(unit)) for unit in vectors}

    def unmask(self, reveals: Mapping[int, bytes]) -> Floats:
        """Rebuild the keys from their shares, remove the masks that did not cancel, and return the sum."""
        given = {unit: _read(content, dict[str, _Share]) for unit, content in reveals.items()}
        total, zeros = self._total.copy(), np.zeros(len(self._total))
        for unit in self._sharers:
            name, near, alive = self._names[unit], self._graph[unit], unit in self._survivors
            shares = [given[v][name] for v in near if name in given.get(v, ())]
            _require(len(shares), len(near))
            key = PrivateKey(_join(dict(shares[: threshold(len(near))])))
            if key.public != self._keys[unit][alive]:
                raise TransportError("The shares of a unit's secret don't rebuild its key.")
            if alive:
                total -= _masked(zeros, key, [key.public])
            else:
                total += _masked(zeros, key, self._alive_near(unit))
        # Whole numbers round once, where `ring.to_floats` rounds at each digit.
        wholes = (int.from_bytes(ring.to_bytes(row[None]), "little", signed=True) for row in total)
        return np.array([whole / 2 ** (4 * ring.BYTES) for whole in wholes])

    def _alive_near(self, unit: int) -> list[str]:
        return [self._names[v] for v in self._graph[unit] & self._survivors]


def masked_sum(vectors: Floats, survives: Mask) -> Floats:
    """Simulate the whole protocol, and return the survivors' sum. The others drop out after sharing keys."""
    if vectors.ndim != 2 or survives.shape != (len(vectors),) or len(vectors) > MAX_UNITS:
        raise InputError(f"A masked sum takes a row and a flag for each of at most {MAX_UNITS:,} units.")
    units = [Unit() for _ in vectors]
    server = Server({i: unit.keys for i, unit in enumerate(units)}, vectors.shape[1])
    sent = server.forward({i: units[i].share(m) for i, m in server.introduce().items()})
    sent = server.collect({i: units[i].mask(m, vectors[i]) for i, m in sent.items() if survives[i]})
    return server.unmask({i: units[i].reveal(m) for i, m in sent.items()})


def _require(left: int, neighbours: int) -> None:
    if left < threshold(neighbours):
        raise TransportError(
            f"Too many units dropped out: one has {left} of its {neighbours} neighbours left, and a masked "
            f"sum needs {threshold(neighbours)}."
        )


def _masked(vector: Floats, key: PrivateKey, peers: Collection[str]) -> ring.Limbs:
    content = mask(vector, key, dict.fromkeys(peers, np.ones(len(vector), bool)), b"many units")
    return ring.from_bytes(content).astype(np.int64)


def _split(secret: bytes, holders: int) -> list[_Share]:
    """Shamir's secret sharing: points on a random polynomial modulo a prime, which is the secret at 0."""
    terms = [secrets.randbelow(_PRIME) for _ in range(threshold(holders) - 1)] + [int.from_bytes(secret)]
    values = [0] * holders
    for term in terms:
        values = [value * x + term for x, value in enumerate(values, 1)]
    return [(x, (value % _PRIME).to_bytes(_SHARE_BYTES)) for x, value in enumerate(values, 1)]


def _join(shares: Mapping[int, bytes]) -> bytes:
    """The secret behind enough shares, by Lagrange interpolation at 0."""
    secret = 0
    for x, value in shares.items():
        others = shares.keys() - {x}
        weight = math.prod(others) * pow(math.prod(z - x for z in others), -1, _PRIME)
        secret += weight * int.from_bytes(value)
    return (secret % _PRIME).to_bytes(_SHARE_BYTES)[-_SECRET_BYTES:]


def _read(content: bytes, kind: type[_T]) -> _T:
    try:
        return msgpack.decode(content, type=kind)
    except (DecodeError, UnicodeDecodeError) as error:
        raise TransportError(f"A message in a masked sum can't be read: {error}.") from None
