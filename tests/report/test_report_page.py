import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import expect, sync_playwright
from report_samples import mixed, result, saying, tensor

from equiv import report
from equiv.records.results import Run, Series
from equiv.report import html

OFFLINE = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
OFFLINE += ["--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("there is no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a run's report. The test fails on any console message, and on any request but for the page itself."""
    address, complaints = (tmp_path / "index.html").as_uri(), []
    contexts = []

    def open_report(run, baseline=None, at="", **options):
        report.write(run, tmp_path, baseline)
        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("request", lambda request: request.url.startswith(address) or complaints.append(request.url))
        page.goto(address + at)
        return page

    yield open_report
    for context in contexts:
        context.close()
    assert complaints == []


def test_filter_then_open_a_failure_and_find_its_plot(show):
    page = show(mixed())
    cells, items = page.locator("#matrix .cell:visible"), page.locator(".item:visible")
    expect(page.locator("header")).to_contain_text("3 of 9 checks failed")
    expect(page.locator("header")).to_contain_text("needs macOS")
    expect(cells).to_have_count(9)
    page.get_by_role("button", name="2 mismatch").click()
    expect(cells).to_have_count(2)
    page.get_by_role("searchbox").fill("ZOO ncnn")
    expect(items).to_have_count(1)
    expect(page.locator("th.backend:visible")).to_have_text(["ncnn"])
    expect(cells).to_contain_text("412")

    cells.click()
    expect(items.locator("svg.plot")).to_be_visible()
    expect(items.locator("svg.plot .limit")).to_be_visible()
    series = mixed().results[7].tensors[0].series
    over = sum(error > limit for error, limit in zip(series.errors, series.limits, strict=True))
    expect(items.locator("svg.plot .over")).to_have_count(over)
    expect(items.locator("svg.heat title")).to_have_count(16 * 64)
    expect(items.locator(".worst tbody tr")).to_have_count(5)
    for text in "layers.1.norm", "reports/zoo-shrunk.case.yaml", "a size was frozen", "ncnn 1.0":
        expect(items).to_contain_text(text)


def test_a_link_opens_its_item_where_nan_and_infinity_are_told_apart(show):
    page = show(mixed(), at=f"#{html.anchor(mixed().results[8])}")
    item = page.locator(".item[open]")
    expect(item.locator(".worst td")).to_have_text(["[0, 1]", "-inf", "NaN", "inf", "1e-06"])
    item.locator(".map button").nth(1).click()
    expect(item.locator(".chosen")).to_contain_text("shape [1, 8], expected [1, 6]")
    item.locator(".map button").nth(2).click()
    expect(item.locator(".plot .over")).to_have_count(1)


def test_an_error_just_over_its_limit_is_drawn_as_over(show):
    barely = replace(tensor(used=2, steps=3), series=Series(1, (0.9999, 1.0, 1.0001), (1.0, 1.0, 1.0)))
    item = result(used=2, tensors=(barely,), steps=3)
    page = show(Run((item,)), at=f"#{html.anchor(item)}")
    expect(page.locator(".plot .over")).to_have_count(1)
    expect(page.locator(".strip .hatch")).to_have_count(1)


def test_the_keyboard_is_enough(show):
    page = show(mixed())
    page.keyboard.type("/zoo ncnn[ragged]")
    page.keyboard.press("Enter")
    page.keyboard.press("Enter")
    expect(page.locator(".item[open] > summary")).to_be_focused()
    page.keyboard.press("Tab")
    page.keyboard.press("ArrowDown")
    expect(page.locator(".chosen h4").first).to_have_text("Error of h against step")
    page.keyboard.press("Escape")
    page.keyboard.press("j")
    expect(page.locator(".item:visible > summary").nth(2)).to_be_focused()


def test_the_theme_follows_the_system_and_can_be_switched(show):
    def brightness():
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return int(colour.removeprefix("rgb(").split(",")[0])

    page = show(mixed(), color_scheme="dark")
    assert brightness() < 50
    page.get_by_role("button", name="Switch theme").click()
    assert brightness() > 200


def test_nothing_overflows_a_phone(show):
    run = saying("long" * 40)
    page = show(run, at=f"#{html.anchor(run.results[0])}", viewport={"width": 360, "height": 700})
    expect(page.locator(".plot")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_users_text_stays_text(show):
    text = "\"'></script></pre><u>x</u> {{ 1 }} &lt;"
    page = show(saying(text), Run(()), at=f"#{html.anchor(saying(text).results[0])}")
    expect(page.locator(".map .label")).to_have_text(text)
    expect(page.locator(".item[open] .message")).to_have_text(text)
    expect(page.locator("u")).to_have_count(0)


def test_a_failure_can_be_read_without_scripts(show):
    page = show(mixed(), java_script_enabled=False)
    page.locator(".item > summary").nth(1).click()
    assert "412 times what rounding explains" in page.locator(".item[open]").inner_text()


def test_platforms_and_a_baseline(show):
    page = show(Run((result(), result(used=3, platform="macos"))), Run((result(), result("gone"))))
    expect(page.locator("th.backend small")).to_have_text(["linux-x86_64-py3.11", "macos"])
    expect(page.locator("header")).to_contain_text("1 newly failing, 1 no longer checked")


def test_an_empty_run(show):
    expect(show(Run(())).locator("h1")).to_have_text("Nothing was checked")


def test_names_that_look_alike_get_their_own_links():
    assert len({html.anchor(result(case)) for case in ("a-b", "a_b", "x/a_b", "字", "語")}) == 5


def test_500_items_of_1000_steps_and_36_tensors_take_under_5_mb():
    # The pool is far larger than gzip's window, so that reusing it saves the page nothing.
    pool = [tensor(f"state.layers.{i % 36}.cache", 50 if i < 108 else 0.3, 1000, seed=i) for i in range(360)]
    items = (
        result(f"case{i}", used=50 if i % 10 < 3 else 0.3, steps=1000, tensors=tuple(pool[i % 10 * 36 :][:36]))
        for i in range(500)
    )
    assert len(html.render(Run(tuple(items))).encode()) < 5_000_000
