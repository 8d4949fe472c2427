"""What the command loads, and the short cut that spares it formulaic."""

import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from unpooled.design.formulas import _split_any, _split_sum

_LOADED = "import sys, unpooled.cli; assert not unpooled.cli.main(); print(*sys.modules)"
names = st.sampled_from(["a", "B_2", "_c", "class", "None", "SITE", "C", "e1", "C(a)", "log(B_2)", "I(a)"])
summands = st.tuples(st.sampled_from(["", " ", "  "]), names, st.sampled_from(["", " "])).map("".join)


def printed(*arguments, **environment):
    command = [sys.executable, "-c", _LOADED, *map(str, arguments)]
    return subprocess.check_output(command, text=True, env=os.environ | environment).split()


@given(st.none() | summands, st.lists(summands, min_size=1, max_size=8))
def test_a_plain_sum_reads_as_formulaic_reads_it(outcome, terms):
    text = (f"{outcome}~" if outcome else "") + "+".join(terms)
    assert _split_sum(text) == _split_any(text)


@pytest.mark.parametrize(
    "text", ["y ~ a - 1", "y ~ 0 + a", "~ a", "y + z ~ a", "y ~ a ~ b", "a +", "a b", "a.b"]
)
def test_any_other_formula_goes_to_formulaic(text):
    assert _split_sum(text) is None


def test_help_loads_no_numerical_library():
    assert "numpy" not in printed("--help")


def test_a_plain_regression_loads_little_and_prints_in_any_locale(patients, tmp_path):
    patients.assign(site=patients.site + "é").to_csv(path := tmp_path / "all.csv", index=False)
    formula = "gaussian ~ age + C(sex)"
    words = printed("glm", path, "--site", "site", "--formula", formula, PYTHONIOENCODING="ascii")
    assert r"lyon\xe9" in words
    assert not {"formulaic", "pandas", "scipy", "matplotlib", "jinja2"} & {*words}
