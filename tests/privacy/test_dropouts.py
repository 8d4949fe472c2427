"""The secure sum for many units."""

import math

import numpy as np
import pytest
from msgspec import msgpack
from scipy.stats import binom, chisquare

from unpooled.errors import DataError, InputError, TransportError
from unpooled.privacy import dropouts, ring
from unpooled.privacy.dropouts import NEIGHBOURS, Server, Unit, masked_sum, threshold


def exact(vectors):
    return [math.fsum(column) for column in vectors.T]


def shared(count, width, sharers=None):
    """Units and their server, with the shares ready to be delivered."""
    units = [Unit() for _ in range(count)]
    server = Server({i: unit.keys for i, unit in enumerate(units)}, width)
    neighbours = server.introduce()
    return units, server, server.forward({i: units[i].share(neighbours[i]) for i in range(sharers or count)})


def collected(count):
    units, server, sent = shared(count, 1)
    return units, server, server.collect({i: units[i].mask(m, np.ones(1)) for i, m in sent.items()})


def test_a_thousand_units_with_300_dropping_give_the_survivors_exact_sum():
    rng = np.random.default_rng(0)
    vectors, survives = rng.normal(size=(1000, 10)), rng.permutation(1000) >= 300
    assert masked_sum(vectors, survives).tolist() == exact(vectors[survives])


def test_the_threshold_makes_failure_rare():
    assert 1000 * binom.cdf(threshold(NEIGHBOURS) - 1, NEIGHBOURS, 0.7) < 1e-6


@pytest.mark.parametrize("seed", range(25))
def test_small_sums_are_exact_or_refused(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(3, 18), rng.integers(1, 6)
    vectors = rng.normal(size=shape) * 10.0 ** rng.integers(-15, 30, shape)
    survives = rng.random(len(vectors)) < rng.uniform(0.2, 1)
    if survives.sum() > threshold(len(vectors) - 1):
        assert masked_sum(vectors, survives).tolist() == exact(vectors[survives])
    else:
        with pytest.raises(TransportError, match="Too many units dropped out"):
            masked_sum(vectors, survives)


@pytest.mark.parametrize(("count", "left"), [(0, 0), (1, 1), (2, 2), (5, 0), (5, 2), (17, 4), (45, 9)])
def test_too_few_survivors_give_no_sum(count, left):
    with pytest.raises(TransportError, match="Too many units dropped out"):
        masked_sum(np.ones((count, 2)), np.arange(count) < left)


def test_units_may_vanish_at_any_step():
    units, server, sent = shared(9, 1, sharers=8)
    sent = server.collect({i: units[i].mask(sent[i], np.array([2.0**i])) for i in range(6)})
    assert server.unmask({i: units[i].reveal(sent[i]) for i in range(3)}).tolist() == [63]


def test_masked_vectors_look_uniform_and_so_does_their_total_until_it_is_unmasked():
    units, _, sent = shared(3, 4000)
    vectors = [units[i].mask(m, np.zeros(4000)) for i, m in sent.items()]
    total = ring.to_bytes(sum(map(ring.from_bytes, vectors), ring.zeros(4000)))
    for seen in (vectors[0], total):
        assert chisquare(np.bincount(np.frombuffer(seen, np.uint8), minlength=256)).pvalue > 1e-9


def test_a_secret_takes_the_threshold_of_shares():
    secret = bytes(range(64))
    shares = dropouts._split(secret, NEIGHBOURS)
    assert dropouts._join(dict(shares[-10:])) == secret != dropouts._join(dict(shares[-9:]))


def test_a_unit_never_gives_shares_of_both_secrets():
    units, _, sent = collected(6)
    fewer = {i: msgpack.encode(msgpack.decode(sent[i])[1:]) for i in (0, 1)}
    for unit, first, second in ((units[0], sent[0], fewer[0]), (units[1], fewer[1], sent[1])):
        assert unit.reveal(first) == unit.reveal(first)
        with pytest.raises(TransportError, match="both"):
            unit.reveal(second)


def test_a_unit_does_not_unmask_below_the_threshold():
    units, _, sent = collected(13)
    names = msgpack.decode(sent[0])
    with pytest.raises(TransportError, match=r"2 of its 12 neighbours left.*needs 3"):
        units[0].reveal(msgpack.encode([*names[:2], names[0], "a stranger"]))
    assert units[0].reveal(msgpack.encode(names[:3]))


def test_a_unit_shares_and_masks_once():
    units, server, sent = shared(3, 1)
    units[0].mask(sent[0], np.ones(1))
    with pytest.raises(TransportError, match="only one vector"):
        units[0].mask(sent[0], np.zeros(1))
    with pytest.raises(TransportError, match="only once"):
        units[0].share(server.introduce()[0])


def test_damaged_messages_are_refused():
    units, server, sent = shared(3, 1)
    for content in (b"junk", sent[1], sent[0][:-1] + bytes([sent[0][-1] ^ 1])):
        with pytest.raises(TransportError):
            units[0].mask(content, np.ones(1))
    with pytest.raises(TransportError, match="wrong length"):
        server.collect(dict.fromkeys(range(3), b"short"))
    units, server, sent = collected(3)
    reveals = {i: units[i].reveal(m) for i, m in sent.items()}
    reveals[0] = msgpack.encode({name: (x, y[::-1]) for name, (x, y) in msgpack.decode(reveals[0]).items()})
    with pytest.raises(TransportError, match="don't rebuild"):
        server.unmask(reveals)


def test_bad_input_is_refused():
    for number in (np.nan, np.inf, -dropouts.LIMIT):
        with pytest.raises(DataError, match="finite"):
            masked_sum(np.full((3, 1), number), np.ones(3, bool))
    with pytest.raises(InputError, match="a row and a flag"):
        masked_sum(np.ones((3, 1)), np.ones(4, bool))
