"""A site's folder: its site.toml, its key and its log."""

from dataclasses import dataclass
from pathlib import Path

from unpooled.data.reading import Reading
from unpooled.disclosure.policy import Policy
from unpooled.errors import InputError, StorageError
from unpooled.privacy.keys import PrivateKey
from unpooled.site.log import Entry, Log
from unpooled.storage import Settings, read_settings, toml
from unpooled.transports.roster import check_name

_TEMPLATE = """format = 1
name = "{name}"
kit = "kit"

[data]
path = {data}
# renames = {{ AGE_YEARS = "age" }}
# missing_codes = {{ age = [-1] }}
# recodes = {{ sex = {{ 1 = "M", 2 = "F" }} }}
# derive = {{ stay = "days(admitted, discharged)" }}
# keep = "consent == 'yes'"

[policy]
# The columns that analysts may use, by their names in the study.
columns = {columns}
"""


class Data(Reading, frozen=True, kw_only=True):
    """A file's `path`, or a database's `url` and a `query`, and how to read the rows."""

    path: str = ""
    url: str = ""
    query: str = ""
    password_env: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.path) == bool(self.url) or bool(self.url) != bool(self.query):
            raise ValueError("Its [data] must have a path, or else a url and a query")
        if self.sites:
            raise ValueError("Its [data] is for one site, and so has no sites")


class SiteSettings(Settings, frozen=True):
    """A site.toml. Paths start from its folder."""

    name: str
    data: Data
    policy: Policy
    kit: str = "kit"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.policy.columns is None:
            raise ValueError("Its [policy] must list the columns that analysts may use")


@dataclass(frozen=True)
class SiteFolder:
    """A site's folder, found from `config`, the path of its site.toml."""

    config: Path

    @classmethod
    def create(cls, folder: Path, name: str, data: Path, columns: list[str]) -> "SiteFolder":
        site_folder = cls(folder / "site.toml")
        text = _TEMPLATE.format(name=check_name(name), data=toml(str(data.resolve())), columns=toml(columns))
        if site_folder.config.exists() or site_folder._private.exists():
            raise InputError(f"{str(folder)!r} already holds a site. Choose a new folder.")
        site_folder._private.mkdir(0o700, parents=True)
        key = PrivateKey.create(site_folder._private / "site.key")
        with Log(site_folder._private / "log.sqlite") as log:
            log.append(Entry("created", text=key.public))
        site_folder.config.write_text(text, "utf-8")
        return site_folder

    @property
    def _private(self) -> Path:
        return self.config.parent / "private"

    def settings(self) -> SiteSettings:
        return read_settings(self.config, SiteSettings)

    def kit(self) -> Path:
        return self.config.parent / self.settings().kit

    def key(self) -> PrivateKey:
        return PrivateKey.load(self._private / "site.key")

    def log(self) -> Log:
        """Open the log. A lost one is never remade, as the site could then reuse a mask."""
        if not self.config.exists():
            raise InputError(f"There is no {str(self.config)!r}. Go to the site's folder, or give --config.")
        if not (path := self._private / "log.sqlite").exists():
            raise StorageError(
                f"The site's log {str(path)!r} is missing. Make a site with `unpooled site init`."
            )
        return Log(path)
