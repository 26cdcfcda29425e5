"""Pages at work in Chromium, from local files alone."""

import io
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.image import imread
from pages import known_model
from support import gaussian, rg

import rgcore
from rg_reports.figures import Panel, Series
from rg_reports.page import Finding, Section, render

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium"),
]
MARKUP = "<img src=x onerror=alert(1)></script>"
PHONE = {"width": 390, "height": 844}
HEADINGS = ("matrix", "type", "block", "alpha", "effective rank", "status")
LAYERS = [
    dict(zip(HEADINGS, (f"h.{n}.{kind}.weight", kind, n, 1 + n / 2, 200 * n, "ok"), strict=True))
    for n in range(6)
    for kind in ("attn.v_proj", "attn.qkv_proj")
]


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    with api.sync_playwright() as driver:
        yield driver.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )


@pytest.fixture
def tab(browser):
    """It fails the test if a page raises, breaks its policy, or asks for anything but a page."""
    page = browser.new_page(offline=True)
    page.set_default_timeout(20_000)
    problems = []
    urls = []
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: urls.append(request.url))
    yield page
    page.close()
    assert problems == []
    for url in urls:
        assert url.startswith("data:") or (url.startswith("file:") and url.endswith(".html"))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Three checkpoints of 28 matrices, one of which has markup for a name."""
    models = [known_model(x) | {MARKUP: gaussian(30, 40, seed=x)} for x in (3, 2, 1)]
    out = tmp_path_factory.mktemp("browser") / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rg_reports.page.draw", lambda panel: b"<svg/>")
        return rgcore.inspect(*models, out=out, spectra="weight-esd", null_draws=1, metrics=[])


def open_page(tab, findings, sections):
    path = Path("page.html").resolve()
    path.write_text(render("", "", findings, sections).html, "utf-8")
    tab.goto(path.as_uri())


def open_run(tab, run):
    tab.goto((run.path / "report.html").as_uri())
    return tab.locator("#matrices")


def column(table, number):
    return table.locator(f"tbody td:nth-child({number})").all_text_contents()


def saved(tab, figure, file_format):
    with tab.expect_download() as download:
        figure.get_by_role("button", name=file_format).click()
    return Path(download.value.path()).read_bytes()


def text_of_svg(svg):
    return " ".join(ElementTree.fromstring(svg).itertext())


def test_sorting_filtering_and_choosing_a_matrix(tab, run):
    alphas = run.summary.set_index("matrix").alpha_median.sort_values()
    section = open_run(tab, run)
    heading = section.locator("h3")
    by_alpha = section.locator("th").get_by_text("alpha", exact=True)
    by_alpha.click()
    assert list(alphas[column(section, 1)]) == pytest.approx(list(alphas), rel=1e-3)
    by_alpha.click()
    assert column(section, 1)[0] == alphas.index[-1]
    assert heading.text_content() == f"{alphas.index[-1]} · weight-esd"

    section.get_by_role("searchbox").fill("ATTN.q alpha < 2.5")
    wanted = [name for name in alphas.index[::-1] if "attn.q" in name and alphas[name] < 2.5]
    assert column(section, 1) == wanted and 2 < len(wanted) < 9
    assert section.get_by_role("status").text_content() == f"{len(wanted)} of 28 rows"
    section.get_by_role("cell", name=wanted[1]).click()
    assert heading.text_content() == f"{wanted[1]} · weight-esd"
    for step, alpha in enumerate(run.fits.query(f"matrix == '{wanted[1]}'").alpha):
        assert section.get_by_label(f"density, step {step}").is_visible()
        tail = section.get_by_label(f"tail, step {step}").text_content()
        assert f"alpha {alpha:.2f}" in tail and "null" in tail
    tab.keyboard.press("ArrowDown")
    assert heading.text_content().startswith(wanted[2])

    # The address alone brings all of that back.
    tab.reload()
    assert column(section, 1) == wanted
    assert heading.text_content().startswith(wanted[2])
    assert section.get_by_role("searchbox").input_value() == "ATTN.q alpha < 2.5"

    section.get_by_role("searchbox").fill("onerror")
    tab.reload()
    assert heading.text_content().startswith(MARKUP) and not section.locator("img").count()


def test_a_layers_health_has_an_address(tab, run):
    name = "layers.4.attn.v.weight"
    tab.goto(f"{(run.path / 'report.html').as_uri()}#health-by-layer.matrix={name}")
    assert tab.locator("#health-by-layer").get_by_label(f"{name}: stable rank").is_visible()
    assert "mlp.up" in tab.locator("#health").get_by_label("stable rank by type").text_content()


def test_filters_and_their_hints(tab):
    open_page(tab, [], [Section("Matrices", rows=LAYERS)])
    filters = {
        "effective rank>500": lambda row: row["effective rank"] > 500,
        "effective_rank <= 1,000 qkv": lambda row: "qkv" in row["type"],
        "type=v_proj": lambda row: row["type"] == "attn.v_proj",
        "2<alpha<3": lambda row: row["alpha"] == 2.5,
        "3 >= alpha block!=0": lambda row: 0 < row["block"] <= 4,
    }
    for text, keeps in filters.items():
        tab.get_by_role("searchbox").fill(text)
        assert column(tab, 1) == [row["matrix"] for row in LAYERS if keeps(row)], text
        assert not tab.locator(".hint").is_visible()

    hints = {
        "alfa<3": "effective rank; status",
        "alpha<low": "needs a number",
        "type=k_proj": "attn.v_proj; attn.qkv_proj",
        "status>1": "holds no numbers",
    }
    for text, hint in hints.items():
        tab.get_by_role("searchbox").fill(text)
        assert column(tab, 1) == []
        assert hint in tab.locator(".hint").text_content()


def test_names_are_links_and_terms_are_explained(tab):
    claim = "The stable rank of h.2.attn.v_proj is low, as in block 4 and in every qkv_proj."
    open_page(tab, [claim], [Section("Matrices", rows=LAYERS)])
    assert tab.locator(".claim").text_content() == claim
    for name, key, value in (
        ("h.2.attn.v_proj", "matrix", "h.2.attn.v_proj.weight"),
        ("block 4", "block", 4),
        ("qkv_proj", "type", "attn.qkv_proj"),
    ):
        tab.get_by_role("link", name=name, exact=True).click()
        wanted = [row["matrix"] for row in LAYERS if row[key] == value]
        tab.get_by_text(f"{len(wanted)} of 12 rows").wait_for()
        assert column(tab, 1) == wanted

    tab.locator(".claim").get_by_role("link", name="stable rank").click()
    assert "squared spectral norm" in tab.get_by_role("tooltip").text_content()
    tab.locator("#matrices").get_by_role("link", name="effective rank").click()
    assert "entropy" in tab.get_by_role("tooltip").text_content()
    used = ["alpha", "block", "effective rank", "layer type", "stable rank"]
    assert tab.locator("dt:visible").all_text_contents() == used


def test_a_number_is_no_link_to_the_layer_of_that_name(tab):
    layers = [{"matrix": "0.weight"}, {"matrix": "2.weight"}]
    open_page(tab, ["From step 0 on, 2.weight grew by 2."], [Section("Matrices", rows=layers)])
    assert tab.locator(".claim a").all_text_contents() == ["2.weight"]


def test_a_comparison_and_its_runs_link_to_each_other(tab):
    for name, steeper in (("first #1", 1), ("second", 2)):
        options = {"matrices": "layers.0.*", "null_draws": 1, "metrics": []}
        rgcore.inspect(known_model(steeper), out=name, **options)
    rg("compare", "first #1", "second", "--out", "deep/both")
    tab.goto(Path("deep/both/report.html").resolve().as_uri())
    title = tab.title()

    tab.locator("#models").get_by_role("link", name="first #1", exact=True).click()
    back = tab.get_by_role("link", name="Back to the comparison")
    back.wait_for()
    assert tab.title().startswith("first #1: inspection")
    back.click()
    tab.locator("#models").wait_for()
    assert tab.title() == title


@pytest.mark.figures
def test_plots_are_saved_with_title_and_legend(tab, run):
    panel = Panel("a <title>", [Series(name, [0, 1], [0, 1]) for name in ("one", "权重")])
    open_page(tab, [Finding("", panel)], [Section("More", browser_panels=[panel])])
    figures = tab.locator("figure").all()
    assert len(figures) == 2
    for figure in figures:
        text = text_of_svg(saved(tab, figure, "SVG"))
        assert "a <title>" in text and "one" in text and "权重" in text
        pixels = imread(io.BytesIO(saved(tab, figure, "PNG")))
        assert pixels.shape[1] == 1600 and 0.8 < pixels[..., :3].mean() < 0.999

    section = open_run(tab, run)
    text = text_of_svg(saved(tab, section.locator("figure").first, "SVG"))
    assert section.locator("h3").text_content() in text and "random-signs null" in text


def test_a_phone_shows_a_name_beside_any_number(tab, run):
    tab.set_viewport_size(PHONE)
    section = open_run(tab, run)
    assert tab.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    section.locator(".scroll").evaluate("box => box.scrollLeft = box.scrollWidth")
    cells = section.locator("tbody tr").first.locator("td:visible")
    name = cells.first.bounding_box()
    last = cells.last.bounding_box()
    assert 0 <= name["x"] < name["x"] + name["width"] < PHONE["width"] / 2
    assert name["x"] + name["width"] <= last["x"] <= PHONE["width"] - last["width"]


def test_plots_are_light_on_dark_in_a_dark_theme(tab, run):
    tab.emulate_media(color_scheme="dark")
    section = open_run(tab, run)
    for part in (section.locator("figure > svg").first, section.locator("h3")):
        brightness = imread(io.BytesIO(part.screenshot()))[..., :3].mean(axis=2)
        assert np.median(brightness) < 0.15 and brightness.max() > 0.8


def test_a_table_of_ten_thousand_rows_holds_few_and_reaches_all(tab):
    rows = [{"name": f"w{n}", "loss": f"{n - 5000:,} [0, 1]" if n else None} for n in range(10_000)]
    open_page(tab, [], [Section("t", rows=rows)])
    assert len(column(tab, 1)) == 100
    tab.locator(".scroll").evaluate("box => box.scrollTop = box.scrollHeight")
    tab.get_by_role("cell", name="w150", exact=True).wait_for(state="attached")
    for heading, first in (("loss", "w1"), ("loss", "w9999"), ("name", "w0"), ("name", "w9999")):
        tab.get_by_role("button", name=heading).click()
        assert column(tab, 1)[0] == first
    tab.get_by_role("searchbox").fill("loss>=4998")
    assert column(tab, 1) == ["w9999", "w9998"]
