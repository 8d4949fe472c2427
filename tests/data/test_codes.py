"""Cells that look like numbers or gaps, but are codes."""

import pandas as pd
import pytest

import unpooled as up
from tests.cells import column, stored, written
from tests.deployments import Bench


def test_leading_zeros_tell_codes_apart_across_files(tmp_path):
    files = [
        written(tmp_path / "a.csv", ["389", "4280"] * 5),
        written(tmp_path / "b.csv", ["0389", "4280"] * 8),
    ]
    federation = up.Federation.from_files(files)
    counts = {"x == '0389'": 8, "x == '389'": 5, "x == 389": 13, "x < 400": 13}
    assert {where: up.glm(federation, "row ~ 1", where=where).n for where in counts} == counts
    with pytest.raises(up.DataError, match=r"'0389' at one site and '389' at another.*recodes"):
        up.glm(federation, "row ~ C(x)")
    assert "[T.389]" in str([*up.glm(federation, "row ~ C(x, levels=['0389', '389', '4280'])").params.index])
    assert stored(files, "x", missing_codes={"x": ["0389"]}).count(None) == 8
    assert stored(files, "x", recodes={"x": {"0389": "sepsis"}}).count("sepsis") == 8


def test_a_real_site_with_numbers_has_no_code_with_a_leading_zero(patients, tmp_path):
    bench = Bench(tmp_path, patients.assign(x=0, row=0))
    for site, code in (("lyon", "0389"), ("oslo", "0389"), ("rome", "389")):
        bench.edit(site, bench.data(site), str(written(tmp_path / f"{site}.csv", [code, "4280"] * 50)))
    assert bench.glm("row ~ 1", "gaussian", where="x == '0389'").n == 100


@pytest.mark.parametrize("late", ["0389", "038.9"])
def test_a_leading_zero_far_down_a_column_of_many_codes(late, tmp_path):
    cells = [f"{each}{'.1' * ('.' in late)}" for each in range(100, 900)]
    assert column(tmp_path, [*cells, late])[-1] == late


def test_sites_keep_their_leading_zeros(tmp_path):
    path = written(tmp_path / "a.csv", ["001", "002", "010"])
    assert up.Federation.from_files(path, "x", sites={"001": {"keep": "row < 9"}}).sites == (
        "001",
        "002",
        "010",
    )


def test_padded_numbers_are_still_numbers(tmp_path):
    path = written(tmp_path / "a.csv", ["007", "045", "099", "120"])
    fit = up.glm(up.Federation.from_files(path, missing_codes={"x": [99]}), "row ~ x")
    assert ([*fit.params.index], fit.n) == (["Intercept", "x"], 3)
    assert stored(path, "y", derive={"y": "x == row + 7"}) == [1, 0, 0, 0]
    assert stored(path, "x", recodes={"x": {7: "few"}})[0] == "few"
    assert column(tmp_path, ["01", "12"]) == [1, 12]


@pytest.mark.parametrize("gap", ["NA", "NaN", "-", ".", "missing", ""])
def test_a_spelling_of_missing_can_be_recoded(gap, tmp_path):
    words = [gap, "EU", "NULL", "Asia"]
    assert column(tmp_path, words, recodes={"x": {gap: "America"}}) == ["America", "EU", None, "Asia"]
    frame = up.Federation.from_frame(pd.DataFrame({"x": words, "y": 1}), recodes={"x": {gap: "America"}})
    assert up.glm(frame, "y ~ 1", where="x == 'America' or x == 'EU'").n == 2
    numbers = [gap, "NULL", *(each / 8 for each in range(400))]
    read = column(tmp_path, numbers, recodes={"x": {gap: 7}}, derive={"x": "coalesce(x, -1) + 0"})
    assert read[:4] == [7, -1, 0, 0.125]


def test_checked_is_yes(tmp_path):
    federation = up.Federation.from_files(written(tmp_path / "a.csv", ["Checked", *["Unchecked"] * 3]))
    assert up.glm(federation, "x ~ 1").params.item() == pytest.approx(0.25)
    assert up.glm(federation, "row ~ x").params.index[1] == "x[T.Checked]"
