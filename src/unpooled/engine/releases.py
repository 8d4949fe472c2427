"""What a query declares about its answer: what leaves a site, and which patients that rests on."""

from typing import Literal, NamedTuple

from unpooled.formula.expressions import Expression


class Releases(NamedTuple):
    """`words` tell a site's operator what leaves, and `own_words` what of that is about the site alone.

    Numbers leave under a mask, so the analyst learns only their total over the sites. The answer's fields
    that hold names, or a site's own figures, must be listed as `unmasked`. A site sends no others.
    """

    words: str
    own_words: str = ""
    unmasked: tuple[str, ...] = ()


class Cells(NamedTuple):
    """Groups of patients that an answer's numbers rest on.

    They are those alike in the discrete columns `of` some part of the query, split `by` more discrete values.
    Other kinds are those in each of a number's bins, those who leave follow-up in each interval or at each
    exact time, and those with and without a gap. Cells that are `per_site` are also split by the site's
    label.
    """

    of: object
    by: tuple[Expression | None, ...] = ()
    kind: Literal["levels", "bins", "intervals", "times", "gaps"] = "levels"
    per_site: bool = False
