"""How to read a site's rows and prepare them. Python, the command line and TOML files share this."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self

import msgspec

from unpooled.errors import InputError, listing
from unpooled.formula.expressions import Expression, is_standardiser, walk
from unpooled.formula.parsing import parse_rule

EVERY_COLUMN = "*"
MAX_DERIVED = 1_000

Cell = str | int | float | bool


class Reading(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """Options for a file, and then steps in the order that they apply. docs/data.md explains each.

    `sites` adds to them, or overrides them, for one site or file.

    >>> shared = Reading(missing_codes={"age": [-1]}, sites={"oslo": Reading(decimal=",")})
    >>> shared.at("oslo")
    Reading(decimal=',', missing_codes={'age': [-1]})
    """

    names: list[str] | None = None
    header_line: int | None = None
    skip_lines: list[int] | None = None
    separator: str | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    sheet: str | int | None = None
    date_format: str | dict[str, str] | None = None
    ragged: bool | None = None
    value_labels: bool | None = None

    renames: dict[str, str] = {}
    missing_codes: dict[str, list[Cell]] = {}
    recodes: dict[str, dict[str, Cell]] = {}
    constants: dict[str, Cell] = {}
    derive: dict[str, str] = {}
    keep: str | None = None

    sites: "dict[str, Reading]" = {}

    def __post_init__(self) -> None:
        if self.names is not None and self.header_line is not None:
            raise InputError("Give names for a file without a header, or header_line, but not both.")
        if isinstance(self.header_line, int) and self.header_line < 1:
            raise InputError("header_line counts from 1.")
        if isinstance(self.separator, str) and not re.fullmatch(r"[\t !#-~]", self.separator):
            raise InputError(f"separator must be one plain character, such as ';', not {self.separator!r}.")
        try:
            "a".encode(self.encoding or "utf-8")
        except (LookupError, TypeError, ValueError):
            raise InputError(f"There is no encoding {self.encoding!r}. Try 'cp1252' or 'utf-16'.") from None
        if len(self.derive) > MAX_DERIVED:
            raise InputError(f"derive has more than the limit of {MAX_DERIVED:,} columns.")
        if twice := self.derive.keys() & self.constants.keys():
            raise InputError(f"{listing(twice)} is both a constant and a derived column. Keep one.")
        if any(getattr(own, "sites", None) for own in self.sites.values()):
            raise InputError("A site's own options can't have sites.")
        self.rules()

    def __repr__(self) -> str:
        return f"Reading({', '.join(f'{name}={value!r}' for name, value in self.given().items())})"

    @classmethod
    def of(cls, base: "Reading | None", options: Mapping[str, Any]) -> "Reading":
        """A checked record from Python's looser values. Keywords take the place of the base's fields."""
        if not isinstance(base, Reading | None):
            raise InputError(f"reading must be a Reading, not {type(base).__name__}.")
        given = {name: value for name, value in options.items() if value is not None}
        try:
            return msgspec.convert(_plain((base.given() if base else {}) | given), Reading)
        except msgspec.ValidationError as error:
            raise InputError(f"Can't use these options: {str(error).rstrip('.')}.") from None

    def given(self) -> dict[str, Any]:
        """The fields that are set, without those of a subclass."""
        values = {name: getattr(self, name) for name in Reading.__struct_fields__}
        return {name: value for name, value in values.items() if value not in (None, {})}

    @property
    def codes(self) -> set[str]:
        """Each value that is declared missing or is recoded, in any column."""
        return {
            str(code) for codes in (*self.missing_codes.values(), *self.recodes.values()) for code in codes
        }

    def at(self, site: str) -> "Reading":
        shared = Reading(**{name: value for name, value in self.given().items() if name != "sites"})
        return shared.then(self.sites[site]) if site in self.sites else shared

    def then(self, own: "Reading") -> Self:
        """Codes add up and conditions both hold. Otherwise a site's own word is the last."""
        merged, defined = self.given() | own.given(), own.derive.keys() | own.constants.keys()
        if own.names or own.header_line:
            merged |= {"names": own.names, "header_line": own.header_line}
        for step in ("derive", "constants"):
            shared = {name: each for name, each in getattr(self, step).items() if name not in defined}
            merged[step] = shared | getattr(own, step)
        ours, theirs = self.missing_codes, own.missing_codes
        merged["missing_codes"] = {name: ours.get(name, []) + theirs.get(name, []) for name in ours | theirs}
        merged["recodes"] = {
            name: self.recodes.get(name, {}) | own.recodes.get(name, {})
            for name in self.recodes | own.recodes
        }
        merged["renames"] = self.renames | own.renames
        if self.keep and own.keep:
            merged["keep"] = f"({self.keep}\n) and ({own.keep}\n)"
        return type(self)(**merged)

    def rules(self) -> tuple[dict[str, Expression], Expression | None]:
        """The derived columns and the filter. This text is the holder's own, and never an analyst's."""
        derived = {name: _rule(text, f"The derived column {name!r}") for name, text in self.derive.items()}
        return derived, None if self.keep is None else _rule(self.keep, "keep")


FILE_OPTIONS = ("names", "header_line", "skip_lines", "separator", "encoding", "sheet", "ragged")


def _rule(text: str, role: str) -> Expression:
    expression = parse_rule(text, role)
    if any(map(is_standardiser, walk(expression))):
        raise InputError(f"{role} can't use center or scale, which need every site. Put them in the formula.")
    return expression


def _plain(options: Any) -> Any:
    """Python's values as TOML would have them: lists for any collection, and text for keys."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {str(key): plain(each) for key, each in value.items()}
        if isinstance(value, Iterable) and not isinstance(value, str):
            return [*map(plain, value)]
        return "" if value is None else value.item() if hasattr(value, "item") else value

    options = options.given() if isinstance(options, Reading) else options
    if not isinstance(options, Mapping):
        return options
    fields = {name: plain(value) for name, value in options.items() if value is not None}
    if isinstance(codes := fields.get("missing_codes"), dict):
        fields["missing_codes"] = {name: x if isinstance(x, list) else [x] for name, x in codes.items()}
    if isinstance(sites := options.get("sites"), Mapping):
        fields["sites"] = {str(name): _plain(own) for name, own in sites.items()}
    return fields
