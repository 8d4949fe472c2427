"""What the command loads."""

import os
import subprocess
import sys

_LOADED = "import sys, unpooled.cli; assert not unpooled.cli.main(); print(*sys.modules)"


def printed(*arguments, **environment):
    command = [sys.executable, "-c", _LOADED, *map(str, arguments)]
    return subprocess.check_output(command, text=True, env=os.environ | environment).split()


def test_help_loads_no_numerical_library():
    assert "numpy" not in printed("--help")


def test_a_plain_regression_loads_little_and_prints_in_any_locale(patients, tmp_path):
    patients.assign(site=patients.site + "é").to_csv(path := tmp_path / "all.csv", index=False)
    formula = "gaussian ~ age + C(sex)"
    words = printed("glm", path, "--site", "site", "--formula", formula, PYTHONIOENCODING="ascii")
    assert r"lyon\xe9" in words
    assert not {"pandas", "scipy", "matplotlib", "jinja2"} & {*words}
