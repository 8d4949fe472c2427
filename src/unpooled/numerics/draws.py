"""Pseudo-random numbers computed by hashing a key and a seed, with no generator state.

A draw depends only on its own key, so every party and every rerun gets the same one, in any order of rows.
They serve folds, sampling and imputation. They are not secret, so privacy noise never uses them.
"""

import zlib
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from unpooled.numerics.linalg import Floats

Keys: TypeAlias = NDArray[np.uint64]


def keys_of(names: Sequence[str]) -> Keys:
    """A key for each name: its CRC-32."""
    return np.array([zlib.crc32(name.encode()) for name in names], np.uint64)


def mixed(keys: Keys, salt: int | Keys) -> Keys:
    """New keys, hashed from these and a salt by the output function of the SplitMix64 generator."""
    z = keys * np.uint64(0x9E3779B97F4A7C15) + np.asarray(salt, np.uint64)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(z ^ (z >> np.uint64(31)))


def uniform(keys: Keys, *salts: int) -> Floats:
    """A Uniform[0, 1) draw for each key. Other salts, such as a seed and a round, give other draws."""
    for salt in salts:
        keys = mixed(keys, salt)
    return np.asarray((keys >> np.uint64(11)) / 2.0**53)
