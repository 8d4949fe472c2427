"""A trained prediction model, and its evaluation."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from unpooled.data.reading import Reading
from unpooled.engine.rows import Rows
from unpooled.errors import StorageError
from unpooled.estimation.plans import Plan
from unpooled.estimation.privacy import Spent
from unpooled.formula.values import Floats
from unpooled.learning.prediction import Evaluated, Fit, TrainPlan
from unpooled.models.glm import Glm
from unpooled.numerics.families import LINKS
from unpooled.queries.learning.learners import Learner
from unpooled.results.base import Result, Run, Shown, frame
from unpooled.results.predicting import predict
from unpooled.storage import write_whole

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1


class Saved(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    learner: Learner
    theta: tuple[float, ...]
    reading: Reading
    history: list[dict[str, float]]
    details: dict[str, Any]


class Model(Shown):
    """A trained model. `history` has a row for each round of training."""

    _kind = "train"

    def __init__(self, saved: Saved) -> None:
        self._saved, details = saved, saved.details
        self.learner, self.theta = saved.learner, np.array(saved.theta)
        self.formula, self.n, self.rounds = details["formula"], details["n"], details["rounds"]
        self.bytes_sent, self.warnings = details["bytes_sent"], details["warnings"]
        self.privacy = details["privacy"] and Spent(**details["privacy"])

    @classmethod
    def trained(cls, plan: TrainPlan, fit: Fit, run: Run) -> "Model":
        details = {
            "formula": run.arguments["formula"],
            "family": plan.family,
            "model": repr(plan.model) if plan.model else "linear",
            "parameters": fit.learner.size,
        } | Result(plan, fit, run).to_dict()
        theta, history = tuple(fit.trained.theta.tolist()), fit.trained.history
        return cls(
            Saved(learner=fit.learner, theta=theta, reading=run.reading, history=history, details=details)
        )

    def predictor(self) -> tuple[Learner, Floats]:
        """The model as `evaluate` takes it."""
        return self.learner, self.theta

    @property
    def history(self) -> "pd.DataFrame":
        return frame(self._saved.history, "round")

    def predict(self, frame: Any, site: str | None = None) -> "pd.Series[float] | pd.DataFrame":
        """Each row's risk or mean, or NaN if it lacks a value."""
        learner, model = self.learner, self.learner.target
        assert isinstance(model, Glm)

        def means(rows: Rows) -> Floats:
            return LINKS[model.link].mean(learner.predictor(rows, self.theta)).value

        texts = (learner.events.column,) if learner.events else ()
        return predict(model, means, frame, site, self._saved.reading, texts)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model as JSON: numbers and names, and no code."""
        try:
            write_whole(Path(path), msgspec.json.encode(self._saved, enc_hook=float))
        except OSError as error:
            raise StorageError(f"Can't write {str(path)!r}: {error.strerror}.") from None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Model":
        try:
            content = Path(path).read_bytes()
            if (found := json.loads(content)["format"]) != FORMAT:
                raise StorageError(
                    f"{str(path)!r} has format {found!r}, and this unpooled reads format {FORMAT}."
                )
            saved = msgspec.json.decode(content, type=Saved)
            if not isinstance(saved.learner.target, Glm) or len(saved.theta) != saved.learner.size:
                raise ValueError
            return cls(saved)
        except OSError as error:
            raise StorageError(f"Can't read {str(path)!r}: {error.strerror}.") from None
        except (ValueError, KeyError, TypeError, RecursionError):
            raise StorageError(f"{str(path)!r} is not a saved model, or is damaged.") from None

    def to_dict(self) -> dict[str, Any]:
        return self._saved.details | {"history": self._saved.history}


class Evaluation(Result):
    """The area under the ROC curve, the mean log-loss, the Brier score and calibration.

    Under privacy, `auc_noise` is the standard error that the noise adds to the AUC.
    """

    def __init__(self, plan: Plan, judged: Evaluated, run: Run) -> None:
        super().__init__(plan, judged, run)
        found, self.fold_aucs, self.auc_noise = judged.metrics, judged.folds, judged.auc_noise
        self.auc, self.log_loss, self.brier = found.auc, float(found.log_loss), float(found.brier)
        self._groups = [
            {"n": round(n), "predicted": risk, "observed": share}
            for n, risk, share in found.calibration.tolist()
        ]

    @property
    def calibration(self) -> "pd.DataFrame":
        """Predicted and observed risk, in about ten groups from the lowest risk up."""
        import pandas as pd

        return pd.DataFrame(self._groups)

    def to_dict(self) -> dict[str, Any]:
        figures = {
            name: getattr(self, name) for name in ("auc", "auc_noise", "log_loss", "brier", "fold_aucs")
        }
        return figures | {"calibration": self._groups} | super().to_dict()
