"""A site's own ledger of privacy."""

import pytest
from msgspec.structs import replace

import unpooled as up
from tests.deployments import Bench
from tests.site.test_server import Analyst
from unpooled.queries.setup import CountRows
from unpooled.site.server import SiteServer


@pytest.fixture
def bench(patients, tmp_path):
    return Bench(tmp_path, patients, "open_exploration = true\nrequire_privacy = true\nepsilon = 1.6")


def count(bench, fresh=True, **options):
    with bench.connected(fresh=fresh) as federation:
        return up.count(federation, privacy=up.Privacy(**{"epsilon": 1.0, "delta": 1e-5} | options))


def test_a_site_refuses_past_its_budget_even_after_a_restart(bench, capsys):
    first = count(bench)
    assert count(bench, fresh=False).estimate == first.estimate != count(bench).estimate
    bench.servers["oslo"] = SiteServer(bench.folders["oslo"].config)
    with pytest.raises(up.PolicyError, match=r"'oslo' refuses, under its rule epsilon"):
        count(bench)
    assert count(bench, epsilon=0.3).privacy.epsilon == pytest.approx(0.3)
    assert bench.site_command("oslo", "audit") == 0
    assert "spent epsilon 1.5" in capsys.readouterr().out


def test_of_two_analyses_at_once_only_one_gets_the_last_of_the_budget(bench):
    count(bench)
    analyst = Analyst(bench)
    stations = [SiteServer(bench.folders["lyon"].config) for _ in "ab"]
    assert not analyst.request(0).queries
    drafts = [
        each.draft(analyst.seal(replace(analyst.request(1), run=name * 32, number=1)))
        for each, name in zip(stations, "ab", strict=True)
    ]
    assert [draft.kind for draft in drafts] == ["answered", "answered"]
    first, second = (analyst.read(each.release(draft)) for each, draft in zip(stations, drafts, strict=True))
    assert first.masked
    assert not second.masked
    assert "rule epsilon" in second.refusal.text


@pytest.mark.parametrize(
    ("options", "rule"),
    [({"model": "central"}, "require_privacy"), ({"honest": 3}, "colluders"), ({"epsilon": 2.0}, "epsilon")],
)
def test_a_policy_can_require_privacy_on_its_own_terms(bench, options, rule):
    with pytest.raises(up.PolicyError, match=f"rule {rule}"):
        count(bench, **options)
    with pytest.raises(up.PolicyError, match="rule require_privacy"):
        bench.glm()


def test_a_policy_can_require_the_patient_as_the_unit(bench):
    bench.edit("rome", "epsilon = 1.6", 'epsilon = 1.6\nunit = "ward"')
    with pytest.raises(up.PolicyError, match="rule unit"):
        count(bench)
    assert count(bench, unit="ward").estimate == pytest.approx(45, abs=20)


def test_one_site_s_refusal_costs_the_others_nothing(bench):
    bench.edit("rome", "epsilon = 1.6", "epsilon = 0.5")
    with pytest.raises(up.PolicyError, match="'rome' refuses"):
        count(bench)
    with bench.folders["lyon"].log() as log:
        assert log.charged() == 0


def test_a_run_is_held_to_its_scope(bench):
    count(bench)
    analyst = Analyst(bench)
    request = replace(analyst.request(1), number=1)
    (query,), other = request.queries, "c" * 32
    for changes, message in [
        ({"number": 3}, "more privacy than its scope"),
        ({"run": other, "queries": (replace(query, mu=9.0),)}, "more privacy than its scope"),
        ({"run": other, "queries": (replace(query, shares=0),)}, "fall short"),
        ({"run": other, "queries": (replace(query, mu=float("nan")),)}, "no site can be asked"),
        (
            {
                "run": other,
                "queries": (CountRows(query.row_filter),),
                "scope": replace(request.scope, kinds=("Census",)),
            },
            "private queries alone",
        ),
    ]:
        assert message in analyst.refusal(analyst.seal(replace(request, **changes)))


def test_the_coordinator_s_noise_is_drawn_once(patients, tmp_path):
    bench = Bench(tmp_path, patients)
    assert count(bench, model="central").estimate == count(bench, False, model="central").estimate != 900
