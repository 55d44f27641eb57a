"""The HTML report, in a real browser."""

import shutil

import pytest
from click.testing import CliRunner
from report.histories import write_example
from report.hostile import hostile_run

from pytest_gpuflaky.cli import main
from pytest_gpuflaky.records.writing import store_record

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")


def write_page(root):
    paths = {"--history": ".gpuflaky", "--registry": "gpuflaky.toml", "--output": "report.html"}
    result = CliRunner().invoke(main, ["report", *(f"{flag}={root / name}" for flag, name in paths.items())])
    assert result.exit_code == 0, result.output
    return (root / "report.html").as_uri()


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    write_example(root := tmp_path_factory.mktemp("example"))
    return write_page(root)


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def visit(browser):
    """Opens a page, which must raise no error and ask for no other file."""
    contexts, troubles = [], []

    def open_page(url, **options):
        contexts.append(browser.new_context(offline=True, **options))
        page = contexts[-1].new_page()
        page.on("pageerror", lambda error: troubles.append(error))
        page.on("console", lambda message: troubles.append(message.text))
        page.on("request", lambda request: request.url == url or troubles.append(request.url))
        page.goto(url)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert troubles == []


def names(page, section):
    return [
        text.rpartition("::")[2]
        for text in page.locator(f"#{section} [data-row]:visible .test").all_text_contents()
    ]


def test_filter_sort_and_copy_by_keyboard(visit, example):
    page = visit(example, permissions=["clipboard-read", "clipboard-write"])
    page.keyboard.type("/ILLEGAL race")
    assert names(page, "tests") == names(page, "actions") == ["test_overlap"]
    assert page.text_content("#tests .count") == "1 of 6"
    page.fill("#filter", "")

    rates = page.locator("#tests .rate")
    for descending in (True, False):
        page.get_by_role("button", name="Rate").press("Enter")
        values = rates.evaluate_all("cells => cells.map(cell => Number(cell.dataset.value))")
        assert values == sorted(values, reverse=descending)

    assert len(names(page, "actions")) == 6
    page.get_by_role("button", name="Show all").press("Enter")
    assert len(names(page, "actions")) == 8

    page.locator(".copy").first.press("Enter")
    playwright.expect(page.locator("#status")).to_have_text("Copied", timeout=60_000)
    assert page.evaluate("navigator.clipboard.readText()") == (
        "CUDA_LAUNCH_BLOCKING=1 python -m pytest 'tests/test_attention.py::test_flash[fp16-4096]'"
    )

    page.locator(".bars").press("End")
    assert "broken" in page.text_content("#readout")
    page.keyboard.press("Home")
    assert "broken" not in page.text_content("#readout")


def test_the_theme_follows_the_system_and_the_button(visit, example):
    page = visit(example, color_scheme="dark")
    red = "Number(getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0])"
    assert page.evaluate(red) < 50
    page.click("#theme")
    assert page.evaluate(red) > 200


def test_it_reads_without_scripts(visit, example):
    page = visit(example, java_script_enabled=False)
    assert len(names(page, "actions")) == 8
    assert page.locator(".bar i:visible").count() > 20


def test_hostile_text_stays_text_and_fits_any_screen(visit, tmp_path):
    write_example(tmp_path)
    store_record(hostile_run(), tmp_path / ".gpuflaky")
    # With the page's own policy lifted, only the escaping stands in the way.
    page = visit(write_page(tmp_path), bypass_csp=True)
    page.evaluate("document.querySelectorAll('details').forEach(details => { details.open = true; })")
    assert page.evaluate("window.ran") is None
    assert page.locator("img, [onmouseover], a:not([href^='#'], [href^='https://'])").count() == 0
    assert "<script>window.ran=1</script>" in page.inner_text("#incidents pre >> nth=1") + page.inner_text(
        "#incidents pre >> nth=0"
    )
    for width in (320, 700, 1000, 1400):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
