"""The ring, the masks and the wire's encoding."""

import math
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from unpooled.engine.encoding import alike, decode, encode, tag_of
from unpooled.engine.rounds import RowFilter
from unpooled.formula.expressions import Column
from unpooled.privacy import ring
from unpooled.privacy.keys import PrivateKey
from unpooled.privacy.masks import mask
from unpooled.queries.closed_list import QUERIES
from unpooled.queries.setup import Histogram
from unpooled.report.disclosure import KINDS

KEYS = [PrivateKey(os.urandom(64)) for _ in range(5)]


def masked(numbers, key, keys, request=b"request"):
    peers = {peer.public: np.ones(len(numbers), bool) for peer in keys if peer is not key}
    return ring.from_bytes(mask(np.array(numbers, float), key, peers, request))


@given(st.lists(st.floats(-ring.LIMIT, ring.LIMIT), min_size=1, max_size=len(KEYS)))
def test_masks_cancel_to_the_exact_sum(numbers):
    keys = KEYS[: len(numbers)]
    total = sum((masked([x], key, keys) for x, key in zip(numbers, keys, strict=True)), ring.zeros(1))
    assert ring.to_floats(total)[0] == pytest.approx(math.fsum(numbers), rel=1e-15, abs=1e-37)


def test_the_most_sites_at_the_limit_do_not_wrap_round():
    edge = np.nextafter(ring.LIMIT, 0) * np.array([1, -1])
    assert ring.to_floats(ring.from_floats(edge) * ring.MAX_TERMS) == pytest.approx(edge * ring.MAX_TERMS)


def test_masks_cancel_across_blocks_when_a_site_adds_to_only_some_numbers():
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=(3, 2 * ring.BLOCK + 7))
    adds = np.ones(numbers.shape, bool)
    adds[2, : ring.BLOCK + 100] = False
    total = ring.zeros(numbers.shape[1])
    for site, own in enumerate(adds):
        peers = {KEYS[peer].public: adds[peer, own] for peer in range(3) if peer != site}
        digits = ring.from_bytes(mask(numbers[site, own], KEYS[site], peers, b"request"))
        assert len(np.unique(digits[:, 3:], axis=0)) == own.sum()
        total[own] += digits
    np.testing.assert_allclose(ring.to_floats(total), (numbers * adds).sum(axis=0), rtol=0, atol=2e-15)


def test_anything_short_of_all_sites_looks_like_noise():
    zeros = np.zeros(4000)
    replies = [masked(zeros, key, KEYS[:3]).astype(np.int64) for key in KEYS[:3]]
    again = masked(zeros, KEYS[0], KEYS[:3], b"another request")
    for seen in (replies[0], replies[0] + replies[1], replies[0] - again):
        assert chisquare(np.bincount(np.frombuffer(ring.to_bytes(seen), np.uint8))).pvalue > 1e-9


def test_a_record_survives_the_wire_and_junk_does_not():
    query = Histogram(RowFilter(("age",)), Column("age"), 0.1, np.float64(2), 10)
    assert alike(decode(encode(query), Histogram), query)
    huge = Histogram(query.row_filter, query.expression, 0.1, 2.0, 10**9)
    for junk in (b"", encode(query)[:-1], encode(huge), b"\x91" * 100_000, b"\x80\x04cos\nsystem\n."):
        with pytest.raises(ValueError):
            decode(junk, Histogram)


def test_each_query_has_plain_words():
    assert set(KINDS) == {tag_of(query) for query in QUERIES}
