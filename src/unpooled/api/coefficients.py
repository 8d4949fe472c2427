"""What the result of every regression holds."""

from typing import TYPE_CHECKING, Any

import numpy as np

from unpooled.api.imputing import Pooling
from unpooled.api.inference import Result
from unpooled.api.student import estimate_of
from unpooled.design.matrices import Design
from unpooled.design.values import Floats

if TYPE_CHECKING:
    import pandas as pd


class Coefficients(Result):
    """Coefficients and errors, named and typed as in statsmodels."""

    def _set_terms(
        self,
        design: Design,
        coefficients: Floats,
        covariance: Floats,
        df: Floats | float,
        pooling: Pooling | None = None,
    ) -> None:
        self._design, self._covariance, self.imputation = design, covariance, pooling and pooling.details
        errors = np.sqrt(np.maximum(np.diag(covariance), 0))
        degrees = np.broadcast_to(pooling.df if pooling else df, design.width)
        estimates = map(estimate_of, coefficients.tolist(), errors.tolist(), degrees.tolist())
        self._terms = dict(zip(design.names, estimates, strict=True))

    def _series(self, field: str) -> "pd.Series[float]":
        import pandas as pd

        return pd.Series([getattr(term, field) for term in self._terms.values()], list(self._terms), float)

    @property
    def params(self) -> "pd.Series[float]":
        return self._series("estimate")

    @property
    def bse(self) -> "pd.Series[float]":
        return self._series("std_error")

    @property
    def pvalues(self) -> "pd.Series[float]":
        return self._series("p_value")

    @property
    def knots(self) -> dict[str, tuple[float, ...]]:
        """Each spline's knots, from its lower bound to its upper."""
        factors = (factor for term in self._design.terms for factor in term)
        return {factor.label: factor.knots for factor in factors if hasattr(factor, "knots")}

    def conf_int(self, level: float = 0.95) -> "pd.DataFrame":
        """Lower limits in column 0, and upper ones in column 1."""
        import pandas as pd

        return pd.DataFrame([term.conf_int(level) for term in self._terms.values()], list(self._terms))

    def cov_params(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self._covariance, list(self._terms), list(self._terms), copy=True)

    def to_dict(self) -> dict[str, Any]:
        return {
            "terms": [{"name": name} | term.to_dict() for name, term in self._terms.items()],
            "imputation": self.imputation,
            "knots": {label: list(knots) for label, knots in self.knots.items()},
        } | super().to_dict()
