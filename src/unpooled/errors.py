"""The errors and warnings that users see."""

import re
from collections.abc import Collection, Iterable, Sequence
from difflib import get_close_matches
from typing import Any

# What precedes a password, and then the password. A path folds // into /, and a quotation may be cut short.
_PASSWORDS = [
    re.compile(each)
    for each in (
        r"(\w:/+[^\s:/]*:)(?:\S*(?=@)|(?!\d+(?:[/\s'\"]|[.,]?$))(?:.*?(?=@)|\S+))",
        r"((?<![^\s'\"=(\[,])[\w.-]+:(?!/))\S+(?=@\w)",
        r"(?i)((?:passw(?:or)?d ?|(?:\b|%3B)(?:pass|pwd))(?:=|%3D) ?)(?!=)(?:\\?'.*?'|\{.*?\}|[^\s&]+)",
    )
]
_WORD = re.compile(r"\w+")


def without_passwords(text: str, typed: Iterable[str] = ()) -> str:
    """An address that is given to the wrong option would be quoted back.

    An option may take it apart first, so each word of a password in what was `typed` goes too.

    >>> without_passwords("There is no column 'postgresql://ana:s3cret@db/ehr'.")
    "There is no column 'postgresql://ana:***@db/ehr'."
    """
    for pattern in _PASSWORDS:
        text = pattern.sub(r"\1***", text)
    passwords = (
        found[0].removeprefix(found[1])
        for each in typed
        for form in _PASSWORDS
        for found in form.finditer(each)
    )
    words = {*_WORD.findall(" ".join(passwords))}
    return _WORD.sub(lambda word: "***" if word[0] in words else word[0], text)


class UnpooledError(Exception):
    """The base of every error that bad input can cause."""

    def __init__(self, *parts: object) -> None:
        super().__init__(*(without_passwords(each) if isinstance(each, str) else each for each in parts))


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


def check_keys(given: Iterable[Any], known: Collection[str], what: str) -> None:
    """Refuse a key that is not known, with the nearest that is."""
    for key in given:
        if key not in known:
            near = get_close_matches({"eligibility": "where"}.get(key, str(key)), known, 1)
            hint = f"Did you mean {near[0]!r}?" if near else f"Those are {listing(dict.fromkeys(known), 50)}."
            raise InputError(f"{key!r} is not {what}. {hint}")


def check_choice(option: str, value: object, choices: Sequence[str]) -> None:
    """Refuse a value that an option doesn't offer."""
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{option} must be one of {listing(choices, len(choices))}, not {value!r}.")
