"""Files and frames as people have them."""

import pandas as pd
import polars as pl
import pytest

import unpooled as up

FORMULA = "gaussian ~ age + sex + stage"


def params(federation):
    return up.glm(federation, FORMULA).params.to_dict()


def site_files(rows, folder, change=lambda name, part: part):
    for name, part in rows.groupby("site"):
        change(name, part).to_csv(folder / f"{name}.csv", index=False)
    return sorted(folder.glob("*.csv"))


@pytest.mark.parametrize(
    "save",
    [
        lambda rows: rows.to_csv(),
        lambda rows: "\ufeff" + rows.to_csv(index=False, lineterminator="\r\n"),
        lambda rows: rows.to_csv(index=False, sep=";"),
        lambda rows: rows.to_csv(index=False, sep="\t"),
        lambda rows: rows.to_csv(index=False, quoting=1),
        lambda rows: rows.to_csv(index=False).replace(",", " , "),
        lambda rows: "\n" + rows.to_csv(index=False) + ",,,\n\n",
    ],
)
def test_ways_of_saving_a_csv(patients, tmp_path, save):
    (path := tmp_path / "all [1].csv").write_bytes(save(patients).encode())
    expected = params(up.Federation.from_frame(patients, "site"))
    assert params(up.Federation.from_files([path], "site")) == pytest.approx(expected)


def test_a_file_a_site_parquet_and_polars_agree(patients, tmp_path):
    frame = pl.DataFrame(patients.to_dict("list"))
    frame.write_parquet(tmp_path / "all.parquet")
    for federation in (
        up.Federation.from_files(site_files(patients, tmp_path)),
        up.Federation.from_files(tmp_path / "all.parquet", "site"),
        up.Federation.from_frame(frame, "site"),
    ):
        assert federation.sites == ("lyon", "oslo", "rome")
        assert params(federation) == pytest.approx(params(up.Federation.from_frame(patients)))


@pytest.mark.parametrize("spell", [lambda age: f"{age // 10:.0f},5", lambda age: f"{age:.0f} years"])
def test_numbers_with_commas_or_units_are_not_taken_for_categories(patients, spell):
    with pytest.raises(up.DataError, match="commas or units"):
        params(up.Federation.from_frame(patients.assign(age=patients.age.map(spell))))


def test_codes_that_spell_one_number_stay_apart(patients, tmp_path):
    rows = patients.replace({"stage": {"I": "250.1", "II": "250.10", "III": "042", "IV": "42"}})
    rows.replace({"site": {"lyon": "1.1", "oslo": "1.10"}}).to_csv(path := tmp_path / "all.csv")
    federation = up.Federation.from_files(path, "site")
    assert len(federation.sites) == 3
    assert len(up.glm(federation, "gaussian ~ C(stage)").params) == 4
    assert up.glm(federation, "gaussian ~ 1", where="stage == '250.10'").n == (patients.stage == "II").sum()


def test_single_precision_numbers_equal_their_decimals(patients):
    rows = patients.assign(x=pd.Series([0.1, 0.7, 99.9] * 300, dtype="float32"))
    for frame in (rows, pl.DataFrame({"x": rows.x.to_numpy(), "gaussian": rows.gaussian.to_numpy()})):
        federation = up.Federation.from_frame(frame, missing_codes={"x": [99.9]})
        assert up.glm(federation, "gaussian ~ 1", where="x >= 0.7").n == 300


def test_none_is_a_level_and_declared_codes_are_missing(patients, tmp_path):
    rows = patients.replace({"stage": {"I": "None"}})
    rows.loc[:9, "age"], rows.loc[10:14, "sex"] = -1, "unknown"
    codes = {"age": [-1], "sex": "unknown"}
    fit = up.glm(up.Federation.from_files(site_files(rows, tmp_path), missing_codes=codes), FORMULA)
    assert (fit.n, fit.n_missing) == (885, 15)
    assert "stage[T.None]" in fit.params


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda part: part.rename(columns={"age": "aged"}), "no column 'age' in site 'oslo'.*'aged'"),
        (lambda part: part.assign(age=part.age.astype(object).mask(part.age > 75, "> 75")), "'age'.*'oslo'"),
        (lambda part: part.assign(sex=(part.sex == "M") * 1), "'sex' holds numbers elsewhere"),
        (lambda part: part.assign(age=None), "'age' has no values at site 'oslo'"),
        (lambda part: pd.concat([part, part.age], axis=1), "'age' appears twice in site 'oslo'"),
        (lambda part: part[:0], "no rows in site 'oslo'"),
    ],
)
def test_a_faulty_site_is_named(patients, tmp_path, change, message):
    files = site_files(patients, tmp_path, lambda name, part: change(part) if name == "oslo" else part)
    with pytest.raises(up.DataError, match=message):
        params(up.Federation.from_files(files))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        ("a,b\né,1".encode("utf-16"), "UTF-8"),
        (b'a,b,c\n1,2,"x\n3,4,y\n5,6,z"\n', "line 2 swallows"),
    ],
)
def test_an_unreadable_file_is_explained(tmp_path, content, message):
    (path := tmp_path / "lyon.csv").write_bytes(content)
    with pytest.raises(up.DataError, match=message):
        up.Federation.from_files([path])
