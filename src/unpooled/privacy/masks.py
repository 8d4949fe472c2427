"""Secure aggregation by pairwise masks: the analyst learns the sites' total, and no one site's sum.

Each pair of sites derives the same pseudo-random numbers from a secret that only they share. One adds them to
its answer and the other subtracts them, modulo 2^256. So each answer alone looks uniformly random, and the
masks cancel exactly in the total. Every site must answer. `dropouts` has a protocol that allows drop-outs.
"""

from collections.abc import Mapping

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from numpy.typing import NDArray

from unpooled.privacy import ring
from unpooled.privacy.keys import PrivateKey

_ZEROS = memoryview(bytes(ring.BYTES * ring.BLOCK))


def mask(
    numbers: NDArray[np.float64], key: PrivateKey, peers: Mapping[str, NDArray[np.bool_]], request: bytes
) -> bytes:
    """A site's numbers plus its pairwise masks, as bytes.

    `peers` maps each other site's public key to the positions in `numbers` that it also contributes to.
    `request` is the request's digest. The same digest gives the same masks, so a site must never mask two
    different answers to one request: subtracting them would reveal their difference.
    """
    streams = {
        peer: Cipher(algorithms.ChaCha20(key.shared(peer, b"mask " + request), bytes(16)), None).encryptor()
        for peer in peers
    }
    parts = []
    for block in ring.blocks(len(numbers)):
        limbs = ring.from_floats(numbers[block])
        for peer, stream in streams.items():
            count = np.count_nonzero(shared := peers[peer][block])
            digits = ring.from_bytes(stream.update(_ZEROS[: ring.BYTES * count]))
            places = slice(None) if count == len(limbs) else shared
            if key.public < peer:
                limbs[places] += digits
            else:
                limbs[places] -= digits
        parts.append(ring.to_bytes(limbs))
    return b"".join(parts)


def few_sites_note(sites: int) -> str:
    """The warning for a masked sum of fewer than three sites."""
    if sites <= 1:
        return "With one site, masks hide nothing: each total is that site's own sum."
    return "With two sites, masks can't hide one from the other: a total, less one's own sum, is the other's."
