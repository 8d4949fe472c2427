"""What a site checks for itself, and what its approval screen says."""

import pytest
from msgspec.structs import replace

import unpooled as up
from tests.deployments import Bench
from tests.site.test_server import Analyst
from unpooled.engine.encoding import decode, tag_of
from unpooled.engine.shapes import Names, Own, leaves
from unpooled.numerics.draws import keys_of
from unpooled.queries.closed_list import QUERIES
from unpooled.queries.learning.training import ClientSampling
from unpooled.report.disclosure import describe_scope
from unpooled.site.server import Released


def answered(bench, site="oslo"):
    with bench.folders[site].log() as log:
        return [entry for entry in log.verified() if entry.kind == "answered"]


def screen(entry):
    return " ".join(describe_scope(entry).split())


@pytest.mark.parametrize(
    "always", ["not is_missing(age)", "coalesce(age, 0) > 0", "ifelse(is_missing(age), 0, 1) == 1"]
)
def test_a_test_for_gaps_does_not_hide_a_site_from_its_own_rules(patients, tmp_path, always):
    bench = Bench(tmp_path, patients)
    with pytest.raises(up.PolicyError, match="'oslo' refuses a histogram of itself alone"):
        bench.glm("binomial ~ bs(age, df=4)", where=f"SITE == 'oslo' and {always}")
    assert "With one site" in screen(answered(bench)[-1])
    bench.glm(where=always)
    assert "Warning" not in screen(answered(bench)[-1])


@pytest.mark.parametrize(
    "where", ["ifelse(is_missing(age), 0, SITE == 'oslo')", "ifelse(SITE == 'oslo', age > 0, 0)"]
)
def test_a_choice_of_branches_does_not_hide_a_site_from_its_own_rules(patients, tmp_path, where):
    with pytest.raises(up.PolicyError, match="'oslo' refuses a histogram of itself alone"):
        Bench(tmp_path, patients).glm("binomial ~ bs(age, df=4)", where=where)


def test_a_site_refuses_a_private_request_that_too_few_sites_would_add_noise_to(patients, tmp_path):
    bench = Bench(tmp_path, patients)
    with bench.connected() as sites:
        up.count(sites, privacy=up.Privacy(1.0))
    analyst = Analyst(bench)
    request, keys = analyst.request(-1), keys_of(["lyon", "oslo", "rome"])
    turnouts = (ClientSampling(1.0, (0.5, 0.5), seed) for seed in range(99))
    alone = next(each for each in turnouts if each.stays(keys).sum() == 1)
    queries = tuple(replace(each, client_sampling=alone) for each in request.queries)
    refusal = analyst.refusal(analyst.seal(replace(request, run="a" * 32, number=1, queries=queries)))
    assert "noise would fall short" in refusal


CALLS = {
    "describe": (lambda sites: up.describe(sites, ["age", "sex"], by="treated"), "mean and spread"),
    "check": (lambda sites: up.check(sites), "its share missing"),
    "ate": (lambda sites: up.ate(sites, "gaussian", "treated", "age + sex"), "outcomes less predictions"),
    "trials": (lambda sites: up.trial_ate(sites, "gaussian", "treated", "age", "meta-sw"), "own estimate"),
    "fixed effects": (lambda sites: up.glm(sites, "gaussian ~ age + SITE"), "own sums of every term"),
}


@pytest.mark.parametrize(("call", "words"), CALLS.values(), ids=CALLS)
def test_the_screen_names_all_that_leaves_about_a_site_alone(patients, tmp_path, call, words):
    bench, kinds = Bench(tmp_path, patients), {tag_of(each): each for each in QUERIES}
    with bench.connected() as sites:
        call(sites)
    for entry in answered(bench):
        told = screen(entry).partition("Site alone")[2]
        for each in decode(entry.sums, list[Released]):
            if any(isinstance(part, Own | Names) for _, part in leaves(each.answer.shape)):
                assert kinds[each.kind].releases.own_words and kinds[each.kind].releases.own_words in told
    assert words in told


def test_a_gap_in_a_column_that_rows_need_does_not_hide_that_a_site_is_alone(patients):
    sites = up.Federation.from_frame(patients, "site", policy=up.Policy())
    with pytest.raises(up.PolicyError, match="histogram of itself alone"):
        up.glm(sites, "gaussian ~ bs(age, df=4)", where="SITE == 'rome' or is_missing(age)")
