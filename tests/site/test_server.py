"""A site stays in control: approvals, its policy, its log, and messages that can't be trusted."""

import os
import re
import shutil
import sqlite3
import struct
from contextlib import closing

import numpy as np
import polars as pl
import pytest
from msgspec.structs import replace

import unpooled as up
from tests.deployments import Bench
from unpooled.engine.encoding import decode, encode
from unpooled.formula.expressions import Column, Constant, call
from unpooled.privacy import ring
from unpooled.privacy.keys import PrivateKey
from unpooled.queries.setup import Describe
from unpooled.site.server import Released, SiteServer
from unpooled.transports.carrier import MAX_MESSAGE
from unpooled.transports.messages import Message, Reply, Request
from unpooled.transports.network import open_connection


@pytest.fixture
def bench(patients, tmp_path):
    return Bench(tmp_path, patients)


def expected(rows, formula="binomial ~ age + sex"):
    return pytest.approx(up.glm(up.Federation.from_frame(rows), formula, "binomial").params.to_dict())


class Analyst:
    """The analyst's key, for reading and writing messages by hand."""

    def __init__(self, bench):
        self.bench, self.remote = bench, open_connection(bench.federation, fresh=False)
        self.roster = self.remote.network

    def read(self, reply):
        body = Message(reply).open(self.roster.sites, self.roster.fingerprint, "analyst", self.remote.key)
        return decode(body, Reply)

    def request(self, place):
        key, message = self.bench.folders["lyon"].key(), Message(self.bench.requests[place])
        return decode(message.open(self.roster.analysts, self.roster.fingerprint, "lyon", key), Request)

    def seal(self, request, key=None):
        key = key or self.remote.key
        return Message.seal(encode(request), "analyst", key, self.roster.fingerprint, self.roster.sites).raw

    def refusal(self, raw):
        reply = self.read(self.bench.servers["lyon"].handle(raw))
        assert not reply.masked
        return reply.refusal.text


def test_nothing_is_answered_until_its_scope_is_approved(patients, tmp_path, capsys):
    bench = Bench(tmp_path, patients, policy="max_runs = 2")

    def approve(**options):
        with pytest.raises(up.PolicyError, match="site approve") as refusal:
            bench.glm(**options)
        scope = re.search(r"scope (\w{8})", str(refusal.value))[1]
        assert [bench.site_command(site, "approve", scope) for site in bench.folders] == [0, 0, 0]
        return scope

    scope = approve(where="age > 40")
    shown = capsys.readouterr().out
    assert all(part in shown for part in ("binomial ~ age + sex", "age, sex, binomial", "age > 40"))
    assert bench.glm(where="age > 40").params.to_dict() == expected(patients[patients.age > 40])
    with pytest.raises(up.PolicyError, match="rule approval"):
        bench.glm(where="age > 41")
    bench.glm(where="age > 40", fresh=True)
    with pytest.raises(up.PolicyError, match="rule max_runs"):
        bench.glm(where="age > 40", fresh=True)
    approve(where="age > 40")
    assert bench.site_command("oslo", "revoke", scope) == 0
    with pytest.raises(up.PolicyError, match="Site 'oslo' refuses, under its rule approval"):
        bench.glm(where="age > 40")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('columns = ["age", "binomial"] #', "does not offer 'sex', under its rule columns"),
        ('columns = { other = ["age", "sex", "binomial"] } #', "does not offer 'age'"),
        ("max_rounds = 2\ncolumns =", "under its rule max_rounds"),
        ("min_cel = 1\ncolumns =", "'oslo' could not answer"),
    ],
)
def test_an_edit_to_the_policy_holds_at_once(bench, line, message):
    bench.glm("poisson ~ age", "poisson")
    bench.edit("oslo", "columns =", line)
    with pytest.raises(up.UnpooledError, match=message):
        bench.glm()


def test_renames_and_recodes_harmonise_a_site(bench, patients):
    local = pl.read_parquet(bench.data("oslo")).rename({"age": "ALDER"})
    local.with_columns(pl.col("sex").replace_strict({"M": 1, "F": 2})).write_parquet(bench.data("oslo"))
    with pytest.raises(up.DataError, match="'oslo' has no column 'age'"):
        bench.glm()
    bench.edit("oslo", "# renames = { AGE_YEARS", "renames = { ALDER")
    with pytest.raises(up.DataError, match=r"'sex' holds numbers at 'oslo', but text at 'lyon', 'rome'"):
        bench.glm()
    bench.edit("oslo", '# recodes = { sex = { 1 = "M"', 'recodes = { sex = { 1 = "m"')
    with pytest.raises(up.DataError, match="letter case"):
        bench.glm(fresh=True)
    bench.edit("oslo", '1 = "m"', '1 = "M"')
    assert bench.glm(fresh=True).params.to_dict() == expected(patients)


def test_data_that_change_midway_stop_the_run(bench, patients):
    def change(number):
        if number == 3:
            pl.read_parquet(bench.data("rome"))[1:].write_parquet(bench.data("rome"))

    with up.progress(change), pytest.raises(up.DataError, match="site 'rome' changed in the middle"):
        bench.glm()
    assert bench.glm().params.to_dict() == expected(patients.drop((patients.site == "rome").idxmax()))


def test_a_request_has_one_answer_for_ever(bench):
    bench.glm()
    analyst = Analyst(bench)
    pl.read_parquet(bench.data("lyon"))[1:].write_parquet(bench.data("lyon"))
    assert SiteServer(bench.folders["lyon"].config).handle(bench.requests[2]) == bench.replies[2]["lyon"]
    assert "other content" in analyst.refusal(analyst.seal(replace(analyst.request(3), number=3)))


def test_of_two_drafts_only_the_first_leaves(bench):
    bench.glm()
    analyst, lyon = Analyst(bench), bench.servers["lyon"]
    request = analyst.seal(replace(analyst.request(0), run="0" * 32))
    first, second = lyon.draft(request), lyon.draft(request)
    assert lyon.release(first) == lyon.release(second) == first.reply


def flipped(raw):
    return raw[:-9] + bytes([raw[-9] ^ 1]) + raw[-8:]


def test_requests_that_cannot_be_trusted_are_refused(bench):
    bench.glm()
    analyst, good = Analyst(bench), bench.requests[0]
    request = replace(analyst.request(0), run="0" * 32)
    sample = request.scope.row_filter
    outside = Describe(sample, call(">", Column("age"), Constant(90.0)))
    narrowed = Describe(replace(sample, where=outside.expression), Column("age"))
    for raw, message in [
        (good[:-5], "cut short"),
        (b"", "cut short"),
        (flipped(good), "altered"),
        (good.replace(b"message 2\n", b"message 3\n"), "format 3"),
        (good + bytes(MAX_MESSAGE), "over the limit"),
        (analyst.seal(request, PrivateKey(os.urandom(64))), "key that the roster lacks"),
        (bench.replies[0]["oslo"], "key that the roster lacks"),
        (analyst.seal(replace(request, queries=({"type": "Maximum"},))), "no site can be asked"),
        (analyst.seal(replace(request, queries=(outside,))), "scope does not allow the term"),
        (analyst.seal(replace(request, queries=(narrowed,))), "differ from the scope's"),
        (
            analyst.seal(replace(request, scope=replace(request.scope, roster=("lyon", "x")))),
            "not the roster's",
        ),
        (analyst.seal(replace(request, number=101)), "100 rounds"),
    ]:
        assert message in analyst.refusal(raw)


@pytest.mark.parametrize(
    ("meddle", "message"),
    [
        (lambda bench, reply: reply[:100], "cut short"),
        (lambda bench, reply: flipped(reply), "altered"),
        (lambda bench, reply: bench.replies[0]["oslo"], "answers another request"),
        (lambda bench, reply: bench.replies[-1]["lyon"], "reply of 'lyon'"),
        (lambda bench, reply: reply.replace(b"message 2\n", b"message 7\n"), "format 7"),
    ],
)
def test_a_spoilt_reply_is_named_and_the_run_resumes(bench, patients, meddle, message):
    bench.meddle = lambda site, reply: meddle(bench, reply) if site == "oslo" and bench.replies[2:] else reply
    with pytest.raises(up.TransportError, match=f"site 'oslo'.*{message}"):
        bench.glm()
    bench.meddle = lambda site, reply: reply
    assert bench.glm().params.to_dict() == expected(patients)
    assert bench.requests[3] == bench.requests[2]


def test_a_roster_with_a_swapped_key_is_not_used(bench, capsys):
    stranger, oslo = PrivateKey(os.urandom(64)).public, bench.folders["oslo"].key().public
    fingerprint = Analyst(bench).roster.fingerprint
    for kit in (bench.federation.parent / "kits/analyst", *(home.kit() for home in bench.folders.values())):
        (kit / "roster.toml").write_text((kit / "roster.toml").read_text().replace(oslo, stranger))
    with pytest.raises(up.TransportError, match="different rosters"):
        bench.glm()
    assert bench.site_command("oslo", "trust", "--fingerprint", fingerprint) == 2
    assert bench.site_command("lyon", "trust", "--fingerprint", fingerprint) == 2
    assert re.search("this site's key.*another fingerprint", capsys.readouterr().err, re.S)


def test_a_reply_is_the_logged_sums_under_masks(bench, patients):
    bench.glm()
    analyst = Analyst(bench)
    seen = ring.to_floats(ring.from_bytes(analyst.read(bench.replies[0]["lyon"]).masked).astype(np.int64))
    with bench.folders["lyon"].log() as log:
        entry = log.latest("answered", round=1)
    own = np.concatenate([each.answer.numbers for each in decode(entry.sums, list[Released])])
    assert entry.reply == bench.replies[0]["lyon"]
    assert np.isclose(own, patients.age[patients.site == "lyon"].sum()).any()
    assert np.abs(seen).min() > 1e25


def test_fewer_than_three_sites_are_told_what_masks_cannot_hide(bench):
    bench.federation.write_text(bench.federation.read_text() + 'sites = ["lyon", "oslo"]')
    with pytest.warns(up.UnpooledWarning, match="With two sites"):
        assert bench.glm().n_sites == 2


def test_planted_values_never_leave(patients, tmp_path):
    numbers, words = [123.456789, 98765.4321], ["Zebulon", "Quixote", "Xanadu"]
    rows = patients.assign(note=patients.dose.astype(str), name=words[2] + patients.index.astype(str))
    rows.loc[0, ["site", "age", "dose", "stage", "note"]] = ["oslo", *numbers, *words[:2]]
    bench = Bench(tmp_path, rows)
    calls = [
        lambda f: up.glm(f, "gaussian ~ age + dose + sex"),
        lambda f: up.glm(f, "gaussian ~ bs(dose, df=4) + poly(age, 2)", cluster="name"),
        lambda f: up.glm(f, "gaussian ~ stage"),
        lambda f: up.glm(f, "gaussian ~ name"),
        lambda f: up.glm(f, "gaussian ~ note"),
        lambda f: up.glm(f, "gaussian ~ C(dose)"),
        lambda f: up.glm(f, "note ~ age"),
        lambda f: up.glm(f, "dose ~ age", "binomial"),
        lambda f: up.glm(f, "gaussian ~ log(100 - age)"),
        lambda f: up.glm(f, "gaussian ~ C(stage, levels=['I', 'II', 'III', 'IV'])"),
        lambda f: up.glm(f, "gaussian ~ dose", where="SITE == 'oslo'"),
        lambda f: up.ate(f, "gaussian", "treated", "age + dose + stage"),
        lambda f: up.ate(f, "dose", "treated", "age", strategy="meta"),
        lambda f: up.ate(f, "gaussian", "stage", "age", treated="I"),
        lambda f: up.ate(f, "gaussian", "dose"),
    ]
    told = []

    def run(call):
        with bench.connected(fresh=True) as federation:
            try:
                told.append(str(call(federation).to_dict()))
            except up.UnpooledError as error:
                told.append(str(error))

    for each in calls:
        run(each)
    # Without its header, a file's first patient would pass for the names of its columns.
    (headless := tmp_path / "headless.csv").write_text(rows.to_csv(header=False))
    bench.edit("oslo", bench.data("oslo"), str(headless))
    run(calls[0])
    assert "has no column" in told[-1]

    analyst = Analyst(bench)
    replies = [analyst.read(reply) for round_ in bench.replies for reply in round_.values()]
    left = b"".join([*map(encode, replies), *(text.encode() for text in told)])
    planted = [text.encode() for text in (*words, *(str(number)[:7] for number in numbers), str(tmp_path))]
    planted += [struct.pack(order, number) for number in numbers for order in ("<d", ">d")]
    assert sum(bool(reply.masked) for reply in replies) > 50
    assert [each for each in planted if each in left] == []
    with bench.folders["oslo"].log() as log:
        answered = [entry for entry in log.verified() if entry.sums]
    # Nothing about Oslo alone may sum the planted row's dose or stage, which rule their columns there.
    for entry in answered:
        queries = [each for each in decode(entry.request, Request).queries if each.row_filter.covers("oslo")]
        for query, released in zip(queries, decode(entry.sums, list[Released]), strict=True):
            if released.alone and released.kind not in ("Overlap", "Propensities", "SiteResiduals"):
                assert not re.search(b"dose|stage", encode(replace(query, row_filter=None)))


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("UPDATE log SET reply = x'00' WHERE number = 4", "breaks at entry 4"),
        ("DELETE FROM log WHERE number = 3", "breaks at entry 3"),
        ("DELETE FROM log WHERE number > 4", "cut back"),
        ("PRAGMA user_version = 9", "has format 9"),
    ],
)
def test_the_audit_finds_a_changed_log(bench, capsys, statement, message):
    bench.glm()
    assert bench.site_command("lyon", "audit") == 0
    head = capsys.readouterr().out.split()[-1]
    assert bench.site_command("lyon", "audit", "3", "--numbers", "--expect", head) == 0
    assert re.search(
        "the total of up to 3 sites.*levels: F, M.*Describe total", capsys.readouterr().out, re.S
    )
    with closing(sqlite3.connect(bench.folders["lyon"].config.parent / "private/log.sqlite")) as log, log:
        log.execute(statement)
    assert bench.site_command("lyon", "audit", "--expect", head) == 2
    assert message in capsys.readouterr().err


def test_a_site_without_its_log_does_not_start(bench, tmp_path):
    copy = shutil.copytree(
        bench.folders["lyon"].config.parent, tmp_path / "copy", ignore=shutil.ignore_patterns("log.*")
    )
    with pytest.raises(up.StorageError, match="is missing"):
        SiteServer(copy / "site.toml")


def test_a_journal_tolerates_rounding_and_nothing_more(bench, patients, monkeypatch):
    from unpooled.estimation import fitting

    first, solve = bench.glm().params, fitting.solve
    monkeypatch.setattr(fitting, "solve", lambda *arguments: solve(*arguments) * (1 + 1e-13))
    with pytest.warns(up.UnpooledWarning, match="replayed"):
        assert bench.glm().params.to_dict() == pytest.approx(first.to_dict(), rel=1e-9)
    assert len(bench.requests) == len(set(bench.requests))
    monkeypatch.setattr(fitting, "solve", lambda *arguments: solve(*arguments) * 1.01)
    with pytest.raises(up.StorageError, match="fresh=True"):
        bench.glm()
    with closing(sqlite3.connect(bench.federation.parent / "journal.sqlite")) as journal:
        journal.execute("PRAGMA user_version = 2")
    with pytest.raises(up.StorageError, match="has format 2"):
        bench.glm()
