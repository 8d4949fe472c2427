"""The closer looks at an effect, as text: subgroups, modifiers and sensitivity analyses."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from unpooled.report.layout import estimates, number, p_value, paragraph

Data: TypeAlias = Mapping[str, Any]


def _listed(title: str, named: Iterable[tuple[str, Data]], tests: bool = False) -> str:
    """A table of the estimates, and below it the reason for each that is absent."""
    named = list(named)
    found = [(name, each) for name, each in named if "reason" not in each]
    absent = [
        paragraph(f"{title} {name}: {each['reason']}", "  ") for name, each in named if "reason" in each
    ]
    return "\n".join([estimates(title, found, tests)] * bool(found) + absent)


def for_whom(result: Data) -> Iterator[str]:
    for each in result["subgroups"]:
        test = "" if each["p_value"] is None else f" (interaction p {p_value(each['p_value'])})"
        levels = (
            (level["level"] + (f" ({level['n']:,} rows)" if level["n"] else ""), level)
            for level in each["levels"]
        )
        yield paragraph(f"Effect by {each['variable']}{test}:") + "\n" + estimates("level", levels)
    if result["projection"]:
        yield "Best linear projection of the difference:\n" + estimates(
            "term", ((each["name"], each) for each in result["projection"]), True
        )


def _tipping(subject: str, found: Data) -> str:
    if found["to_null"] is None:
        return ""
    return (
        f"{subject} ({found['share']:.1%} of the arm's weight) would have to be off by "
        f"{number(found['to_null'])} "
        f"to erase the estimate, and by {number(found['to_limit'])} to bring its nearer limit to no effect. "
    )


def fragility(found: Data) -> Iterator[str]:
    if found["leave_one_out"]:
        yield _listed("without site", ((each["site"], each) for each in found["leave_one_out"]))
    if found["trimming"]:
        yield _listed(
            "trimmed at",
            (
                (f"{each['trim']:g}" + (f" ({each['n']:,} rows)" if "n" in each else ""), each)
                for each in found["trimming"]
            ),
        )
    if found["negative_controls"]:
        yield _listed(
            "negative control", ((each["outcome"], each) for each in found["negative_controls"]), True
        )
    if value := found["e_value"]:
        yield paragraph(
            f"E-value: {value['estimate']:.2f}, and {value['limit']:.2f} for the interval. To explain "
            "either away, a "
            "hidden confounder would need risk ratios that large with both the treatment and the outcome."
        )
    if missing := found["missing_outcomes"]:
        tips = (
            _tipping(f"The {arm} arm's missing outcomes", each)
            for arm, each in missing.get("tipping", {}).items()
        )
        yield paragraph(f"Missing outcomes: {missing.get('reason', '')}{''.join(tips)}")
        yield from (
            [_listed("missing outcomes at", missing["bounds"].items())] if missing.get("bounds") else ()
        )
    if external := found["external_bias"]:
        yield paragraph(_tipping("External controls' outcomes", external))
        yield from (
            [_listed(f"external bias of {external['bias']:g}", external["bounds"].items())]
            if external["bounds"]
            else ()
        )
