import csv
import pickle
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure

import unpooled as up
from tests.deployments import Bench
from unpooled.cli import main
from unpooled.report.blocks import Section, Table
from unpooled.report.document import Report
from unpooled.report.scales import RISK_DIFFERENCE, Scale

EFFECT = {"outcome": "binomial", "treatment": "treated", "covariates": "age + sex + C(grade)"}
NASTY = ["<script>alert(1)</script>", "=1+1", r"$\x$"]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.addresses = set(), [], []
        self.feed(html)
        self.text = " ".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.texts.append(data)


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


@pytest.fixture
def federation(patients):
    return up.Federation.from_frame(patients, site="site")


def test_an_effects_report_holds_its_numbers_and_nothing_from_outside(patients, tmp_path):
    patients.loc[patients.index[::50], "age"] = np.nan
    federation = up.Federation.from_frame(patients, site="site")
    result = up.ate(federation, **EFFECT, where="dose > 2")
    report = result.report(tmp_path / "out.html", labels={"age": "Age, years"})
    page, tables = Page((tmp_path / "out.html").read_text("utf-8")), report.tables

    low, high = (f"{100 * end:.1f}" for end in result.conf_int())
    assert (
        f"risk difference of {100 * result.estimate:.1f} percentage points (95% CI {low} to {high})"
        in page.text
    )
    assert page.text.index("risk difference of") < page.text.index("Baseline characteristics")
    eligible = patients[patients.dose > 2]
    for stage in (
        "900 records",
        f"Not eligible: {900 - len(eligible)}",
        f"{eligible.age.count()} patients at 3 sites",
    ):
        assert stage in page.texts
    age = tables["baseline"].set_index("Characteristic").loc["Age, years, mean (SD)"]
    assert age["Treated"].startswith(f"{eligible.age[eligible.treated == 1].mean():.1f}")

    forest = tables["forest-table"].set_index("name").estimate
    lyon = up.ate(up.Federation.from_frame(patients[patients.site == "lyon"]), **EFFECT, where="dose > 2")
    assert forest["lyon"] == pytest.approx(lyon.estimate, abs=2e-3)
    assert forest["Meta-analysis of 3 sites"] == pytest.approx(
        up.ate(federation, **EFFECT, where="dose > 2", strategy="meta").estimate
    )
    assert forest["Federated, as reported"] == result.estimate
    assert len(tables["target"]) == 21
    assert tables["checks"].set_index("Topic").Status["Confounding"] == "Assumed"
    assert "on one computer that held all of the records" in page.text
    assert all(address.startswith("#") for address in page.addresses)
    assert not page.tags & {"script", "link", "img", "iframe"}
    assert all(isinstance(figure, Figure) for figure in report.figures.values())


def test_names_that_look_like_code_stay_text(patients, tmp_path, capsys):
    rows = patients.assign(
        site=patients.site.map(dict(zip(["lyon", "oslo", "rome"], NASTY, strict=True))),
        stage=patients.stage.map(dict(zip(["I", "II", "III", "IV"], [*NASTY, "\x1b[2Jx"], strict=True))),
    ).rename(columns=dict(zip(["age", "dose", "weight"], NASTY, strict=True)))
    rows.to_csv(tmp_path / "rows.csv", index=False)
    covariates = " + ".join(["stage", *(f"`{name}`" for name in NASTY)])
    options = [
        "--outcome",
        "binomial",
        "--treatment",
        "treated",
        "--covariates",
        covariates,
        "--estimand",
        "overlap",
    ]
    paths = ["--report", str(tmp_path / "out.html"), "--export", str(tmp_path / "out")]
    assert main(["ate", str(tmp_path / "rows.csv"), "--site", "site", *options, *paths]) == 0

    terminal, page = "".join(capsys.readouterr()), Page((tmp_path / "out.html").read_text("utf-8"))
    assert "script" not in page.tags
    assert "\x1b" not in terminal + page.text
    for name in NASTY:
        assert name in terminal
        assert name in page.texts
        for figure in ("forest", "balance", "overlap-by-site"):
            assert name in [*ElementTree.parse(tmp_path / f"out/{figure}.svg").getroot().itertext()]
    cells = [cell for path in (tmp_path / "out").glob("*.csv") for row in read_csv(path) for cell in row]
    assert "'=1+1" in cells
    assert not [cell for cell in cells if re.match(r"[=+@]|-(?![\d.e-]+$)", cell)]


@given(st.sampled_from(["", "=", " +", "\t@", "-", "<b>"]), st.text())
def test_no_text_becomes_a_formula_or_a_tag(tmp_path_factory, start, rest):
    def report(text):
        return Report(text, text, [Section("s", "S", [Table("t", text, [text], [[text], [-1.5]])])])

    report(start + rest).export(folder := tmp_path_factory.mktemp("export"))
    *cells, (number,) = read_csv(folder / "t.csv")
    assert float(number) == -1.5
    assert not any(re.match(r"\s*([=+@]|-(?![\d.]+$))", cell) for (cell,) in cells)
    assert Page(report(start + rest).html).tags == Page(report("").html).tags


@given(st.floats(-1, 1), st.floats(1e-6, 1))
def test_a_printed_interval_is_close_and_keeps_its_side_of_no_effect(estimate, error):
    ends = [estimate - 2 * error, estimate + 2 * error]
    for scale in (RISK_DIFFERENCE, Scale("")):
        _, *printed = (
            float(each.replace(",", "")) / scale.factor
            for each in scale.parts({"estimate": estimate, "ci": ends})
        )
        assert printed == pytest.approx(ends, abs=0.2001 * error)
        assert all(
            np.sign(shown) == np.sign(end)
            for shown, end in zip(printed, ends, strict=True)
            if abs(end) > 0.01 * error
        )


def test_a_report_replaces_only_an_earlier_report(federation, tmp_path):
    report = up.glm(federation, "gaussian ~ age").report()
    for name in ("rows.csv", "notes.html"):
        (tmp_path / name).write_text("mine")
        with pytest.raises(up.InputError, match=name):
            report.save(tmp_path / name)
    with pytest.raises(up.InputError, match="no report wrote"):
        report.export(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine", "mine"]
    for _ in range(2):
        report.save(tmp_path / "out.html")
        report.export(tmp_path / "out")
    assert (tmp_path / "out.html").read_text("utf-8") == up.glm(federation, "gaussian ~ age").report().html


def test_real_sites_are_asked_for_nothing_more_and_the_account_matches_their_logs(patients, tmp_path):
    bench = Bench(tmp_path, patients)
    with bench.connected() as federation:
        result = up.ate(federation, **EFFECT)
        report = result.report()
    assert len(bench.requests) == result.rounds
    assert "asked the sites for nothing more" in Page(report.html).text
    sent = {site: sum(len(replies[site]) for replies in bench.replies) for site in bench.folders}
    assert report.tables["site-outputs"].set_index("Site")["Bytes sent"].to_dict() == sent


def test_under_a_policy_table_one_has_the_analysed_rows_and_a_small_site_is_never_named(patients):
    patients.loc[:2, "site"] = "tiny"
    patients.loc[[10, 11], "age"] = np.nan
    result = up.ate(
        up.Federation.from_frame(patients, site="site", policy=up.Policy()), **EFFECT, where="dose < 12"
    )
    tables = result.report().tables
    assert tables["baseline"].Overall[0] == str(result.n)
    assert tables["site-outputs"].set_index("Site").iloc[:, 0]["tiny"] == "none"
    assert not [name for name, table in tables.items() if "tiny" in table.to_csv() and name != "site-outputs"]


def test_a_private_result_runs_nothing_in_the_clear(federation):
    privacy = up.Privacy(epsilon=5.0, bounds={"age": (18, 100)})
    result = up.ate(federation, "binomial", "treated", "age", privacy=privacy)
    rounds = []
    with up.progress(rounds.append):
        report = result.report()
    assert not rounds
    assert "baseline" not in report.tables
    assert result.privacy.statement in Page(report.html).text


def test_a_refused_companion_leaves_a_sentence(patients):
    patients["treated"] = (patients.site == "lyon").astype(int)
    report = up.ate(up.Federation.from_frame(patients, site="site"), **EFFECT).report()
    assert "No site can give an estimate of its own" in Page(report.html).text


def test_a_pickled_result_takes_no_rows_along(federation, patients):
    content = pickle.dumps(up.glm(federation, "gaussian ~ age"))
    assert patients.gaussian.to_numpy()[:4].tobytes() not in content
    assert patients.age.to_numpy()[:4].tobytes() not in content
    assert "coefficients" in pickle.loads(content).report().tables  # noqa: S301


ANALYSES = {
    "ratio": lambda fed: up.ate(
        fed, "binomial", "sex", ["age"], treated="M", measure="ratio", strategy="meta"
    ),
    "closer": lambda fed: up.ate(
        fed, **EFFECT, subgroups="sex", modifiers="age", sensitivity={"negative_controls": ["gamma"]}
    ),
    "overlap": lambda fed: up.overlap(fed, treatment="treated", covariates="age"),
    "trial": lambda fed: up.trial_ate(fed, "gaussian", "treated", "age"),
    "glm": lambda fed: up.glm(fed, "binomial ~ age + stage", "binomial"),
    "cox": lambda fed: up.cox(fed, "age + sex", "days", "binomial"),
    "curves": lambda fed: up.kaplan_meier(fed, "days", "binomial", by="sex"),
    "log rank": lambda fed: up.log_rank(fed, "days", "binomial", by="sex"),
    "survival": lambda fed: up.survival_effect(
        fed, time="days", event="binomial", treatment="treated", covariates="age", horizon=2.5
    ),
    "describe": lambda fed: up.describe(fed, ["age", "sex"], by="treated"),
    "count": lambda fed: up.count(fed, privacy=up.Privacy(epsilon=1.0)),
    "check": up.check,
    "model": lambda fed: up.train(fed, "binomial ~ age"),
    "evaluation": lambda fed: up.evaluate(up.glm(fed, "binomial ~ age", "binomial"), fed),
}


@pytest.mark.parametrize("name", ANALYSES)
def test_every_result_has_a_report_and_shows_in_a_notebook(federation, name):
    result = ANALYSES[name](federation)
    rounds = []
    with up.progress(rounds.append):
        assert "table" in Page(result._repr_html_()).tags
    assert not rounds
    text = Page(result.report().html).text
    assert "3 sites" in text
    assert not re.search(r"\b(nan|inf)\b|None\b(?! was)", text)
