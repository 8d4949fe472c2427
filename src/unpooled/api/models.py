"""Kinds of prediction model, and a trained one."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from unpooled.api.federation import Place
from unpooled.api.inference import frame
from unpooled.api.predicting import predict
from unpooled.api.privacy import Spent
from unpooled.api.showing import Shown
from unpooled.errors import InputError, StorageError
from unpooled.models.training import Architecture
from unpooled.queries.glm import Glm
from unpooled.queries.learners import MAX_VOCABULARY, MAX_WIDTH, Events, Learner
from unpooled.storage import write_whole
from unpooled.tables.reading import Reading

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1


def _check_sizes(most: int, **sizes: object) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or not 1 + (name == "vocabulary") <= size <= most:
            raise InputError(f"{name} must be a whole number up to {most:,}, not {size!r}.")


@dataclass(frozen=True)
class MLP:
    """A dense network, with this many tanh units in each hidden layer.

    >>> MLP(hidden=[8]).shape.hidden
    (8,)
    """

    hidden: Sequence[int] = (8,)

    def __post_init__(self) -> None:
        if not isinstance(self.hidden, list | tuple) or len(self.hidden) > 8:
            raise InputError(
                f"hidden must be a list of up to 8 layers' widths, such as [8], not {self.hidden!r}."
            )
        for width in self.hidden:
            _check_sizes(MAX_WIDTH, hidden=width)

    @property
    def shape(self) -> Architecture:
        return Architecture(tuple(self.hidden))


@dataclass(frozen=True)
class GRU:
    """A recurrent network over the last `length` codes in the column `events`, beside the formula's terms."""

    events: str
    hidden: int = 16
    embedding: int = 8
    vocabulary: int = 512
    length: int = 32

    def __post_init__(self) -> None:
        _check_sizes(MAX_WIDTH, hidden=self.hidden, embedding=self.embedding, length=self.length)
        _check_sizes(MAX_VOCABULARY, vocabulary=self.vocabulary)

    @property
    def shape(self) -> Architecture:
        return Architecture(
            events=Events(self.events, self.vocabulary, self.embedding, self.hidden, self.length)
        )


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

    @property
    def history(self) -> "pd.DataFrame":
        return frame(self._saved.history, "round")

    def predict(self, frame: Any, site: str | None = None) -> "pd.Series[float]":
        """Each row's risk or mean, or NaN if it lacks a value."""
        return predict(self.learner, self.theta, frame, site, self._saved.reading)

    def save(self, path: Place) -> None:
        """Write the model as JSON: numbers and names, and no code."""
        try:
            write_whole(Path(path), msgspec.json.encode(self._saved, enc_hook=float))
        except OSError as error:
            raise StorageError(f"Can't write {str(path)!r}: {error.strerror}.") from None

    @classmethod
    def load(cls, path: Place) -> "Model":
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
