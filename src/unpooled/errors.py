"""The errors and warnings that users see."""

from collections.abc import Iterable, Sequence


class UnpooledError(Exception):
    """The base of every error that bad input can cause."""


class InputError(UnpooledError, ValueError):
    """An option, a formula or a condition can't be understood."""


class DataError(UnpooledError, ValueError):
    """The rows don't fit the analysis."""


class OverlapError(UnpooledError):
    """Part of the target population has next to no chance of an arm that the estimand needs."""


class ConvergenceError(UnpooledError):
    """A model's fit did not settle."""


class SeparationError(ConvergenceError):
    """Some terms predict the outcome perfectly, so their coefficients are infinite."""


class PolicyError(UnpooledError):
    """A site refused a query under its policy, or as outside the scope."""


class TransportError(UnpooledError):
    """A message did not arrive, or can't be trusted."""


class Waiting(TransportError):
    """Sites have yet to answer a request in the exchange folder. The same call carries on once they have."""


class StorageError(UnpooledError):
    """A journal or a log is damaged, can't be written, or has another format."""


class UnpooledWarning(UserWarning):
    """The result stands, but its reader should know this."""


def listing(names: Iterable[str], most: int = 8) -> str:
    """Quote names for a message, and count those past the first few."""
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


def check_choice(option: str, value: object, choices: Sequence[str]) -> None:
    """Refuse a value that an option doesn't offer."""
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{option} must be one of {listing(choices, len(choices))}, not {value!r}.")
