"""What every result can do with its `to_dict()`: make a report, and show itself in a notebook."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from unpooled.errors import InputError
from unpooled.report.material import Material, Part
from unpooled.transports.traffic import Traffic

if TYPE_CHECKING:
    from unpooled.api.calls import Call
    from unpooled.api.federation import Federation, Place
    from unpooled.report.document import Report


class Shown:
    """`_federation` is kept only if it is in this process, so a report never asks a real site for more."""

    _kind: str
    _call: "Call | None" = None
    _federation: "Federation | None" = None
    _traffic: Traffic | None = None

    def to_dict(self) -> dict[str, Any]:
        raise NotImplementedError

    def summary(self, warnings: bool = True) -> str:
        from unpooled.report.summary import summary

        return summary(self.as_part("Result", "primary"), warnings)

    def __repr__(self) -> str:
        return self.summary()

    def report(
        self, path: "Place | None" = None, *, title: str = "", labels: Mapping[str, str] | None = None
    ) -> "Report":
        """The report, which is also written to `path` if one is given. `labels` put words for columns' names.

        In this process it runs Table 1 and the local estimates. It asks real sites for nothing.

        >>> import unpooled as up
        >>> study = up.simulation.design_a("good", seed=1)
        >>> result = up.ate(up.Federation.from_frame(study.rows, site="site"), "y", "treated", "x1 + x2")
        >>> list(result.report().figures)
        ['flow', 'overlap', 'overlap-by-site', 'balance', 'forest']
        """
        from unpooled.api.companions import accompany
        from unpooled.report.composing import compose
        from unpooled.report.document import check_page

        labels = {} if labels is None else labels
        if not isinstance(labels, Mapping) or not all(
            isinstance(each, str) for each in (title, *labels.values())
        ):
            raise InputError(
                "title is text, and labels maps columns to text, as in {'sbp': 'Blood pressure'}."
            )
        page = None if path is None else check_page(path)
        parts = [self.as_part("Primary analysis", "primary")]
        if self._call is not None:
            parts += accompany(self._call, self._federation)
        report = compose(Material(parts, title, labels=labels))
        if page is not None:
            report.save(page)
        return report

    def as_part(self, name: str, role: str) -> Part:
        options = self._call.options if self._call else {}
        return Part(name, role, self._kind, options, self.to_dict(), self._traffic)

    def _repr_html_(self) -> str:
        from unpooled.report.document import fragment
        from unpooled.report.summary import glance

        return fragment(glance(Material([self.as_part("Result", "primary")])))

    def __getstate__(self) -> dict[str, Any]:
        """A result that is saved or sent on must not take the rows along."""
        traffic = self._traffic and replace(self._traffic, progress=None)
        return vars(self) | {"_federation": None, "_traffic": traffic}
