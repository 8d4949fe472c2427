"""Data-quality checks: how a column differs between sites, by more than chance would explain."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import combinations
from typing import Annotated, Any

from unpooled.engine.rounds import Analysis, RowFilter, ask
from unpooled.errors import InputError, listing
from unpooled.estimation.plans import Plan
from unpooled.formula.expressions import Column
from unpooled.formula.parsing import check_text
from unpooled.formula.values import folded, in_order, meanings, numeral, read_number
from unpooled.numerics.steps import gather
from unpooled.queries.data_quality import (
    ENOUGH,
    FEW,
    IDENTIFIER,
    ColumnProfile,
    Form,
    ListColumns,
    OfferedColumns,
    Profile,
)
from unpooled.queries.scope import Scope, kinds

_CHANCE = 1e-8
_NUMERIC = (Form.ZERO_ONE, Form.NUMBERS)
_WORDING = {
    Form.ANSWERS: "yes and no",
    Form.ZERO_ONE: "numbers",
    Form.NUMBERS: "numbers",
    Form.DATES: "dates",
    Form.TEXT: "text",
}


@dataclass(frozen=True)
class Finding:
    column: str
    kind: str
    sites: list[str]
    text: str
    cure: str


@dataclass(frozen=True)
class Kind:
    """A column's type and levels over all sites, and its share missing."""

    name: str
    kind: str
    levels: list[str]
    missing: float


@dataclass(frozen=True)
class Checked:
    """A check's findings. Every site can read the `names`. `columns` is None until they are profiled."""

    sites: list[str]
    names: list[str]
    findings: list[Finding]
    notes: list[str]
    n: int = 0
    columns: list[Kind] | None = None


def _names(columns: Any, _: str) -> tuple[str, ...]:
    if not isinstance(columns, Iterable):
        raise InputError(f"columns must be a list of names, not {columns!r}.")
    return tuple(
        check_text(name, "A column") for name in ([columns] if isinstance(columns, str) else columns)
    )


@dataclass(kw_only=True)
class InventoryPlan(Plan):
    """A check's first scope lists the columns on offer. Only then can the second name them."""

    columns: Annotated[tuple[str, ...], _names] = ()

    @property
    def scope(self) -> Scope:
        return Scope(RowFilter(()), (), kinds((ListColumns,)), "List the columns on offer", max_rounds=1)

    def analyse(self, scope: Scope) -> Analysis[Checked]:
        names, findings = yield from take_inventory(self, scope)
        return Checked(
            [*scope.roster], names, findings, [] if names else ["No column can be read at every site."]
        )

    def next_plan(self, found: Checked) -> "ProfilePlan | None":
        return ProfilePlan(listed=found) if found.names else None


@dataclass(kw_only=True)
class ProfilePlan(Plan):
    listed: Checked

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.listed.names)

    @property
    def scope(self) -> Scope:
        row_filter, terms = RowFilter((), texts=self.names), tuple(map(Column, self.names))
        return Scope(
            row_filter, terms, kinds((Profile,)), "Check that the sites' columns agree", max_rounds=1
        )

    def analyse(self, scope: Scope) -> Analysis[Checked]:
        n, columns, findings, compared = yield from compare(self, scope)
        sites, notes = self.listed.sites, []
        if compared < len(sites):
            notes.append(
                f"{len(sites) - compared:,} of {len(sites):,} sites are too small to describe themselves."
            )
        return Checked(sites, self.listed.names, self.listed.findings + findings, notes, n, columns)


def take_inventory(plan: InventoryPlan, scope: Scope) -> Analysis[tuple[list[str], list[Finding]]]:
    """The columns that every site can read, and what is wrong with the rest."""
    found: OfferedColumns = yield from ask(ListColumns(scope.row_filter, plan.columns))
    offers = [*map(json.loads, found.columns_offered)]
    names = [*dict.fromkeys([*plan.columns, *(name for _, held in offers for name in held)])]
    findings = [
        Finding(name, "unreadable", [], fault, "")
        for name, fault in map(json.loads, found.columns_unreadable)
    ]
    partial = {name for name in names if not all(name in held for _, held in offers)}
    for name in filter(partial.__contains__, names):
        sites = [*dict.fromkeys(site for group, held in offers if name not in held for site in group)]
        others = {folded(each): each for _, held in offers if name not in held for each in partial & {*held}}
        cure = "Give it there with renames, derive or constants, or leave it out of the analysis."
        for near in get_close_matches(folded(name), others, n=1):
            cure = f"If it is {others[near]!r} there, use renames."
        findings.append(Finding(name, "absent", sites, f"Absent or not offered at {_at(sites)}.", cure))
    faulty = {finding.column for finding in findings}
    return [name for name in names if name not in faulty], findings


def compare(plan: ProfilePlan, scope: Scope) -> Analysis[tuple[int, list[Kind], list[Finding], int]]:
    """The rows, the columns, their differences, and how many sites could be compared."""
    profiles = yield from gather(ask(Profile(scope.row_filter, Column(name))) for name in plan.names)
    columns, findings = [*map(_kind, plan.names, profiles)], list[Finding]()
    for column, profile in zip(columns, profiles, strict=True):
        rules = [_types, _spellings, _missingness, _units, _codes, _outliers]
        if column.kind == "identifier":
            rules = [_types, _missingness]
        findings += (Finding(column.name, *each) for rule in rules for each in rule(column.name, profile))
    return profiles[0].rows, columns, findings, len(profiles[0].sketches)


def _kind(name: str, profile: ColumnProfile) -> Kind:
    forms = {form for form in Form if round(profile.forms[form])} - {Form.EMPTY}
    words = [level for level in profile.listed if math.isnan(read_number(level))]
    repeats = profile.repeats
    if not forms:
        kind = "empty"
    elif forms <= {Form.ANSWERS, Form.ZERO_ONE}:
        kind = "binary"
    elif Form.DATES in forms:
        kind = "date"
    elif forms <= {*_NUMERIC, Form.MIXED} and (Form.MIXED not in forms or repeats < 0.1):
        unique = repeats < 0.2 if IDENTIFIER.search(name) else profile.ties < 0.5 and profile.pairs > 1000
        kind = "identifier" if unique and not profile.fractional else "number"
    else:
        unique = repeats < 0.2 if IDENTIFIER.search(name) else repeats < 0.02 and profile.pairs > 100
        kind = "identifier" if unique else "category"
    levels = in_order(profile.listed) if kind == "category" else sorted(words) if kind == "binary" else []
    return Kind(name, kind, levels, round(1 - profile.recorded / max(profile.rows, 1), 2))


_Found = Iterator[tuple[str, list[str], str, str]]


def _at(sites: Sequence[str]) -> str:
    return f"{len(sites):,} sites ({listing(sites, 4)})" if sites[4:] else listing(sites) or "some site"


def _weighted_median(pairs: Iterable[tuple[float, float]]) -> float:
    """The weighted median of (value, weight) pairs."""
    ordered = sorted(pairs)
    rest = sum(weight for _, weight in ordered) / 2
    return next(value for value, weight in ordered if (rest := rest - weight) <= 0)


def _types(name: str, profile: ColumnProfile) -> _Found:
    def sites_with(*forms: Form) -> list[str]:
        return [site for site, sketch in profile.sketches.items() if sketch.form in forms]

    counts = {form: round(profile.forms[form]) for form in Form}
    if counts[Form.MIXED]:
        sites = sites_with(Form.MIXED)
        words = {
            level
            for site in sites
            for level in profile.levels.get(site, ())
            if math.isnan(read_number(level))
        }
        example = f", such as {listing(sorted(words), 3)}," if words else ""
        cure = f"Give the text a number with recodes, or use missing_codes. For categories, write C({name})."
        yield "type", sites, f"Text{example} stands among numbers at {_at(sites)}.", cure
        return
    if counts[Form.TEXT]:  # A site may have only the Y and the N of a longer list.
        counts[Form.TEXT] += counts.pop(Form.ANSWERS)
    tally = Counter[str]()
    for form, wording in _WORDING.items():
        tally[wording] += counts.get(form, 0)
    (usual, _), *others = (+tally).most_common() or [("", 0)]
    for wording, _ in others:
        sites = sites_with(*(form for form, each in _WORDING.items() if each == wording))
        cure = "Give it one type at every site, with recodes, date_format, or bands from cut in derive."
        yield "type", sites, f"Holds {wording} at {_at(sites)}, but {usual} elsewhere.", cure


def _spellings(name: str, profile: ColumnProfile) -> _Found:
    levels, sketches = profile.levels, profile.sketches
    if not levels or any(_types(name, profile)):
        return
    weights = Counter[tuple[str, ...]]()
    for site, own in levels.items():
        weights[tuple(own)] += int(sketches[site].rows)
    usual = weights.most_common(1)[0][0]
    words = [level for level in profile.listed if math.isnan(read_number(level))]
    two_valued = len(usual) == 2 and not profile.many_valued and profile.repeats < 0.9
    # Wards and the like have levels of their own at every site, which is no fault.
    shared = len(profile.listed) <= 2 * len(usual) or sum({*own} <= {*usual} for own in levels.values()) > 1
    foreign = [
        site
        for site, own in levels.items()
        if shared and min(len(own), len(usual)) > 1 and sketches[site].rows >= ENOUGH
        if ({*own} != {*usual} if two_valued else 0 < len(words) <= 2 * FEW and {*own}.isdisjoint(usual))
    ]
    cure = "If they mean the same, spell them one way with recodes."
    if foreign:
        theirs = in_order([*{level for site in foreign for level in levels[site]}])
        yield (
            "spelling",
            foreign,
            f"Has {listing(theirs)} at {_at(foreign)}, but {listing(usual)} elsewhere.",
            cure,
        )
        return
    sites_of = {word: {site for site, own in levels.items() if word in own} for word in words[:200]}
    meaning = meanings(words)
    for pair in combinations(sorted(sites_of, key=lambda word: (word in usual, len(sites_of[word]))), 2):
        rare, common = pair
        apart = sites_of[rare] and sites_of[rare].isdisjoint(sites_of[common]) and common in usual
        varied = all(len(levels[site]) > 1 for site in sites_of[rare])
        same = meaning(rare) == meaning(common) or folded(rare) == folded(common)
        if same or (apart and varied and shared and _is_typo(*map(folded, pair))):
            sites = sorted(sites_of[rare])
            yield "spelling", sites, f"Has {rare!r} at {_at(sites)}, but {common!r} elsewhere.", cure


def _is_typo(one: str, other: str) -> bool:
    """Words that differ in punctuation or by a letter or two. Grades and doses differ so on purpose."""
    ours, theirs = ("".join(filter(str.isalnum, each)) for each in (one, other))
    if ours == theirs:
        return ours.isalpha() and not {*one, *other} & {*"+<>"}
    graded = ours.rstrip("ivxabcd") == theirs.rstrip("ivxabcd") or not (ours + theirs).isalpha()
    return not graded and ours[:1] == theirs[:1] and bool(get_close_matches(ours, [theirs], 1, 0.85))


def _missingness(name: str, profile: ColumnProfile) -> _Found:
    sketches = {site: sketch for site, sketch in profile.sketches.items() if sketch.rows >= ENOUGH}
    if len(sketches) < 2:
        return
    usual = _weighted_median((sketch.gaps, math.sqrt(sketch.rows)) for sketch in sketches.values())
    usual = min(usual, 1 - profile.recorded / profile.rows)
    if usual > 0.5:  # A column that most rows lack still serves where it is well kept.
        kept = [
            sketch.gaps for sketch in sketches.values() if sketch.gaps < 0.1 and sketch.rows >= 5 * ENOUGH
        ]
        usual = min(kept, default=usual)
    # Hoeffding's bound, after allowing for the rounding of both shares.
    sites = [
        site
        for site, sketch in sketches.items()
        if (excess := sketch.gaps - usual) >= 0.25
        and math.exp(-2 * sketch.rows * (excess - 0.05) ** 2) < 100 * _CHANCE
    ]
    if sites:
        low, high = (f"{pick(sketches[site].gaps for site in sites):.0%}" for pick in (min, max))
        share = low if low == high else f"{low} to {high}"
        text = f"Missing in about {share} of rows at {_at(sites)}, but in {usual:.0%} at others."
        yield (
            "missing",
            sites,
            text,
            "Those rows drop out of any analysis that uses it. Leave it out, or impute it.",
        )


def _units(name: str, profile: ColumnProfile) -> _Found:
    sketches = {site: sketch for site, sketch in profile.sketches.items() if not math.isnan(sketch.centre)}
    if len(sketches) < 2:
        return
    centre = _weighted_median((sketch.centre, math.sqrt(sketch.rows)) for sketch in sketches.values())
    spread = _weighted_median((sketch.spread, math.sqrt(sketch.rows)) for sketch in sketches.values())
    reach = max(math.log(1.9), 2.5 * spread)
    shifts = {site: sketch.centre - centre for site, sketch in sketches.items()}
    for side in (1, -1):
        # A change of units moves the logarithms, and leaves their spread much as it was.
        sites = [
            site
            for site, shift in shifts.items()
            if side * shift > reach and sketches[site].spread < 2 * spread + 0.1
        ]
        if sites:
            factor = math.exp(_weighted_median((side * shifts[site], 1) for site in sites))
            ratio = f"{float(f'{factor:.2g}'):g}"
            text = (
                f"About {ratio} times {'larger' if side > 0 else 'smaller'} at {_at(sites)} than elsewhere."
            )
            rule = f"{name} {'/' if side > 0 else '*'} FACTOR"
            yield (
                "units",
                sites,
                text,
                f"If its units differ, convert it there with derive: {name} = {rule!r}.",
            )


def _codes(name: str, profile: ColumnProfile) -> _Found:
    sketches = profile.sketches
    measured = sum(not math.isnan(sketch.centre) for sketch in sketches.values())
    fixed = {site: sketch.constant for site, sketch in sketches.items() if not math.isnan(sketch.constant)}
    # A constant site is flagged only if values elsewhere vary too much for that to be chance.
    ties = profile.ties - sum(
        math.comb(int(sketches[site].rows * (1 - sketches[site].gaps)), 2) for site in fixed
    )
    commonest = math.sqrt(max(ties, 1) / max(ties + profile.pairs - profile.ties, 1))
    fixed = {site: value for site, value in fixed.items() if measured and commonest**ENOUGH < 100 * _CHANCE}
    coded = {site: sketch.code for site, sketch in sketches.items() if not math.isnan(sketch.code)}
    for kind, found, text in (
        ("constant", fixed, "Is {} throughout {}, but varies elsewhere."),
        ("code", coded, "Is often {} at {}, far from its other values."),
    ):
        for value in sorted({*found.values()}):
            sites = [site for site, each in found.items() if each == value]
            cure = f"If that means unknown, declare it with missing_codes: {name} = [{numeral(value)}]."
            yield kind, sites, text.format(numeral(value), _at(sites)), cure


def _outliers(name: str, profile: ColumnProfile) -> _Found:
    """Flag an extreme value. It may be one patient's, so neither it nor its site is disclosed."""
    if profile.far:
        cure = f"Look at each site's extremes of {name}. If one means unknown, declare it with missing_codes."
        yield "outlier", [], "Has a value at some site that is hundreds of times the usual size.", cure
