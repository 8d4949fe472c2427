"""Spending a private analysis's budget, and the design that public bounds alone give it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from unpooled.design.expressions import Constant, Expression, columns_in
from unpooled.design.formulas import Terms, variables_in
from unpooled.design.matrices import Design
from unpooled.design.values import Codes, Floats, Labels, Values
from unpooled.errors import DataError, InputError
from unpooled.models.flow import Flow, noisy_flow
from unpooled.models.setup import agree, design_of, sample_of
from unpooled.numerics.linalg import independent
from unpooled.queries.guarantee import Domain, Guarantee, GuardedSelection
from unpooled.queries.private import Private
from unpooled.queries.rounds import Analysis, Sample, ask, drive
from unpooled.queries.rows import Rows
from unpooled.queries.scope import Scope
from unpooled.queries.selection import Workspace
from unpooled.queries.statistics import Statistic
from unpooled.queries.training import Turnout

MAX_PRIVATE_COLUMNS = 200


@dataclass(frozen=True)
class Budget:
    """A `portion` of a run's squared mu.

    Each release takes a share of that, and the sites hold it to the whole.
    """

    scope: Scope
    portion: float = 1.0

    @property
    def guarantee(self) -> Guarantee:
        assert self.scope.privacy is not None
        return self.scope.privacy

    def part(self, share: float) -> "Budget":
        return Budget(self.scope, self.portion * share)

    def sigma(self, share: float = 1.0) -> float:
        """The deviation of a total's noise, for a clip of 1."""
        sites = len(self.scope.roster)
        surplus = sites / (self.guarantee.shares(sites) or sites)
        return math.sqrt(surplus / (self.portion * share)) / self.guarantee.mu

    def release(
        self, statistic: Statistic | None, share: float, clip: float = 1.0, turnout: Turnout = Turnout()
    ) -> Analysis[Floats]:
        mu, shares = (
            self.guarantee.mu * math.sqrt(self.portion * share),
            self.guarantee.shares(len(self.scope.roster)),
        )
        return ask(Private(self.scope.sample, statistic, clip, mu, shares, turnout))

    def release_square(self, statistic: Statistic, share: float, clip: float = 1.0) -> Analysis[Floats]:
        """A symmetric matrix. Averaging its halves halves the noise's variance off the diagonal."""
        flat = yield from self.release(statistic, share, clip)
        matrix = flat.reshape(math.isqrt(len(flat)), -1)
        return (matrix + matrix.T) / 2

    def census(self, share: float) -> Analysis[Flow]:
        used, absent, unusable = yield from self.release(None, share)
        sigma, notes = self.sigma(share), []
        if unusable > 5 * sigma + 0.02 * used:
            raise DataError(
                f"About {unusable:,.0f} rows can't be used. They have a level that `levels` lacks, text in "
                f"place of a number, or an outcome or a treatment that is not 0/1 and has no bounds. Budget "
                f"was spent on this count."
            )
        if used < 3 * sigma:
            notes.append("The noise is as large as the number of rows, so this result says next to nothing.")
        return noisy_flow(max(used, sigma, 1), max(absent + unusable, 0), len(self.scope.roster), notes)


@dataclass
class _Imagined:
    """Made-up rows spread over the public domains. Their first two sit at the bounds."""

    domains: dict[str, Domain]
    sites: tuple[str, ...] = ("",)
    site: Codes = field(default_factory=lambda: np.zeros(4000, np.intp))
    site_column: str | None = None
    named: bool = True

    def columns(self, names: tuple[str, ...]) -> list[Values]:
        rng = np.random.default_rng(0)
        return [self._column(self.domains[name], rng) for name in names]

    def _column(self, domain: Domain, rng: np.random.Generator) -> Values:
        spread = np.r_[0, 1, rng.permutation(np.linspace(0, 1, len(self.site) - 2))]
        if domain.levels:
            return Labels((spread * 0.999999 * len(domain.levels)).astype(np.intp), domain.levels, "ordered")
        return np.asarray(domain.bounds[0] + spread * (domain.bounds[1] - domain.bounds[0]))


def _imagine(guarantee: Guarantee, sample: Sample, terms: Iterable[Expression]) -> Rows:
    domains = {each.name: each for each in guarantee.domains}
    for name in sample.columns:
        if name not in domains:
            raise InputError(
                f"Under privacy, {name!r} needs public values that don't come from the rows: "
                f"bounds={{{name!r}: (low, high)}} for a number, or levels={{{name!r}: [...]}} for a "
                f"category."
            )
    public = Guarantee(1.0, 0.5, "central", None, 1, None, guarantee.domains)
    rows = Rows(GuardedSelection(_Imagined(domains), sample, Workspace(), public, list(terms)))
    if not len(rows):
        raise InputError(
            f"No values within the bounds and levels of {', '.join(sample.columns)} suit the model."
        )
    return rows


def public_range(guarantee: Guarantee, expression: Expression) -> tuple[float, float]:
    values = _imagine(guarantee, Sample(columns_in(expression)), [expression]).numbers(expression)
    return float(values.min()), float(values.max())


def public_design(guarantee: Guarantee, terms: Terms) -> Design:
    """A design whose columns run from about -1 to 1. Knots are spread evenly between the bounds."""
    if () not in terms:
        raise InputError("Under privacy, a model needs its intercept.")
    sample = sample_of([terms], Constant(0.0), [], None)
    rows = _imagine(guarantee, sample, sample.cells)
    agreed = drive(
        agree(sample, variables_in(terms)), lambda queries: [query.answer(rows) for query in queries]
    )
    design = Design(design_of(terms, agreed).terms)
    x = design.fill(rows)
    low, high = x.min(axis=0), x.max(axis=0)
    centres, scales = (low + high) / 2, np.where(high > low, (high - low) / 2, 1)
    centres[0] = 0
    x = (x - centres) / scales
    kept = tuple(np.flatnonzero(independent(x.T @ x)).tolist())
    if len(kept) > MAX_PRIVATE_COLUMNS:
        raise InputError(f"Under privacy, a model has a limit of {MAX_PRIVATE_COLUMNS} columns.")
    return Design(design.terms, tuple(centres.tolist()), tuple(scales.tolist()), kept)
