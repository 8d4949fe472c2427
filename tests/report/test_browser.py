"""The example plans, each run to a report that Chromium then lays out on screen and on paper."""

import json
import re
import shutil
from pathlib import Path

import pytest

import unpooled as up
from unpooled.cli import main

EXAMPLES = Path(__file__).parents[2] / "examples"
FLAGS = (
    "disable-gpu",
    "disable-quic",
    "disable-background-networking",
    "disable-component-update",
    "disable-sync",
)
FAULTS = """() => {
    const faults = [], box = each => each.getBoundingClientRect();
    if (document.documentElement.scrollWidth > innerWidth) faults.push("the page scrolls sideways");
    for (const each of document.querySelectorAll(".scroll"))
        if (innerWidth > 600 && each.scrollWidth > each.clientWidth + 1)
            faults.push(`${each.parentNode.id} is too wide`);
    for (const svg of document.querySelectorAll("svg")) {
        const frame = box(svg), texts = [...svg.querySelectorAll("text")].filter(each => each.textContent);
        if (frame.height < 80 || frame.height > 900) faults.push(`a figure is ${frame.height} high`);
        texts.forEach((text, place) => {
            const a = box(text), name = text.textContent;
            if (Math.max(frame.left - a.left, a.right - frame.right, frame.top - a.top,
                a.bottom - frame.bottom) > 1)
                faults.push(`${name} is cut off`);
            if (Math.max(a.height, a.width) < 8) faults.push(`${name} is too small`);
            for (const other of texts.slice(0, place)) {
                const b = box(other);
                if (Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
                    && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 3)
                    faults.push(`${name} overlaps ${other.textContent}`);
            }
        });
    }
    return faults;
}"""


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not on the PATH.")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=[f"--{flag}" for flag in FLAGS])
        yield browser
        browser.close()


def check(browser, path):
    """Returns the page's text."""
    page, events = browser.new_page(), []
    for event in ("dialog", "pageerror", "console", "request"):
        page.on(event, lambda each: events.append(getattr(each, "url", each)))
    page.goto(path.as_uri())
    for width, media in ((1200, "screen"), (390, "screen"), (665, "print")):
        page.set_viewport_size({"width": width, "height": 900})
        page.emulate_media(media=media)
        assert page.evaluate(FAULTS) == [], (width, media)
    assert 1 < len(re.findall(rb"/Type /Page\b", page.pdf(format="A4"))) <= 12
    assert events == [path.as_uri()]
    return page.inner_text("body")


@pytest.mark.parametrize(
    ("name", "words", "benchmark"),
    [
        # Each benchmark is a randomised or within-study comparison, from statsmodels on the pooled rows.
        ("ist", "19,285 patients at 464 sites", -0.012507),
        ("lalonde", "18,667 patients at 3 sites", 1794.34),
        ("gbsg", "Number at risk", 0.6949),
    ],
)
def test_an_example_plan_makes_a_readable_report(data, tmp_path, request, capsys, name, words, benchmark):
    page = tmp_path / "report.html"
    assert (
        main(["run", str(EXAMPLES / f"{name}.toml"), "--data", str(data), "--report", str(page), "--json"])
        == 0
    )
    result = json.loads(capsys.readouterr().out)
    assert result["ci"][0] < benchmark < result["ci"][1]
    assert all(each["result"] for each in result["analyses"] if each["role"] != "local")
    assert words in check(request.getfixturevalue("browser"), page)


def test_long_and_hostile_names_break_nothing(browser, patients, tmp_path):
    names = ["<script>alert(1)</script>", "<img src=x onerror=alert(1)>", "Hôpital_universitaire_" * 6]
    rows = patients.assign(site=patients.site.map(dict(zip(["lyon", "oslo", "rome"], names, strict=True))))
    result = up.ate(
        up.Federation.from_frame(rows, site="site"),
        "binomial",
        "treated",
        "age + stage + sex",
        estimand="overlap",
    )
    result.report(tmp_path / "report.html", title=names[0], labels={"age": names[2], "binomial": names[1]})
    text = check(browser, tmp_path / "report.html")
    assert all(name in text for name in names)
