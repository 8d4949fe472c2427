"""Real sites for tests."""

import os
from contextlib import contextmanager
from importlib.util import find_spec
from unittest.mock import patch

import polars as pl
import pytest

import unpooled as up
from unpooled.cli import main
from unpooled.site.server import SiteServer
from unpooled.site.settings import SiteFolder
from unpooled.study.rehearsal import Rehearsal
from unpooled.transports import folder

NVFLARE = pytest.param(
    "nvflare", marks=pytest.mark.skipif(not find_spec("nvflare"), reason="The nvflare extra is absent.")
)


def by_site(rows):
    frame = pl.DataFrame(rows.to_dict("list"))
    return {name: frame.filter(site=name).drop("site") for name in sorted(set(rows.site))}


class Bench(Rehearsal):
    """Sites that answer in this process, with every message kept. `meddle` may change a reply on its way."""

    def __init__(self, place, rows, policy="open_exploration = true"):
        super().__init__(place, by_site(rows), "folder", policy)
        self.federation.write_text(self.federation.read_text().replace("wait = 120", ""))
        self._start_stations()

    @classmethod
    def reopened(cls, place):
        """The deployment that an earlier bench left in a folder."""
        bench = cls.__new__(cls)
        bench.federation = place / "study" / "federation.toml"
        bench.folders = {each.parent.name: SiteFolder(each) for each in sorted(place.glob("*/site.toml"))}
        bench._start_stations()
        return bench

    def _start_stations(self):
        self.servers = {name: SiteServer(home.config) for name, home in self.folders.items()}
        self.requests, self.replies = [], []
        self.meddle = lambda site, reply: reply

    @contextmanager
    def connected(self, **options):
        def trip(_, request, sites):
            self.requests.append(request)
            self.replies.append({site: self.servers[site].handle(request) for site in sites})
            return {site: self.meddle(site, reply) for site, reply in self.replies[-1].items()}

        with patch.object(folder.FolderCarrier, "trip", trip), patch.object(folder.FolderCarrier, "reject"):
            yield up.connect(self.federation, **options)

    def glm(self, formula="binomial ~ age + sex", family="binomial", fresh=False, **options):
        with self.connected(fresh=fresh) as federation:
            return up.glm(federation, formula, family, **options)

    def data(self, site):
        return self.folders[site].settings().data.path

    def edit(self, site, old, new):
        config = self.folders[site].config
        assert old in config.read_text()
        config.write_text(config.read_text().replace(old, new))

    def site_command(self, site, *arguments):
        return main(["site", *map(os.fspath, arguments), "--config", str(self.folders[site].config)])
