"""The exchange folder as people use it, from the first command to the result."""

import json
import re
import shutil
from pathlib import Path

import pytest

import unpooled as up
from unpooled.cli import main
from unpooled.simulation.designs import design_a, design_b
from unpooled.simulation.hard_cases import discrete, tiny_sites


def test_a_study_by_hand_in_three_exchanges(patients, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    sites = ["lyon", "oslo", "rome"]

    def run(line, status=0):
        assert main(line.split()) == status
        return "".join(capsys.readouterr())

    run("network init study --study stroke --name lead")
    for name in sites:
        patients[patients.site == name].to_csv(f"{name}.csv")
        line = run(f"site init {name} --name {name} --data {name}.csv --columns age,binomial").splitlines()[0]
        Path("study/network.toml").write_text(f"{Path('study/network.toml').read_text()}{line}\n")
    fingerprint = re.search(r"Fingerprint: (\S+)", run("network provision study/network.toml"))[1]
    assert "exists" in run("network provision study/network.toml", 2)
    assert "already holds" in run("site init lyon --name lyon --data lyon.csv --columns age", 2)

    analysis = (
        "glm --federation study/federation.toml --formula binomial~age --family binomial --quick --json"
    )
    assert "Waiting for 'lyon', 'oslo', 'rome'" in run(analysis, 3)
    for name in sites:
        config = f"--config {name}/site.toml"
        shutil.copytree(f"study/kits/{name}", f"{name}/kit")
        assert "numbers" in run(f"site check {config}")
        run(f"site trust --fingerprint {fingerprint} {config}")
        scope = re.search(r"Scope (\w+)", run(f"site answer study/exchange --yes {config}", 2))[1]
        run(f"site approve {scope} {config}")

    monkeypatch.setattr("builtins.input", lambda _: "no")
    assert "the total of up to 3 sites" in run("site answer study/exchange --config lyon/site.toml")
    assert not list(tmp_path.rglob("*.reply"))
    monkeypatch.setattr("builtins.input", lambda _: "y")
    for _ in range(3):
        for name in sites:
            assert f"Waiting for '{name}'" in run(analysis, 3)
            assert "Wrote" in run(f"site answer study/exchange/{name} --config {name}/site.toml")
    ours, _ = json.JSONDecoder().raw_decode(run(analysis))
    full = up.glm(up.Federation.from_frame(patients), "binomial ~ age", "binomial")
    assert [term["estimate"] for term in ours["terms"]] == pytest.approx(full.params.tolist(), rel=1e-3)
    assert (ours["rounds"], len(list(tmp_path.rglob("*.reply")))) == (3, 9)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gaussian", {}),
        ("binomial", {"cov": "robust"}),
        ("binomial", {"link": "probit", "weights": "weight", "penalty": 0.01}),
        ("poisson", {"cluster": "ward", "offset": "log(days)"}),
        ("gamma", {"link": "log"}),
    ],
)
@pytest.mark.parametrize("site", ["site", "ward"])
def test_a_quick_regression_is_nearer_than_its_last_step(patients, family, options, site):
    federation = up.Federation.from_frame(patients, site, policy=up.Policy())
    formula = f"{family} ~ age + sex + stage + bs(dose, knots=[4], lower_bound=0, upper_bound=15)"
    quick, full = (up.glm(federation, formula, family, quick=each, **options) for each in (True, False))
    quick_params, quick_errors = quick.params[full.params.index], quick.bse[full.params.index]
    assert quick.rounds <= 3
    assert ((quick_params - full.params) / full.bse).abs().max() <= quick.last_step / 2 + 1e-9
    assert quick_errors.tolist() == pytest.approx(full.bse.tolist(), rel=0.02 + quick.last_step / 10)


@pytest.mark.parametrize(
    ("study", "options"),
    [
        (design_a("none", 0), {}),
        (design_a("poor", 0), {"weights": "density", "estimator": "ipw"}),
        (design_a("good", 0), {"strategy": "meta"}),
        (design_a("good", 0, intercepts=(-2, 0, 2)), {}),
        (design_b("none", 0), {}),
        (design_b("good", 0), {"weights": "shared", "estimand": "att"}),
        (discrete(0, binary=True), {"measure": "ratio"}),
        (discrete(0), {"propensity": 0.5}),
        (tiny_sites(0, 0.8), {}),
    ],
)
def test_a_quick_effect_is_near_the_full_one(study, options):
    federation = up.Federation.from_frame(study.rows, "site", policy=up.Policy())
    quick, full = (
        up.ate(federation, "y", "treated", study.covariates, quick=each, **options) for each in (True, False)
    )
    assert quick.rounds <= 3
    assert "stopped early" in quick.warnings[-1]
    alike = full.site_effects[quick.site_effects["chosen"]] or full.to_dict()
    assert quick.estimate == pytest.approx(alike["estimate"], abs=0.25 * full.std_error)
    assert quick.std_error == pytest.approx(full.std_error, rel=0.2)


@pytest.mark.parametrize("term", ["bs(age, df=4)", "scale(age)", "poly(age, 2)"])
def test_quick_refuses_at_once_what_needs_another_round(patients, term):
    with pytest.raises(up.InputError, match="no round to spare"):
        up.glm(up.Federation.from_frame(patients), f"gaussian ~ {term}", quick=True)
