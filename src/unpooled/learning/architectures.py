"""The kinds of network that `train` takes."""

from collections.abc import Sequence
from dataclasses import dataclass

from unpooled.errors import InputError
from unpooled.learning.training import Architecture
from unpooled.queries.learning.learners import MAX_VOCABULARY, MAX_WIDTH, Events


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
