"""The application that every command joins."""

from cyclopts import App, Parameter

app = App(
    name="unpooled",
    help="The pooled-data answer for multi-site health studies, while the rows stay home.",
    help_format="plaintext",
    default_parameter=Parameter(negative=()),
)
