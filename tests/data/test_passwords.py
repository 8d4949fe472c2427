"""A password that is given in the wrong place is never quoted back."""

import traceback

import pytest

import unpooled as up
from unpooled.cli import main
from unpooled.errors import without_passwords

SECRET = "hunter" + "2"
ADDRESSES = [
    f"postgresql://ana:{SECRET}@db/ehr",
    f"postgresql://ana:{SECRET}@db",
    f"postgresql://ana@corp:a@b/{SECRET}@db/ehr",
    f"postgresql://ana:two {SECRET}@db/ehr",
    f"postgresql://db/ehr?user=ana&password={SECRET}",
    f"ana:{SECRET}@db/ehr",
    f"host=db password={SECRET}",
    f"host=db password='two {SECRET}'",
    f"postgresql://db/ehr?sslpassword={SECRET}",
    f"mssql+pyodbc:///?odbc_connect=UID%3Dana%3BPWD%3D{SECRET}",
    f"Server=db;Password = {SECRET};",
]


@pytest.mark.parametrize("address", ADDRESSES)
@pytest.mark.parametrize(
    "line",
    [
        "check --ulr={}",
        "check --ulr {}",
        "check -url {}",
        "check {}",
        "check url={}",
        "check rows.csv --site {}",
        "check rows.csv --decimal {}",
        "check rows.csv --keep {}",
        "check rows.csv --keep={}",
        "check rows.csv --recodes {}",
        "check rows.csv --skip-lines {}",
        "glm rows.csv --formula {}",
        "describe rows.csv --columns {}",
        "check --federation {}",
        "check --query {}",
        "run {}",
        "run --url={}",
        "site check {}",
        "{}",
    ],
)
def test_an_address_in_the_wrong_place(line, address, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.csv").write_text("x,y\n1,2\n")
    assert main([word.format(address) for word in line.split()]) == 2
    assert SECRET not in "".join(capsys.readouterr())


def test_an_address_in_brackets():
    assert SECRET not in without_passwords(f"Can't read site 'ehr' (ana:{SECRET}@db/ehr): it is gone.")


def test_a_short_password_leaves_the_message_readable(capsys):
    assert main(["check", "rows.csv", "--keep", "postgresql://u:pw@h"]) == 2
    assert "Can't read '//u:***@h'. Compare with" in capsys.readouterr().err


@pytest.mark.parametrize("words", ["--password {}", "--pasword={}", "--pw={}", "-p{}", "-p {}"])
def test_a_password_as_an_option(words, capsys):
    for command in ("check", "run", "site check"):
        assert main(f"{command} {words.format(SECRET)}".split()) == 2
        assert SECRET not in capsys.readouterr().err


@pytest.mark.parametrize("address", ADDRESSES)
def test_python_and_plans(address, patients, tmp_path):
    def plan(line):
        (path := tmp_path / "study.toml").write_text(f'title = "A"\n[data]\n{line}')
        return up.run_study(path)

    for mistake in (
        lambda: up.Federation.from_files(address),
        lambda: up.Federation.from_frame(patients, address),
        lambda: up.Federation.from_sql("SELECT 1", address),
        lambda: up.Federation.from_sql("sqlite://", "SELECT 1", password=SECRET),
        lambda: up.connect(address),
        lambda: up.glm(up.Federation.from_frame(patients), address),
        lambda: plan(f'ulr = "{address}"'),
        lambda: plan(f'decimal = "{address}"'),
        lambda: plan(f'url = {{ oslo = "{address}" }}\nquery = "SELECT 1"'),
    ):
        with pytest.raises(up.UnpooledError) as error:
            mistake()
        assert SECRET not in "".join(traceback.format_exception(error.value))


@pytest.mark.parametrize(
    "text",
    ["Is grpc://host:8002 up?", "Use password_env=NAME.", "'C:/data/a.csv' at 08:30", "(pass==1) bypass=1"],
)
def test_other_text_stays(text):
    assert without_passwords(text) == text
