"""Pairwise masks. Of each two sites one adds a stream and the other subtracts it, so only the total shows."""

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
    """`peers` maps each other site's public key to the numbers that it also adds to.

    The streams depend on the request's digest alone, so a site must never mask two answers to one request.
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
    if sites <= 1:
        return "With one site, masks hide nothing: each total is that site's own sum."
    return "With two sites, masks can't hide one from the other: a total, less one's own sum, is the other's."
