"""Pages at work in Chromium, from local files alone."""

import shutil
from pathlib import Path

import pytest
from pages import known_model
from support import gaussian

import rgcore
from rg_reports.page import Section, render

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium"),
]
MARKUP = "<img src=x onerror=alert(1)></script>"


@pytest.fixture
def tab():
    """It fails the test if the page raises, breaks its policy, or asks for another file."""
    api = pytest.importorskip("playwright.sync_api")
    with api.sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        page, problems, urls = browser.new_page(offline=True), [], []
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda request: urls.append(request.url))
        yield page
        browser.close()
    assert problems == [] and len({url for url in urls if not url.startswith("data:")}) == 1


def column(table, number):
    return table.locator(f"tbody td:nth-child({number})").all_text_contents()


@pytest.mark.figures
def test_sorting_filtering_and_choosing_a_matrix(tab):
    models = [known_model(x) | {MARKUP: gaussian(30, 40, seed=int(x))} for x in (3, 2, 1)]
    run = rgcore.inspect(*models, out="run", spectra="weight-esd", null_draws=1, metrics=[])
    alphas = run.summary.set_index("matrix").alpha_median.sort_values()
    tab.goto((run.path / "report.html").as_uri())
    for width, height in ((390, 844), (1280, 720)):
        tab.set_viewport_size({"width": width, "height": height})
        assert tab.evaluate("document.documentElement.scrollWidth") <= width
    for title in ("alpha by type", "alpha by depth"):
        box = tab.get_by_alt_text(f"weight-esd: {title}").first.bounding_box()
        assert box["y"] + box["height"] < height

    section = tab.locator("section:has(.viewer)")
    heading, by_alpha = section.locator("h3"), section.get_by_role("button", name="alpha").first
    by_alpha.click()
    assert list(alphas[column(section, 1)]) == pytest.approx(list(alphas), rel=1e-3)
    by_alpha.click()
    assert column(section, 1)[0] == alphas.index[-1]

    section.get_by_role("searchbox").fill("ATTN.q alpha < 2.5")
    wanted = [name for name in alphas.index[::-1] if "attn.q" in name and alphas[name] < 2.5]
    assert column(section, 1) == wanted and 2 < len(wanted) < 9
    assert section.get_by_role("status").text_content() == f"{len(wanted)} of 28 rows"
    section.get_by_role("cell", name=wanted[1]).click()
    assert heading.text_content() == f"{wanted[1]} · weight-esd"
    for step, alpha in enumerate(run.fits.query(f"matrix == '{wanted[1]}'").alpha):
        assert section.get_by_label(f"density, step {step}").is_visible()
        tail = section.locator("figure", has=tab.get_by_label(f"tail, step {step}"))
        assert f"alpha {alpha:.2f}" in tail.text_content() and "null" in tail.text_content()
    tab.keyboard.press("ArrowDown")
    assert heading.text_content().startswith(wanted[2])

    section.get_by_role("searchbox").fill("onerror")
    assert heading.text_content().startswith(MARKUP) and not section.locator("img").count()


def test_a_table_of_ten_thousand_rows_holds_few_and_reaches_all(tab):
    rows = [{"name": f"w{n}", "loss": f"{n - 5000:,} [0, 1]" if n else None} for n in range(10_000)]
    Path("page.html").write_text(render("", "", [], [Section("t", rows=rows)]).html, "utf-8")
    tab.goto(Path("page.html").resolve().as_uri())
    assert len(column(tab, 1)) == 100
    tab.locator(".scroll").evaluate("box => box.scrollTop = box.scrollHeight")
    tab.get_by_role("cell", name="w150", exact=True).wait_for(state="attached")
    for heading, first in (("loss", "w1"), ("loss", "w9999"), ("name", "w0"), ("name", "w9999")):
        tab.get_by_role("button", name=heading).click()
        assert column(tab, 1)[0] == first
    tab.get_by_role("searchbox").fill("loss>=4998")
    assert column(tab, 1) == ["w9999", "w9998"]
