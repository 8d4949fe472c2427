"""What a query declares about its answer: what leaves a site, and which patients that rests on."""

from typing import Literal, NamedTuple

from unpooled.formula.expressions import Expression


class Releases(NamedTuple):
    """What leaves a site: `words` describe it to the operator, and `own_words` its site-level part.

    Numbers leave under a mask, so the analyst learns only their total over the sites. The answer's fields
    that hold names, or a site's own figures, must be listed as `unmasked`. A site sends no others.
    """

    words: str
    own_words: str = ""
    unmasked: tuple[str, ...] = ()


class Cells(NamedTuple):
    """Groups of patients that an answer's numbers rest on.

    "levels" cross-classify the discrete columns `of` some part of the query `by` more discrete values. Other
    kinds group patients by histogram bin, by the interval or exact time at which follow-up ends, or by
    whether a value is missing ("gaps"). `per_site` cells are also split by the site's label.
    """

    of: object
    by: tuple[Expression | None, ...] = ()
    kind: Literal["levels", "bins", "intervals", "times", "gaps"] = "levels"
    per_site: bool = False
