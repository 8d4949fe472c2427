"""A round's secure sum: what one site adds to it, and the totals that all of the sites' replies make."""

from collections.abc import Mapping, Sequence

import numpy as np

from unpooled.engine.shapes import Pooled, Split, leaves, size, unite
from unpooled.errors import DataError, TransportError
from unpooled.privacy import ring
from unpooled.privacy.keys import PrivateKey
from unpooled.privacy.masks import mask
from unpooled.transports.carrier import MAX_MESSAGE
from unpooled.transports.messages import Reply, Request


def contribute(
    request: Request,
    digest: bytes,
    answers: Sequence[Split],
    site: str,
    key: PrivateKey,
    keys: Mapping[str, str],
) -> Reply:
    """Each answer ends in one more number, which counts the sites whose sums did not fit the ring."""
    row_filters = [query.row_filter for query in request.queries if query.row_filter.covers(site)]
    parts = []
    for _, numbers in answers:
        fits = np.abs(numbers) < ring.LIMIT
        parts += [np.where(fits, numbers, 0), [not fits.all()]]
    lengths = np.array([len(each.numbers) + 1 for each in answers], int)
    if lengths.sum() * ring.BYTES > MAX_MESSAGE:
        raise TransportError(
            f"The reply would be over the limit of {MAX_MESSAGE >> 20} MiB. Use fewer terms."
        )
    peers = {
        keys[peer]: np.repeat(
            np.array([row_filter.covers(peer) for row_filter in row_filters], bool), lengths
        )
        for peer in request.scope.roster
        if peer != site
    }
    masked = mask(np.concatenate([np.empty(0), *parts]), key, peers, digest)
    return Reply(digest, tuple(each.shape for each in answers), masked)


def totals(request: Request, replies: Mapping[str, Reply]) -> list[Split]:
    """All of the sites or no total: one missing reply leaves its masks in every number."""
    try:
        covered = {site: [query.row_filter.covers(site) for query in request.queries] for site in replies}
        own = {site: iter(reply.shapes) for site, reply in replies.items()}
        shapes = [
            unite([next(own[site]) for site in request.scope.roster if covered[site][place]])
            for place in range(len(request.queries))
        ]
        lengths = [size(shape) + 1 for shape in shapes]
        limbs = ring.zeros(sum(lengths))
        for site, reply in replies.items():
            places = slice(None) if all(covered[site]) else np.repeat(covered[site], lengths)
            limbs[places] += ring.from_bytes(reply.masked)
        parts = np.split(ring.to_floats(limbs), np.cumsum(lengths, dtype=int))[:-1]
        if any(part[-1] not in range(len(replies) + 1) for part in parts):
            raise ValueError("the masks did not cancel")
    except (ValueError, StopIteration) as error:
        raise TransportError(
            f"The replies make no total: {error}. Do all run one version of unpooled?"
        ) from None

    for query, shape, part in zip(request.queries, shapes, parts, strict=True):
        if part[-1] and not query.tentative:
            raise DataError(f"A sum is past the secure sum's limit of {ring.LIMIT:.0e}. Use larger units.")
        if part[-1]:
            pooled = [leaf for _, leaf in leaves(shape) if isinstance(leaf, Pooled)]
            part[:-1][np.repeat([not leaf.whole for leaf in pooled], [*map(size, pooled)])] = np.nan
    found = zip(request.queries, shapes, parts, strict=True)
    return [Split(shape, query.finish(part[:-1])) for query, shape, part in found]
