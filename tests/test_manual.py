"""The manual's commands, code and plans run as they are written, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

import unpooled as up
from unpooled.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# .ci/run installs the project and runs its tests itself.
SETTING_UP = ("python", ".", "pip", "pytest")


def commands(block):
    for line in block.replace("\\\n", " ").splitlines():
        for command in line.split("&&"):
            words = shlex.split(command, comments=True)
            if words and words[0] not in SETTING_UP and "--federation" not in words:
                yield words


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md", "docs/how-to.md", "docs/reports.md"])
def test_a_pages_examples_run(page, tmp_path, monkeypatch, capsys):
    text, names, output, ran = (ROOT / page).read_text("utf-8"), {}, "", 0
    monkeypatch.chdir(tmp_path)
    if not re.search(r"^(.*&& )?unpooled example", text, re.MULTILINE):
        assert main(["example", "."]) == 0
        names = {"up": up, "fed": up.Federation.from_files(["lyon.csv", "oslo.csv", "rome.csv"])}
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        ran += language in ("sh", "python")
        if language == "python":
            exec(block, names)  # noqa: S102
        elif language == "toml":
            Path("study.toml").write_text(f"{Path('study.toml').read_text('utf-8')}\n{block}", "utf-8")
        elif language == "ini":
            assert block in Path("study.toml").read_text("utf-8")
        elif language == "text":
            assert " ".join(block.split()) in " ".join(output.split())
        for program, *arguments in commands(block) if language == "sh" else ():
            if program == "cd":
                monkeypatch.chdir(*arguments)
                continue
            status, (output, errors) = main(arguments), capsys.readouterr()
            assert (program, status) == ("unpooled", 0), errors
            assert "Not available" not in errors
    assert ran > 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], (
                path
            )


def test_the_reference_names_every_public_function():
    reference = (ROOT / "docs/reference.md").read_text("utf-8")
    functions = {name for name in up.__all__ if name.islower()} - {"progress", "sequences"}
    assert functions <= set(re.findall(r"up\.(\w+)", reference))
