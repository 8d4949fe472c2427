"""A model that is trained by gradients, as data: what it predicts, and each row's loss and gradient."""

import math
import zlib
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta

from unpooled.engine.rows import Rows
from unpooled.formula.expressions import Expression, Record
from unpooled.formula.matrices import Groups, Matrix
from unpooled.formula.values import Codes, Floats
from unpooled.models.glm import Glm
from unpooled.numerics import networks, recurrent
from unpooled.numerics.families import FAMILIES, residuals
from unpooled.numerics.gaussians import softmax

MAX_WIDTH, MAX_VOCABULARY = 512, 20_000
Width = Annotated[int, Meta(ge=1, le=MAX_WIDTH)]


class Membership(Record, frozen=True):
    """A multinomial model of which site a row belongs to."""

    design: Matrix
    groups: Groups


class Events(Record, frozen=True):
    """A column of codes with spaces between them.

    Codes are hashed, so sites need not share a list of them.
    """

    column: str
    vocabulary: Annotated[int, Meta(ge=2, le=MAX_VOCABULARY)]
    embedding: Width
    hidden: Width
    length: Width

    def tokens(self, rows: Rows) -> Codes:
        """The hashed codes of each row's last `length` events, padded on the left with zeros."""

        def by_row() -> Codes:
            text = rows.selection.text(self.column)
            table = np.zeros((len(text.levels) + 1, self.length), np.intp)
            for row, level in zip(table, text.levels, strict=False):
                codes = level.split()[-self.length :]
                row[self.length - len(codes) :] = [
                    1 + zlib.crc32(code.encode()) % (self.vocabulary - 1) for code in codes
                ]
            return table[text.codes]

        return rows.of(rows.selection.remember(self, by_row))


class Gradients(NamedTuple):
    loss: float
    factors: networks.Factors


class Learner(Record, frozen=True):
    """A linear model or network, whose linear predictor is `scale` times its output.

    The loss is multiplied by `gain`. Both standardise the problem, so that one learning rate suits any
    outcome. With `arm`, each arm has its own output.
    """

    target: Glm | Membership
    hidden: tuple[Width, ...] = ()
    events: Events | None = None
    arm: Expression | None = None
    scale: float = 1.0
    gain: float = 1.0

    @property
    def widths(self) -> tuple[int, ...]:
        outputs = (
            len(self.target.groups) if isinstance(self.target, Membership) else 1 + (self.arm is not None)
        )
        return self.target.design.width, *self.hidden, outputs

    @property
    def is_linear(self) -> bool:
        return not (self.hidden or self.events)

    @property
    def size(self) -> int:
        return sum(map(math.prod, self._sizes.shapes if self.events else networks.shapes(self.widths)))

    @property
    def _sizes(self) -> recurrent.Sizes:
        assert self.events is not None
        return recurrent.Sizes(
            self.events.vocabulary, self.events.embedding, self.events.hidden, self.widths[0]
        )

    def initial(self, seed: int) -> Floats:
        rng = np.random.default_rng(seed)
        return self._sizes.initial(rng) if self.events else networks.initial(self.widths, rng)

    def rescaled(self, theta: Floats, factor: float) -> Floats:
        """The weights whose output is `factor` times as large."""
        scaled = theta.copy()
        if self.events:
            scaled[: self.widths[0] + self.events.hidden] *= factor
        else:
            networks.layers(self.widths, scaled)[-1] *= factor
        return scaled

    def predictor(self, rows: Rows, theta: Floats) -> Floats:
        assert isinstance(self.target, Glm)
        return self.scale * self._forward(rows, theta)[-1][:, 0] + self.target.offsets(rows)

    def gradients(self, rows: Rows, theta: Floats, each: bool = True) -> Gradients:
        """Unless `each` row's gradient is wanted, the factors may come already summed."""
        values = self._forward(rows, theta)
        loss, slope = self._loss(rows, values[-1])
        if self.events is None:
            return Gradients(loss, networks.backward(networks.layers(self.widths, theta), values, slope))
        found = recurrent.gradients(
            self._sizes, theta, self.events.tokens(rows), values[0], slope[:, 0], each
        )
        return Gradients(loss, [(np.ones((len(found), 1)), found)])

    def _forward(self, rows: Rows, theta: Floats) -> list[Floats]:
        x = rows.matrix(self.target.design)
        if self.events is None:
            return networks.forward(networks.layers(self.widths, theta), x)
        return [x, recurrent.outputs(self._sizes, theta, self.events.tokens(rows), x)[:, None]]

    def _loss(self, rows: Rows, outputs: Floats) -> tuple[float, Floats]:
        """The total loss, and its gradient in each row's outputs."""
        if isinstance(model := self.target, Membership):
            own = rows.group(model.groups)[:, None] == np.arange(len(model.groups))
            chances = softmax(outputs.T).T
            return float(-np.log(chances[own]).sum()), chances - own
        y = rows.numbers(model.outcome)
        if self.arm is not None:
            treated = rows.numbers(self.arm)
            outputs = np.where(treated == 1, outputs[:, 1], outputs[:, 0])[:, None]
        eta = outputs[:, 0] * self.scale + model.offsets(rows)
        if model.link == "logit":  # The common case, in a third of the general one's arithmetic.
            odds = 1 + np.exp(np.minimum(-eta, 300))
            losses, slope = np.log(odds) + (1 - y) * eta, 1 / odds - y
        else:
            fit = residuals(model.family, model.link, eta, y)
            losses, slope = FAMILIES[model.family].deviance(y, fit.mean) / 2, -fit.score
        if model.weights is not None:
            losses = losses * rows.numbers(model.weights)
            slope = slope * rows.numbers(model.weights)
        slope = slope[:, None] * (self.scale * self.gain)
        if self.arm is not None:
            slope = slope * np.c_[1 - treated, treated]
        return float(losses.sum()) * self.gain, slope
